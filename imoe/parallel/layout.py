"""The ``parallel`` section of a config, and whether a world and a model can take it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from imoe.arguments import RankCount
from imoe.errors import ConfigError
from imoe.layers import Experts, FeedForward


@dataclass(frozen=True)
class Layout:
    """How the ranks divide the work. Those that are left over are data-parallel.

    Attributes:
        fsdp: Shard weights, gradients and optimizer state over the data and context ranks.
        expert: Ranks that divide each layer's experts. They are taken from the data and context ranks.
        tensor: Ranks that divide the heads, the feed-forward widths and the output vocabulary.
        context: Ranks that divide each sequence.
        pipeline: Ranks that divide the layers.
        virtual_pipeline: Stages that each pipeline rank holds, interleaved with those of the others.
    """

    fsdp: bool = False
    expert: RankCount = 1
    tensor: RankCount = 1
    context: RankCount = 1
    pipeline: RankCount = 1
    virtual_pipeline: RankCount = 1

    def __post_init__(self) -> None:
        if self.virtual_pipeline > 1 and self.pipeline == 1:
            raise ConfigError(
                'virtual_pipeline', f'found {self.virtual_pipeline}, which needs pipeline above 1.'
            )

    @property
    def model_ranks(self) -> int:
        """How many ranks work on the same micro-batch."""
        return self.tensor * self.context * self.pipeline

    @property
    def fewest_ranks(self) -> int:
        """Every world size that fits is a multiple of this."""
        return self.tensor * self.pipeline * math.lcm(self.context, self.expert)

    def describe(self, world_size: int) -> str:
        sizes = {name: getattr(self, name) for name in ('context', 'tensor', 'pipeline')}
        parts = [f'data {world_size // self.model_ranks}', *(f'{k} {n}' for k, n in sizes.items() if n > 1)]
        notes = ['FSDP'] * self.fsdp + [f'expert {self.expert}'] * (self.expert > 1)
        notes += [f'virtual pipeline {self.virtual_pipeline}'] * (self.virtual_pipeline > 1)
        ranks = f'{world_size} rank{"s" * (world_size > 1)}'
        return f'{ranks} = {" x ".join(parts)}' + ''.join(f', {note}' for note in notes)

    def check_world(self, world_size: int) -> None:
        """Raise ``ConfigError`` unless that many ranks can be laid out like this."""
        step = self.fewest_ranks
        if world_size % step:
            sizes = [
                f'{k}={n}' for k in ('expert', 'tensor', 'context', 'pipeline') if (n := getattr(self, k)) > 1
            ]
            first = max(1, world_size // step)
            raise ConfigError(
                'parallel',
                f'{", ".join(sizes)} needs a multiple of {step} ranks, such as {first * step} or '
                f'{(first + 1) * step}, but there are {world_size}. `imoe launch` starts several.',
            )

    def check_model(self, model: nn.Module) -> None:
        """Raise ``ConfigError`` unless the whole ``model`` can be divided like this."""
        experts = [module.down_weight.shape for module in model.modules() if isinstance(module, Experts)]
        if self.expert > 1 and not experts:
            raise ConfigError(
                'parallel.expert', f'found {self.expert}, but the model has no MoE layer. Use 1.'
            )
        for module in model.modules() if self.expert > 1 else ():
            if isinstance(module, Experts) and type(module) is not Experts:
                raise ConfigError(
                    'parallel.expert',
                    f'found {self.expert}, but {type(module).__name__}, a subclass of Experts, cannot be '
                    'divided. Use 1; fsdp can shard it.',
                )
        _must_divide('expert', self.expert, {'num_experts': [shape[0] for shape in experts]})
        if self.model_ranks == 1:
            return
        if not hasattr(model, 'token_inputs'):
            name = next(name for name in ('tensor', 'context', 'pipeline') if getattr(self, name) > 1)
            raise ConfigError(
                f'parallel.{name}',
                f'found {getattr(self, name)}, but only MoELM can be divided that way, not '
                f'{type(model).__name__}. Use 1; fsdp and expert work with every model.',
            )
        heads, kv_heads, layers = (
            getattr(model, name) for name in ('num_heads', 'num_kv_heads', 'num_layers')
        )
        widths = [shape[2] for shape in experts]
        widths += [module.down.in_features for module in model.modules() if isinstance(module, FeedForward)]
        _must_divide('tensor', self.tensor, {'num_kv_heads': [kv_heads], 'ffn_hidden_size': widths})
        _must_divide('context', self.context, {'num_heads per tensor rank': [heads // self.tensor]})
        if self.pipeline * self.virtual_pipeline > layers:
            name, other = ('pipeline', 1) if self.pipeline > layers else ('virtual_pipeline', self.pipeline)
            raise ConfigError(
                f'parallel.{name}',
                f'makes {self.pipeline * self.virtual_pipeline} stages of {layers} layers. '
                f'What fits: 1 to {layers // other}.',
            )


def _must_divide(name: str, ranks: int, sizes: dict[str, Iterable[int]]) -> None:
    distinct = {label: sorted(set(values)) for label, values in sizes.items()}
    common = math.gcd(*(value for values in distinct.values() for value in values))
    if common % ranks:
        what = ' and '.join(f'{label} ({", ".join(map(str, values))})' for label, values in distinct.items())
        fitting = ', '.join(str(n) for n in range(1, common + 1) if common % n == 0)
        raise ConfigError(
            f'parallel.{name}', f'found {ranks}, which must divide {what}. What fits: {fitting}.'
        )
