"""A layer that a user puts into a built-in model keeps the initial values that its own code gives it."""

from pathlib import Path

import pytest
import torch
from torch import nn

from imoe.builder.model import build_model, place_model
from imoe.builder.settings import RunSettings
from imoe.config import load_config
from imoe.errors import ConfigError
from imoe.layers import Router
from imoe.parallel import World
from imoe.registry import MODELS

CONFIGS = Path(__file__).parents[2] / 'configs'
FAMILIES = {
    **{path.parent.name: load_config(path).model.to_dict() for path in CONFIGS.glob('*/quickstart.py')},
    'ViTClassifier': load_config(CONFIGS / 'mae/fashion_mnist_probe.py').model.to_dict(),
    'Data2VecTextClassifier': dict(
        type='Data2VecTextClassifier', num_classes=2, vocab_size=9, hidden_size=8, num_layers=1, num_heads=2
    ),
}


class ResettingRouter(Router):
    def __init__(self):
        nn.Module.__init__(self)
        self.weight = nn.Parameter(torch.empty(2, 4))
        self.register_buffer('temperature', torch.empty(()))
        self.project = nn.Linear(4, 4, bias=False)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.constant_(self.weight, 3)
        nn.init.eye_(self.project.weight)
        self.temperature.fill_(2)


class ConstructedRouter(Router):
    def __init__(self):
        super().__init__(4, 2, 1)
        nn.init.constant_(self.weight, 3)
        self.register_buffer('temperature', torch.tensor(2.0))


class PlainModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.full((4,), 5.0))
        self.register_buffer('order', torch.arange(4), persistent=False)
        self.register_buffer('mask', torch.tensor([True, False]))
        self.layers = nn.Sequential(nn.Linear(4, 4, bias=False), nn.GroupNorm(2, 4))
        nn.init.eye_(self.layers[0].weight)


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.empty(4))


def tensors_of(module):
    return dict(module.named_parameters()) | dict(module.named_buffers())


def started(section):
    """As a run starts it: on the meta device, and then block by block."""
    settings = RunSettings(section)
    return place_model(build_model(settings, 0), settings, 0, World()).model


def with_layer(section, layer_class):
    class Changed(MODELS.get(section['type'])):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.blocks()[0].mine = layer_class()
            self.last = layer_class()

    return section | {'type': Changed}


@pytest.mark.parametrize('family', sorted(FAMILIES))
@pytest.mark.parametrize('layer_class', [ResettingRouter, ConstructedRouter, PlainModule])
def test_its_own_values_are_kept(family, layer_class, caplog):
    section = with_layer(FAMILIES[family], layer_class)
    whole = MODELS.build(section)
    whole.reset_parameters()
    for model in started(section), whole:
        for layer in model.blocks()[0].mine, model.last:
            torch.testing.assert_close(tensors_of(layer), tensors_of(layer_class()), atol=0, rtol=0)
    assert ('built whole' in caplog.text) == (layer_class is not ResettingRouter)


def test_torch_layers_that_it_leaves_alone_start_as_the_familys(caplog):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(4, 4)

    wrapped = started(with_layer(FAMILIES['moe_lm'], Wrapper))
    bare = started(with_layer(FAMILIES['moe_lm'], lambda: nn.Linear(4, 4)))
    torch.testing.assert_close(list(wrapped.parameters()), list(bare.parameters()), atol=0, rtol=0)
    assert 'built whole' not in caplog.text


@pytest.mark.parametrize('family', sorted(FAMILIES))
def test_a_built_in_model_sets_all_its_tensors_itself(family, caplog):
    started(FAMILIES[family])
    assert 'built whole' not in caplog.text


def test_a_tensor_that_no_code_sets_is_refused():
    with pytest.raises(ConfigError, match=r'leaves layers\.0\.mine\.gain unset'):
        started(with_layer(FAMILIES['moe_lm'], Forgetful))
