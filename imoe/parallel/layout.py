"""The ``parallel`` section of a config, and whether a world and a model can take it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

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
        hybrid_shard: FSDP shards within groups of this many neighbouring data and context ranks, such as
            those of a node, and the groups are replicas.
        pipeline_dtype: The type in which hidden states and their gradients travel between stages.
    """

    fsdp: bool = False
    expert: RankCount = 1
    tensor: RankCount = 1
    context: RankCount = 1
    pipeline: RankCount = 1
    virtual_pipeline: RankCount = 1
    hybrid_shard: RankCount | None = None
    pipeline_dtype: Literal['float32', 'bfloat16'] = 'float32'

    def __post_init__(self) -> None:
        if self.virtual_pipeline > 1 and self.pipeline == 1:
            raise ConfigError(
                'virtual_pipeline', f'found {self.virtual_pipeline}, which needs pipeline above 1.'
            )
        if self.pipeline_dtype != 'float32' and self.pipeline == 1:
            raise ConfigError(
                'pipeline_dtype', f'found {self.pipeline_dtype!r}, which needs pipeline above 1.'
            )
        if self.hybrid_shard and not self.fsdp:
            raise ConfigError('hybrid_shard', f'found {self.hybrid_shard}, which needs fsdp=True.')
        if self.hybrid_shard and self.hybrid_shard % self.expert and self.expert % self.hybrid_shard:
            raise ConfigError(
                'hybrid_shard',
                f'found {self.hybrid_shard}, expected a divisor or a multiple of expert ({self.expert}).',
            )

    @property
    def model_ranks(self) -> int:
        """How many ranks work on the same micro-batch."""
        return self.tensor * self.context * self.pipeline

    @property
    def fewest_ranks(self) -> int:
        """Every world size that fits is a multiple of this."""
        return self.tensor * self.pipeline * math.lcm(self.context, self.expert, self.hybrid_shard or 1)

    def fsdp_shards(self, world_size: int) -> int:
        """Over how many ranks FSDP shards a dense weight."""
        if not self.fsdp:
            return 1
        return self.hybrid_shard or world_size // (self.tensor * self.pipeline)

    def weight_shards(self, world_size: int) -> int:
        """The most ranks that one copy of any weight or stack of layers is spread over."""
        return max(self.fsdp_shards(world_size), self.expert) * self.tensor * self.pipeline

    def describe(self, world_size: int) -> str:
        sizes = {name: getattr(self, name) for name in ('context', 'tensor', 'pipeline')}
        parts = [f'data {world_size // self.model_ranks}', *(f'{k} {n}' for k, n in sizes.items() if n > 1)]
        sharding = f'FSDP in groups of {self.hybrid_shard}' if self.hybrid_shard else 'FSDP'
        notes = [sharding] * self.fsdp + [f'expert {self.expert}'] * (self.expert > 1)
        notes += [f'virtual pipeline {self.virtual_pipeline}'] * (self.virtual_pipeline > 1)
        ranks = f'{world_size} rank{"s" * (world_size > 1)}'
        return f'{ranks} = {" x ".join(parts)}' + ''.join(f', {note}' for note in notes)

    def check_world(self, world_size: int) -> None:
        """Raise ``ConfigError`` unless that many ranks can be laid out like this."""
        step = self.fewest_ranks
        if world_size % step:
            names = ('hybrid_shard', 'expert', 'tensor', 'context', 'pipeline')
            sizes = [f'{k}={n}' for k in names if (n := getattr(self, k) or 1) > 1]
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
