"""What grouping rules ask about a model's parameters: names, kinds and depth."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from imoe.errors import ConfigError
from imoe.layers.modules import copied_modules, list_blocks
from imoe.protocols import HasSideBlocks, offers

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(eq=False)
class Entry:
    """One parameter. A tied one has several names, each with the module that holds it."""

    param: nn.Parameter
    names: list[str]
    modules: list[nn.Module]

    def matches(self, pattern: str) -> bool:
        """A pattern is any part of a name. With a ``*`` it must fit the whole name, as in a shell."""
        return any(fnmatchcase(name, pattern) if '*' in pattern else pattern in name for name in self.names)

    @property
    def is_bias(self) -> bool:
        return 'bias' in self.names[0].rpartition('.')[2].split('_')

    @property
    def in_norm(self) -> bool:
        # By name, since models often define their own RMSNorm. A layer that merely holds one is no norm.
        names = [cls.__name__ for cls in type(self.modules[0]).__mro__]
        return any(name.endswith(('Norm', 'Norm1d', 'Norm2d', 'Norm3d')) for name in names)

    @property
    def in_depthwise_conv(self) -> bool:
        module = self.modules[0]
        return isinstance(module, nn.Conv2d) and module.groups == module.in_channels > 1


def list_parameters(model: nn.Module) -> list[Entry]:
    """Each parameter once, in the order of ``named_parameters``."""
    entries: dict[nn.Parameter, Entry] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, param in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
            entry = entries.setdefault(param, Entry(param, [], []))
            entry.names.append(name)
            entry.modules.append(module)
    return list(entries.values())


def matching_parameters(model: nn.Module, pattern: str) -> list[nn.Parameter]:
    """Those that a pattern names, as in ``optimizer.frozen``."""
    return [entry.param for entry in list_parameters(model) if entry.matches(pattern)]


def select(entries: list[Entry], patterns: Iterable[str], key: str) -> list[Entry]:
    """The entries that match any pattern. A pattern that matches nothing is taken for a typo."""
    patterns = list(patterns)
    for pattern in patterns:
        if not pattern or not any(entry.matches(pattern) for entry in entries):
            names = [entry.names[0] for entry in entries]
            shown = ', '.join(names if len(names) <= 8 else [*names[:5], '...', *names[-3:]])
            raise ConfigError(key, f'{pattern!r} matches no parameter. The names are: {shown}.')
    return [entry for entry in entries if any(map(entry.matches, patterns))]


def depths_from_top(model: nn.Module, entries: list[Entry], key: str) -> list[int]:
    """For each entry: 0 after the blocks, 1 in the last of L layers, L in the first and L + 1 before them."""
    layers = _layers(model)
    if not layers:
        raise ConfigError(key, f'{type(model).__name__} has no blocks() method and no list of layers.')
    depth_of = {param: len(layers) - i for i, layer in enumerate(layers) for param in layer}
    first = next((index for index, entry in enumerate(entries) if entry.param in depth_of), 0)
    return [
        depth_of.get(entry.param, len(layers) + 1 if index < first or _is_embedding(entry) else 0)
        for index, entry in enumerate(entries)
    ]


def _layers(model: nn.Module) -> list[list[nn.Parameter]]:
    """The parameters at each depth, from the input on. Blocks that run side by side share a depth.

    A model without ``blocks()`` is taken to keep them in its longest list of modules.
    """
    copies = copied_modules(model)
    stacks = [
        [child for child in module.children() if any(True for _ in child.parameters())]
        for module in model.modules()
        if isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential)) and module not in copies
    ]
    beside = model.side_blocks() if offers(model, HasSideBlocks) else {}
    layers = []
    for block in list_blocks(model) or max(stacks, key=len, default=[]):
        if block not in copies and block not in beside:
            group = [block, *(other for other, main in beside.items() if main is block)]
            layers.append([param for member in group for param in member.parameters()])
    return layers


def hidden_matrices(model: nn.Module, entries: list[Entry]) -> set[Entry]:
    """The weights that suit Muon: matrices and stacked experts; no embedding, convolution, bias or head."""
    blocks = list_blocks(model)
    if blocks:
        hidden = {param for block in blocks for param in block.parameters()}
    else:
        linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
        outer = [*model.parameters(recurse=False), *(linear.weight for linear in linears[-1:])]
        hidden = set(model.parameters()) - set(outer)  # The model's own tensors are tokens and positions.
    return {
        entry
        for entry in entries
        if entry.param in hidden
        and entry.param.ndim >= 2
        and min(entry.param.shape[-2:]) > 1
        and not (entry.is_bias or entry.in_norm or _is_embedding(entry))
        and not isinstance(entry.modules[0], _CONVOLUTIONS)
    }


def _is_embedding(entry: Entry) -> bool:
    return any(isinstance(module, _EMBEDDINGS) for module in entry.modules)
