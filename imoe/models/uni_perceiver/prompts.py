"""Prompt tuning: a few learned vectors that steer an encoder whose own weights may stay as they are."""

from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from imoe.arguments import NonNegativeInt, at_most
from imoe.errors import ConfigError, UserError
from imoe.limits import MOST_POSITIONS, MOST_VOCABULARY

_Vectors = Annotated[NonNegativeInt, at_most(MOST_POSITIONS)]
_Candidates = Annotated[NonNegativeInt, at_most(MOST_VOCABULARY)]


@dataclass(frozen=True)
class PromptSettings:
    """The keys of ``model.prompts``.

    Attributes:
        token_bias: Add a learned vector to the token that leads sequences and stands for hidden words.
        deep: Vectors in each layer, which give its attention further keys and values.
        deep_targets: Those that targets have in their place. By default they share the input's.
        inputs: Vectors after the leading token of each input.
        targets: Vectors after that of each target, the same for all.
        labels: The number of candidates, to give each one such vector of its own instead.
        fc: The number of candidates, to add a linear classifier's logits to the cosines.
    """

    token_bias: bool = False
    deep: _Vectors = 0
    deep_targets: _Vectors | None = None
    inputs: _Vectors = 0
    targets: _Vectors = 0
    labels: _Candidates = 0
    fc: _Candidates = 0

    def __post_init__(self) -> None:
        if self.labels and self.targets:
            raise ConfigError('labels', 'takes the place of targets. Give only one of them.')


class Prompts(nn.Module):
    """The parameters that ``PromptSettings`` asks for, but for the token bias, which the embedding holds."""

    def __init__(self, settings: PromptSettings, hidden_size: int, num_layers: int) -> None:
        super().__init__()
        self.settings = settings

        def by_layer(count: int | None) -> nn.ModuleDict | None:
            if not count:
                return None
            return nn.ModuleDict({str(i): nn.Embedding(count, hidden_size) for i in range(num_layers)})

        self.deep, self.deep_targets = by_layer(settings.deep), by_layer(settings.deep_targets)
        self.inputs = nn.Embedding(settings.inputs, hidden_size) if settings.inputs else None
        self.targets = nn.Embedding(settings.targets, hidden_size) if settings.targets else None
        self.labels = nn.Parameter(torch.empty(settings.labels, 1, hidden_size)) if settings.labels else None
        if settings.fc:
            self.fc_weight = nn.Parameter(torch.empty(settings.fc, hidden_size))
            self.fc_bias = nn.Parameter(torch.empty(settings.fc))
            self.similarity_scale = nn.Parameter(torch.empty(()))

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            nn.init.constant_(parameter, 1.0 if name == 'similarity_scale' else 0.0)

    def follow(self, lead: Tensor, is_target: bool, candidates: Tensor | None) -> Tensor:
        """The leading tokens ``[batch, 1, hidden_size]``, each followed by its prompt."""
        if is_target and self.labels is not None:
            if candidates is None:
                raise UserError(
                    'model.prompts.labels serves one fixed list of candidates, and no other texts.'
                )
            return torch.cat([lead, self.labels[candidates]], 1)
        table = self.targets if is_target else self.inputs
        return lead if table is None else torch.cat([lead, table.weight.expand(len(lead), -1, -1)], 1)

    def for_layer(self, name: str, is_target: bool, dtype: torch.dtype) -> Tensor | None:
        """A layer's deep prompt, ``[1, vectors, hidden_size]``."""
        tables = self.deep_targets if is_target and self.settings.deep_targets is not None else self.deep
        return None if tables is None else tables[name].weight[None].to(dtype)  # type: ignore[index]

    def adjust(self, logits: Tensor, inputs: Tensor) -> Tensor:
        """The logits with those of the linear classifier, which reads the features ``inputs``."""
        if not self.settings.fc:
            return logits
        return self.similarity_scale * logits + F.linear(inputs, self.fc_weight, self.fc_bias)

    def check_candidates(self, task: str, count: int | None) -> None:
        """Refuse prompts that were made for another number of candidates. None stands for no fixed number."""
        for key, size in (('labels', self.settings.labels), ('fc', self.settings.fc)):
            if size and size != count:
                has = count or 'no fixed list of'
                raise UserError(f'model.prompts.{key} is {size}, but the task {task!r} has {has} candidates.')
