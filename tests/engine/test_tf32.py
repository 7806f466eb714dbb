"""The ``tf32`` key."""

import pytest
import torch

import imoe
from imoe.builder import evaluate_checkpoint
from imoe.builder.precision import allowing_tf32
from tests.parallel.runs import lm_config, train_all
from tests.toys import records

matmul = torch.backends.cuda.matmul


@pytest.fixture
def seen():
    """What torch's new and old getters say whenever a module runs."""
    settings = set()

    def note(*_):
        settings.add((matmul.fp32_precision, matmul.allow_tf32, torch.get_float32_matmul_precision()))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield settings


@pytest.mark.parametrize('tf32', [False, True])
def test_it_holds_in_training_testing_and_prediction_and_no_longer(tmp_path, seen, caplog, tf32):
    before = matmul.fp32_precision
    config = lm_config(tmp_path, total_iters=1, tf32=tf32, log_level='WARNING', model__vocab_size=300)
    for work in (
        lambda: train_all([config]),
        lambda: evaluate_checkpoint(config, tmp_path),
        lambda: imoe.Predictor(tmp_path, device='cpu').generate('a', 1, tokenizer='bytes'),
    ):
        seen.clear()
        caplog.clear()
        work()
        assert seen == {('tf32', True, 'high') if tf32 else (before, False, 'highest')}
        assert ('tf32=True has no effect on cpu' in caplog.text) == tf32
        assert (matmul.fp32_precision, matmul.allow_tf32) == (before, False)


def test_it_changes_nothing_on_a_cpu(tmp_path):
    train_all([lm_config(tmp_path / str(tf32), total_iters=2, tf32=tf32) for tf32 in (False, True)])
    assert records(tmp_path / 'True') == records(tmp_path / 'False')


def test_a_program_keeps_its_own_setting(tmp_path, seen):
    with allowing_tf32(True):
        train_all([lm_config(tmp_path / str(tf32), total_iters=1, tf32=tf32) for tf32 in (False, True)])
        assert matmul.allow_tf32
    assert seen == {('tf32', True, 'high')}


@pytest.mark.gpu
def test_a_card_rounds_the_inputs_of_a_matmul():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip('the card has no TF32')
    identity = torch.eye(512, device='cuda')
    values = torch.full_like(identity, 1 + 2**-15)  # Between two numbers of TF32.
    with allowing_tf32(True):
        assert (values @ identity == 1).all()
    assert torch.equal(values @ identity, values)
