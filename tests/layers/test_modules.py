import pytest
import torch
import torch.nn.functional as F
from torch import nn

from imoe.layers.modules import blocks_of, in_evaluation_mode
from imoe.registry import MODELS
from tests.toys import CLASSES, FEATURES, records, train


@MODELS.register_module(force=True)
class BlocksAsSubmodule(nn.Module):
    """It keeps its layers as timm's models do."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(FEATURES, 8), nn.Tanh(), nn.Linear(8, CLASSES))

    def reset_parameters(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.1)

    def forward(self, inputs, labels):
        return F.cross_entropy(self.blocks(inputs), labels)


def test_a_model_with_a_submodule_named_blocks_trains(tmp_path):
    train(tmp_path, model=dict(type='BlocksAsSubmodule'))
    losses = [record['loss'] for record in records(tmp_path, 'train')]
    assert sum(losses[-3:]) < sum(losses[:3])


@pytest.mark.parametrize('form', [list, lambda blocks: dict(zip('ab', blocks, strict=True))])
def test_blocks_go_by_their_names_in_the_model(form):
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(3)))
    model.blocks = lambda: form([model[0], model[2]])
    assert blocks_of(model) == {'0': model[0], '2': model[2]}


def test_each_module_gets_its_own_mode_back_even_after_an_error():
    model = nn.Sequential(nn.Dropout(1.0), nn.Dropout().eval())
    with pytest.raises(ZeroDivisionError), in_evaluation_mode(model):
        assert model(torch.ones(1)) == 1
        raise ZeroDivisionError
    assert [module.training for module in model.modules()] == [True, True, False]
