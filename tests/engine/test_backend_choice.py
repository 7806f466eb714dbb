"""A run keeps to one backend of the expert op."""

import pytest

from imoe import ops
from imoe.builder import build_runner
from imoe.errors import UserError
from imoe.ops import backends
from imoe.parallel.world import World
from tests.toys import toy_config


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Trains up to an iteration under a value of IMOE_OPS, and returns the backend that the ops saw."""

    def train(variable, until):
        monkeypatch.setenv('IMOE_OPS', variable)
        runner = build_runner(toy_config(tmp_path, by_iter=True, total_iters=until), resume=True)
        seen = set()

        def look(*_):
            seen.add(ops.backend('cpu'))
            monkeypatch.setenv('IMOE_OPS', 'cpu' if 'torch' in seen else 'torch')

        runner.model.register_forward_pre_hook(look)
        runner.train()
        (name,) = seen
        return name

    return train


def test_a_resume_keeps_the_backend_until_another_is_asked_for(run, tmp_path):
    assert [run('torch', 2), run('auto', 4), run('cpu', 6), run('auto', 8)] == [
        'torch',
        'torch',
        'cpu',
        'cpu',
    ]
    log = (tmp_path / 'train.log').read_text()
    assert (log.count('ops: torch'), log.count('ops: cpu')) == (2, 2)
    assert log.count('changes the backend from torch to cpu') == 1
    assert not backends._held


def test_a_resume_does_not_fall_back_by_itself(run, monkeypatch):
    assert run('auto', 2) == 'cpu'
    monkeypatch.setattr(backends, '_loaded', {})
    monkeypatch.setattr(backends, '_failures', {('cpu', 'cpu'): 'there is no compiler'})
    with pytest.raises(UserError, match=r'so far used the cpu backend.*no compiler.*IMOE_OPS=torch'):
        run('auto', 4)
    with pytest.raises(UserError, match=r'IMOE_OPS=cpu is set.*no compiler'):
        run('cpu', 4)
    assert run('torch', 4) == 'torch'


def test_ranks_take_the_slowest_backend_that_one_of_them_chose(run, monkeypatch):
    monkeypatch.setattr(World, 'gather', lambda self, value: [value, 'torch'] if value == 'cpu' else [value])
    assert run('auto', 2) == 'torch'


def test_a_backend_of_another_device_is_refused(run):
    with pytest.raises(
        UserError, match='IMOE_OPS=triton is set, but a run on cpu takes one of auto, cpu, torch'
    ):
        run('triton', 2)


def test_a_misspelt_backend_is_refused_before_the_run_is_built(run, tmp_path):
    with pytest.raises(UserError, match='IMOE_OPS must be one of'):
        run('troch', 2)
    assert not (tmp_path / 'train.log').exists()
