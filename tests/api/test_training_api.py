"""``imoe.train`` on configs and on objects, against runs from a config and a plain loop."""

import copy
import logging
import os
import signal
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import imoe
from imoe.config import load_config
from imoe.engine import Hook
from imoe.errors import UserError
from imoe.evaluation import Accuracy
from imoe.models import Data2VecText, MoELM
from imoe.registry import HOOKS
from tests.parallel.runs import assert_same_run, on_ranks
from tests.toys import StopAt, ToyData, ToyModel, records, toy_config, train

QUIET = dict(log_config=dict(period=1, tensorboard=False), model_device='cpu', seed=0)
SMALL_LM = dict(vocab_size=256, num_kv_heads=1, hidden_size=8, num_layers=1, num_heads=2, ffn_hidden_size=8)
TEXT = dict(dataset=dict(type='PackedText', files=__file__, seq_len=8), batch_size=2)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def objects(**changes):
    torch.manual_seed(0)
    model = ToyModel(dropout=0.2)
    groups = [dict(params=model.encoder.parameters(), lr=0.01), dict(params=model.head.parameters())]
    keys = dict(
        model=model,
        optimizer=torch.optim.AdamW(groups, lr=0.05),
        train_data=dict(dataset=ToyData(noise=0.1), batch_size=4),
        val_data=dict(dataset=ToyData(10, seed=1), batch_size=4, metrics=[Accuracy()]),
        lr_config=dict(policy='StepLR', step_size=2, gamma=0.5),
        by_iter=True,
        total_iters=8,
    )
    return keys | QUIET | changes


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), atol=0, rtol=0)


def test_every_form_of_a_config_gives_the_same_run():
    train('expected', optimizer__lr=0.01)
    train('first')
    for n, config in enumerate([toy_config('first'), 'first/config.py', load_config('first/config.py')]):
        imoe.train(config, work_dir=f'run{n}', optimizer=dict(lr=0.01))
        assert records(f'run{n}') == records('expected')


def test_a_shipped_config_takes_an_object_in_place_of_a_section():
    model = MoELM(**SMALL_LM)
    before = copy.deepcopy(model)
    runner = imoe.build_runner(
        'moe_lm/quickstart', model=model, train_data=TEXT, val_data=None, eval_iter_period=None, **QUIET
    )
    runner.resources.close()
    assert runner.model is model
    assert_same_weights(model, before)


def test_a_teacher_keeps_its_weights():
    model = Data2VecText(
        vocab_size=259,
        pad_id=257,
        max_positions=16,
        hidden_size=16,
        num_layers=1,
        num_heads=2,
        decoder=dict(hidden_size=16),
    )
    for _, average, _ in model.teacher_pairs():
        average.data.add_(1)
    before = copy.deepcopy(model)
    data = dict(dataset=dict(type='TextBlocks', files=__file__, seq_len=8), batch_size=2)
    imoe.build_runner(
        model=model, train_data=data, optimizer=dict(type='SGD'), total_epochs=1
    ).resources.close()
    assert_same_weights(model, before)


def test_objects_train_as_in_a_plain_loop():
    model, data = ToyModel(), [ToyData(12)[index] for index in range(12)]
    twin = copy.deepcopy(model)
    optimizer, own = (torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, twin))
    section = dict(dataset=data, batch_size=4, shuffle=False)
    runner = imoe.train(model=model, optimizer=optimizer, train_data=section, total_epochs=2, **QUIET)
    for batch in 2 * list(DataLoader(data, 4)):
        own.zero_grad()
        twin(**batch)['loss'].backward()
        own.step()
    assert runner.optimizer is optimizer
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert_same_weights(imoe.load_model(runner.work_dir, model=ToyModel()), model)
    with pytest.raises(UserError, match=r'ToyModel that was built in Python.*model='):
        imoe.load_model(runner.work_dir)
    with pytest.raises(UserError, match='model: was a ToyModel built in Python'):
        imoe.train(runner.work_dir / 'config.py', resume=True)


class Interrupt(Hook):
    def after_train_iter(self, runner):
        if runner.iter == 5:
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize('same_objects', [True, False])
def test_an_interrupted_run_resumes_exactly(same_objects, caplog):
    whole = imoe.train(**objects(work_dir='whole'))
    keys = objects(custom_hooks=[Interrupt()])
    with pytest.raises(KeyboardInterrupt, match='iteration 5'):
        imoe.train(**keys)
    assert 'resume=True continues' in caplog.text and '--resume' not in caplog.text
    caplog.clear()
    resumed = imoe.train(**keys if same_objects else objects(custom_hooks=[Interrupt()]), resume=True)
    assert 'Resuming' in caplog.text and 'Changed' not in caplog.text
    assert records(resumed.work_dir) == records('whole')
    assert_same_weights(resumed.model, whole.model)


def test_a_cell_can_be_run_again():
    replaced = imoe.build_runner(**objects())
    folders = [imoe.train(**objects(custom_hooks=[StopAt(n)])).work_dir.name for n in (2, 3)]
    assert folders == ['run', 'run_2']
    with pytest.raises(UserError, match='trains once'):
        replaced.train()
    assert imoe.train(**objects(), resume=True).work_dir.name == 'run_2'
    assert imoe.train(**objects(), resume='work_dirs/run/checkpoints/iter_2').work_dir.name == 'run'
    with pytest.raises(UserError, match='Add resume=True to continue it, or choose another work_dir'):
        imoe.train(**objects(work_dir='work_dirs/run'))


def test_a_resume_leaves_the_run_of_a_config_with_a_numbered_name_alone():
    imoe.train(**objects(custom_hooks=[StopAt(2)], work_dir='work_dirs/run_2'))  # As run_2.py would.
    assert imoe.train(**objects(custom_hooks=[StopAt(3)])).work_dir.name == 'run'
    assert imoe.train(**objects(), resume=True).work_dir.name == 'run'
    assert imoe.train(**objects()).work_dir.name == 'run_3'
    assert records('work_dirs/run_2')[-1]['iter'] == 2


def test_a_run_without_a_checkpoint_yet_does_not_resume_the_one_before():
    imoe.train(**objects(custom_hooks=[StopAt(2)]))
    imoe.build_runner(**objects()).resources.close()
    runner = imoe.build_runner(**objects(), resume=True)
    runner.resources.close()
    assert (runner.work_dir.name, runner.iter) == ('run_2', 0)


def test_a_class_can_be_defined_and_registered_again():
    cell = '@HOOKS.register_module()\nclass HookOfACell(Hook):\n    version = {}'
    try:
        for version in (1, 2):
            exec(cell.format(version), dict(HOOKS=HOOKS, Hook=Hook, __name__='__main__'))
        assert HOOKS.get('HookOfACell').version == 2
        with pytest.raises(UserError, match='already registered'):
            exec(cell.format(3), dict(HOOKS=HOOKS, Hook=Hook, __name__='another'))
    finally:
        HOOKS.module_dict.pop('HookOfACell')


def test_lines_are_not_doubled_by_the_programs_own_logging(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, 'handlers', [logging.StreamHandler(sys.stderr)])
    imoe.train(**objects())
    assert ''.join(capsys.readouterr()).count('train iter 8/8') == 1


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        (dict(model=ToyModel), 'model: found the class ToyModel'),
        (dict(model=ToyModel()), "optimizer: holds parameters that are not the model's"),
        (dict(train_data=ToyData()), r'train_data: found a ToyData, expected dict\(dataset='),
        (dict(train_data=dict(dataset=iter([]), batch_size=1)), 'train_data.dataset: needs __len__'),
        (dict(custom_hooks=[print]), 'custom_hooks.0: found'),
        (dict(auto_scale_lr=dict(base_batch_size=2)), 'auto_scale_lr: cannot scale'),
        ({'optimizer.lr': 1.0}, 'optimizer.lr: has no effect'),
        (dict(resume=1), 'resume: found 1'),
        (dict(total_iter=3), "Did you mean 'total_iters'"),
        (dict(config=ToyModel()), 'Found a ToyModel as the config'),
    ],
)
def test_mistakes(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        imoe.train(**objects(**changes))
    assert not list(tmp_path.iterdir())


def train_own_weights(work_dir):
    """Each rank builds other weights, and the run must take the first rank's."""
    torch.manual_seed(int(os.environ.get('RANK', 0)))
    parallel = dict(fsdp=work_dir.name == 'two')
    keys = dict(train_data=TEXT | dict(global_batch_size=4), by_iter=True, total_iters=2, parallel=parallel)
    imoe.train(model=MoELM(**SMALL_LM), optimizer=dict(type='SGD'), work_dir=work_dir, **keys, **QUIET)


@pytest.mark.slow
def test_a_sharded_object_starts_from_the_first_ranks_weights(tmp_path):
    train_own_weights(tmp_path / 'one')
    on_ranks(2, train_own_weights, tmp_path / 'two')
    assert_same_run(tmp_path / 'two', tmp_path / 'one')
    assert 'model: MoELM,' in (tmp_path / 'two' / 'train.log').read_text()
