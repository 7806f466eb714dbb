"""What ``Predictor`` adds to the commands, whose tests cover the rest."""

import subprocess
import sys

import pytest
import torch

import imoe
from imoe.builder import evaluate_checkpoint
from imoe.data import Stripes
from imoe.errors import UserError
from imoe.models import MoELM
from tests.released.make import CASES, COMMON, LM, STORED

PERCEIVER = STORED / 'uni_perceiver' / 'checkpoint'


def test_importing_imoe_does_not_import_torch():
    code = "import sys, imoe; assert 'train' in dir(imoe); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, '-c', code], check=True, cwd=STORED.parents[2])


def test_other_classes_last_for_one_call():
    predictor, pixels = imoe.Predictor(PERCEIVER, device='cpu'), torch.rand(3, 8, 8)
    state = torch.get_rng_state()
    assert sorted(predictor.predict(pixels, classes=['a', 'b'])['classes']) == ['a', 'b']
    answer = predictor.predict(pixels)
    assert torch.get_rng_state().equal(state)
    expected = imoe.load_model(PERCEIVER)(pixels=pixels[None]).predictions['logits'][0].softmax(0)
    found = dict(zip(answer['classes'], answer['probabilities'], strict=True))
    assert [found[name] for name in Stripes('val').class_names] == pytest.approx(expected.tolist())


def test_a_model_that_is_given_generates_as_one_that_is_rebuilt():
    path, arguments = STORED / 'moe_lm' / 'checkpoint', {k: v for k, v in LM.items() if k != 'type'}
    first, second = (imoe.Predictor(path, model=model) for model in (None, MoELM(**arguments)))
    assert first.generate('A ', 9) == second.generate('A ', 9) != second.generate('A ', 9, seed=1)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(top_k=0), 'top_k: found 0'),
        (dict(classes=['a', 'b'], texts=['a', 'b']), 'not both'),
        (dict(classes=[1, 2]), r'classes\[0\]: found 1'),
        (dict(classes='cat'), 'classes: .*cat'),
        (dict(texts=[]), 'no texts'),
        ({}, 'absent.png'),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(UserError, match=message):
        imoe.Predictor(PERCEIVER).predict('absent.png', **options)


class RenamedStripes(Stripes):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.class_names = ['another', *self.class_names[1:]]


@pytest.mark.parametrize('kind', [Stripes, RenamedStripes])
def test_testing_on_other_classes_gets_a_warning(kind, caplog):
    case = CASES['uni_perceiver']
    dataset = case['train_data']['dataset'] | dict(type=kind, split='val', fraction=0.1)
    evaluate_checkpoint(COMMON | case | dict(val_data=dict(dataset=dataset, batch_size=32)), PERCEIVER)
    assert ('of which 3 are the same' in caplog.text) == (kind is RenamedStripes)


def test_a_model_in_the_wrong_place_is_named():
    with pytest.raises(UserError, match='model: found <class'):
        imoe.load_model('run', model=MoELM)
    for load in imoe.load_model, imoe.Predictor:
        with pytest.raises(UserError, match='path: found Identity'):
            load(torch.nn.Identity())
