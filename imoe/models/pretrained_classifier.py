"""An image classifier or backbone of transformers, from a Hugging Face folder."""

import importlib.util
import os
from pathlib import Path
from typing import Any

import torch

from imoe.arguments import Fraction, VocabularySize, under_key
from imoe.errors import ConfigError
from imoe.pretrained.folders import CONFIG, naming
from imoe.pretrained.loading import load_source
from imoe.pretrained.source import Source
from imoe.registry import MODELS


@MODELS.register_module()
class PretrainedClassifier:
    """transformers' image classifier for a checkpoint, such as DINOv2, ViT or Swin, with its weights.

    What it builds is a ``TransformersClassifier`` in fp32. On the meta device no weight is downloaded.

    Args:
        path: A Hugging Face folder, or a name on the hub: ``'OWNER/NAME'`` or ``'hub:NAME'``.
        num_classes: The size of a new head. None keeps the checkpoint's head, which it must then have.
        label_smoothing: The fraction of a label that is spread over all classes, in training.
    """

    starts_from_folder = True

    def __new__(
        cls,
        path: str | os.PathLike,
        num_classes: VocabularySize | None = None,
        label_smoothing: Fraction = 0.0,
    ) -> Any:
        if importlib.util.find_spec('transformers') is None:
            raise ConfigError(
                'type', "needs transformers. Install it with: pip install 'imoe[transformers]'."
            )
        from imoe.models.transformers_classifier import TransformersClassifier  # It imports transformers.

        with under_key('path'):
            source = Source.read(path)
        architectures = source.config.get('architectures') or []
        if num_classes is None and not any('ForImageClassification' in str(name) for name in architectures):
            raise ConfigError('num_classes', f'is required, since {source.path} has no classification head.')
        with under_key('path'), naming(Path(source.path, CONFIG)), torch.device('meta'):
            model = TransformersClassifier(source, num_classes, label_smoothing)
        if torch.get_default_device().type != 'meta':
            load_source(model)
            model.to(torch.get_default_device()).eval()
        return model
