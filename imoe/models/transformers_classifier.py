"""An image classifier of transformers, as a model that imoe trains."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForImageClassification

from imoe.errors import UserError
from imoe.models.image_classifier import ImageClassifier
from imoe.models.transformers_lm import building, conversion
from imoe.pretrained.adapter import Config, WeightAdapter, class_labels
from imoe.pretrained.lazy import Tensors
from imoe.pretrained.source import Source
from imoe.protocols import ModelOutput

_PREFIX = 'network.'


class TransformersClassifier(ImageClassifier):
    """``PretrainedClassifier`` describes the arguments.

    Attributes:
        network: transformers' model. Its modules keep their names.
    """

    def __init__(self, source: Source, num_classes: int | None, label_smoothing: float) -> None:
        super().__init__()
        self.source = source
        self.has_new_head = num_classes is not None
        self.class_names = [] if num_classes else class_labels(source.config)
        self.num_classes = num_classes or len(self.class_names)
        self.label_smoothing = label_smoothing
        self.network: Any = _build_network(source.config, self.num_classes)
        for name, parameter in self.network.named_parameters():
            if name.endswith('mask_token'):  # Only pre-training uses it, and DDP would wait for its gradient.
                parameter.requires_grad_(False)
        self._block_names = building.block_names(self.network)
        takes_any_size = 'interpolate_pos_encoding' in inspect.signature(self.network.forward).parameters
        self._options = {'interpolate_pos_encoding': True} if takes_any_size else {}

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise in place, as transformers does. Parts on the meta device draw nothing."""
        building.initialize(self.network, self.network)

    def blocks(self) -> list[nn.Module]:
        """The encoder's layers or stages."""
        return [self.network.get_submodule(name) for name in self._block_names]

    def weight_adapter(self) -> WeightAdapter:
        """Reads and writes the folders of this model's type."""
        return _Adapter(self)

    def forward(self, pixels: Tensor, labels: Tensor | None = None) -> ModelOutput:
        """The summed loss and the ``logits``, for the arguments of ``ViTClassifier.forward``."""
        logits = self.network(pixel_values=pixels, **self._options).logits
        losses = {} if labels is None else {'cross_entropy': self.cross_entropy(logits, labels)}
        return ModelOutput(losses, predictions={'logits': logits})


def _build_network(config: Config, num_classes: int) -> Any:
    config = building.model_config(config) | {'id2label': {i: str(i) for i in range(num_classes)}}
    for key in 'label2id', 'num_labels':
        config.pop(key, None)
    return building.build_network(config, AutoModelForImageClassification, 'image classifier')


class _Adapter(WeightAdapter):
    """The adapter of one model. It is in no registry, since it serves every ``model_type``."""

    model_class = TransformersClassifier

    def __init__(self, model: TransformersClassifier) -> None:
        with torch.device('meta'):  # Without experts or adapters.
            self._network = _build_network(model.source.config, model.num_classes)

    def check(self, config: Config, model: Any) -> None:
        found, own = config.get('model_type'), model.source.config['model_type']
        if found != own:
            raise UserError(f'found model_type={found!r}, but the model is a {own}.')

    def config(self, model: Any) -> dict[str, Any]:
        names = model.class_names or [str(index) for index in range(model.num_classes)]
        config = {key: value for key, value in model.source.config.items() if key != 'num_labels'}
        return building.model_config(config) | {
            'architectures': [type(self._network).__name__],
            'id2label': {str(index): name for index, name in enumerate(names)},
            'label2id': {name: index for index, name in enumerate(names)},
        }

    def from_stored(self, tensors: Tensors, model: Any) -> Tensors:
        """Parts that a classifier does not use, such as a pooler or a decoder, are left out."""
        stored = conversion.from_stored(tensors, self._network)
        result = {}
        for name, place in self._network.state_dict().items():
            is_backbone = name.startswith(f'{self._network.base_model_prefix}.')
            is_needed = is_backbone or not model.has_new_head
            if name in stored and (is_needed or not self._is_head(name, model.num_classes)):
                result[_PREFIX + name] = stored[name]
            elif is_needed and place.is_floating_point():
                raise UserError(f'tensor {name} is missing; config.json calls for {list(place.shape)}.')
        return result

    def to_stored(self, tensors: Tensors, model: Any) -> Tensors:
        own = {name.removeprefix(_PREFIX): tensor for name, tensor in tensors.items()}
        return conversion.to_stored(own, self._network)

    def _is_head(self, name: str, num_classes: int) -> bool:
        module = self._network.get_submodule(name.rpartition('.')[0])
        return isinstance(module, nn.Linear) and module.out_features == num_classes
