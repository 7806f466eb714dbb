"""The ``parallel`` section of a config."""

from dataclasses import dataclass

from imoe.arguments import PositiveInt


@dataclass(frozen=True)
class Layout:
    """How the ranks divide the work. Those that are left over are data-parallel."""

    fsdp: bool = False
    expert: PositiveInt = 1
    tensor: PositiveInt = 1
    context: PositiveInt = 1
    pipeline: PositiveInt = 1
    virtual_pipeline: PositiveInt = 1

    @property
    def model_ranks(self) -> int:
        """How many ranks work on the same micro-batch."""
        return self.tensor * self.context * self.pipeline
