"""Layer-wise learning rate decay on every family, against powers of 0.5 that are worked out by hand."""

import copy
from fnmatch import fnmatchcase

import pytest
import torch
from torch import nn

from imoe.registry import MODELS
from imoe.solver import build_optimizer
from tests.models.data2vec2.tiny import DECODER, SIZES
from tests.models.uni_perceiver.tiny import model_section

VIT = dict(image_size=8, patch_size=4, hidden_size=8, num_layers=2, num_heads=2, ffn_hidden_size=8)
LM = dict(vocab_size=9, hidden_size=8, num_layers=2, num_heads=2, num_kv_heads=2, ffn_hidden_size=8)
TEXT = {'embedding.*': 0.125, 'layers.0.*': 0.25, 'layers.1.*': 0.5}
# For each model, the learning rate of the parameters that a pattern is the first to match.
CASES = {
    'data2vec': (dict(type='Data2VecText', **SIZES, decoder=DECODER), TEXT | {'decoder.*': 1}),
    'text classifier': (dict(type='Data2VecTextClassifier', **SIZES, num_classes=2), TEXT | {'head.*': 1}),
    'language model': (
        dict(type='MoELM', **LM, moe=dict(num_experts=2, top_k=1)),
        TEXT | {'norm.*': 1, 'head.*': 1},
    ),
    'Uni-Perceiver': (model_section(), TEXT | {'head.*': 1}),
    'folded Uni-Perceiver': (
        model_section(moe=None, target_layers=[0, 1]),
        TEXT | {'target_layers.0.*': 0.25, 'target_layers.1.*': 0.5, 'head.*': 1},
    ),
    'image classifier': (
        dict(type='ViTClassifier', **VIT, num_classes=2),
        {'encoder.layers.0.*': 0.25, 'encoder.layers.1.*': 0.5, 'encoder.*': 0.125, 'norm.*': 1, 'head.*': 1},
    ),
    'MAE': (
        dict(type='MAE', **VIT, decoder_hidden_size=8, decoder_num_layers=1, decoder_num_heads=2),
        {
            'encoder.layers.0.*': 0.125,
            'encoder.layers.1.*': 0.25,
            'encoder.norm.*': 1,
            'encoder.*': 0.0625,
            'decoder.layers.0.*': 0.5,
            'decoder.*': 1,
        },
    ),
}


def learning_rates(model):
    optimizer = build_optimizer(model, dict(type='SGD', lr=1.0, paramwise_cfg=dict(layer_decay=0.5)))
    return {name: group['lr'] for group in optimizer.param_groups for name in group['param_names']}


@pytest.mark.parametrize('family', CASES)
def test_each_family(family):
    section, expected = CASES[family]
    torch.manual_seed(0)
    found = learning_rates(MODELS.build(section))
    patterns = {name: next(p for p in expected if fnmatchcase(name, p)) for name in found}
    assert found == {name: expected[pattern] for name, pattern in patterns.items()}
    assert set(patterns.values()) == set(expected)


def test_a_teacher_is_not_taken_for_the_blocks_of_a_model_that_lists_none():
    student = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model = nn.Module()
    model.teacher = copy.deepcopy(student).requires_grad_(False)
    model.teacher.is_copy = True
    model.student = student
    assert learning_rates(model) == {'student.0.weight': 0.25, 'student.1.weight': 0.5}
