"""The ``parallel`` section of a config, and whether a world can take it."""

import math
from dataclasses import dataclass
from typing import Literal

from imoe.arguments import RankCount
from imoe.errors import ConfigError


@dataclass(frozen=True)
class Layout:
    """How the ranks divide the work. Those that are left over are data-parallel.

    Attributes:
        fsdp: Shard weights, gradients and optimizer state over the data and context ranks.
        expert: Ranks that shard each layer's experts. They are taken from the data and context ranks.
        tensor: Ranks that shard the heads, the feed-forward widths and the output vocabulary.
        context: Ranks that split each sequence.
        pipeline: Ranks that split the layers.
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
        for key in ('virtual_pipeline', 'pipeline_dtype'):
            value, default = getattr(self, key), getattr(Layout, key)
            if value != default and self.pipeline == 1:
                raise ConfigError(key, f'found {value!r}, which needs pipeline above 1.')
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
    def is_sharded(self) -> bool:
        """Whether it is anything but plain data parallelism."""
        return self.fsdp or self.fewest_ranks > 1

    @property
    def has_stages(self) -> bool:
        """Whether the model runs as ``Stage``s, and not through its ``forward``."""
        return self.context > 1 or self.pipeline > 1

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
        dims = [f'data {world_size // self.model_ranks}', *self._above_one('context', 'tensor', 'pipeline')]
        parts = [f'{world_size} {"ranks" if world_size > 1 else "rank"} = {" x ".join(dims)}']
        if self.fsdp:
            parts.append(f'FSDP in groups of {self.hybrid_shard}' if self.hybrid_shard else 'FSDP')
        return ', '.join(parts + self._above_one('expert', 'virtual_pipeline')).replace('_', ' ')

    def check_world(self, world_size: int) -> None:
        """Raise ``ConfigError`` unless that many ranks can be laid out like this."""
        step = self.fewest_ranks
        if world_size % step:
            sizes = self._above_one('hybrid_shard', 'expert', 'tensor', 'context', 'pipeline', between='=')
            first = max(1, world_size // step)
            raise ConfigError(
                'parallel',
                f'{", ".join(sizes)} needs a multiple of {step} ranks, such as {first * step} or '
                f'{(first + 1) * step}, but there are {world_size}. `imoe launch` starts several.',
            )

    def _above_one(self, *names: str, between: str = ' ') -> list[str]:
        return [f'{name}{between}{getattr(self, name)}' for name in names if (getattr(self, name) or 1) > 1]
