"""Whole MMEngine projects, unmodified, against MMEngine's own Runner."""

import json
import shutil
import signal
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from imoe.checkpoint import Checkpoint
from tests.compat.mmengine_runs import commands, in_child, killed_in, make_images, reference, within
from tests.parallel.runs import assert_identical_run, on_ranks
from tests.toys import records

pytestmark = pytest.mark.slow
CLOSE = dict(atol=1e-5, rtol=1e-5)
IN_ORDER = 'train_dataloader.sampler.shuffle'


class Project(NamedTuple):
    config: str
    batch_size: int
    accumulation: int = 1
    can_shard: bool = True
    folder: Path | None = None

    def train(self, work_dir, *options):
        return f'train {self.config} --work-dir {work_dir} --cfg-options log_level=ERROR {" ".join(options)}'


PROJECTS = {
    'pictures': Project('cfg.py', 12),
    'sequences': Project('cfg.py', 4, accumulation=2),
    'stations': Project('configs/cfg.py', 8, can_shard=False),  # MMEngine's EMAHook copies the whole model.
    'shared': Project('cfg.py', 12),
}


@pytest.fixture(scope='module', params=PROJECTS)
def project(request, tmp_path_factory):
    """A copy, with runs by MMEngine and by imoe from equal weights, and runs of the config as it is."""
    source = Path(__file__).with_name('mmengine_projects') / request.param
    if request.param == 'shared':
        source = request.getfixturevalue('shared') / 'cases/mmengine_project'
    folder = shutil.copytree(source, tmp_path_factory.mktemp('mmengine') / request.param)
    make_images(folder / 'images')
    project = PROJECTS[request.param]._replace(folder=folder)
    assert in_child(folder, reference, project.config, {IN_ORDER: False}) == 0
    lines = [
        project.train('whole'),
        project.train('ordered', f'{IN_ORDER}=False', 'load_from=initial.pth'),
        f'convert-config {project.config} -o elsewhere/native.py',
    ]
    assert in_child(folder, commands, *lines) == 0
    return project


def outcome(work_dir):
    """The logged numbers and the weights. One project logs its rank's batch size, as ``batch``."""
    log = [{k: v for k, v in line.items() if k not in ('mode', 'batch')} for line in records(work_dir)]
    return log, dict(Checkpoint(work_dir).weights())


def test_it_equals_mmengines_runner(project):
    expected = json.loads((project.folder / 'reference.json').read_text())
    work_dir, size = project.folder / 'ordered', project.accumulation
    updates = [expected['train'][start : start + size] for start in range(0, len(expected['train']), size)]
    for found, steps in zip(records(work_dir, 'train'), updates, strict=True):
        means = {key: sum(step[key] for step in steps) / size for key in steps[0] if key != 'rates'}
        torch.testing.assert_close({key: found[key] for key in means}, means, **CLOSE)
        # The log has the learning rate of a group without a multiplier. The weights show the others.
        assert pytest.approx(found['lr'], rel=1e-9) in steps[-1]['rates']
    assert len(expected['val']) >= 3
    for found, values in zip(records(work_dir, 'val'), expected['val'], strict=True):
        values['iter'] //= size
        torch.testing.assert_close({key: found[key] for key in values}, values, **CLOSE)
    weights = dict(Checkpoint(work_dir).weights())
    torch.testing.assert_close(weights, dict(torch.load(project.folder / 'final.pth')), **CLOSE)


def test_it_resumes_exactly_after_a_kill(project):
    line = project.train('killed', 'resume=True')
    assert in_child(project.folder, killed_in, 8, line) == -signal.SIGKILL
    assert Checkpoint(project.folder / 'killed').iteration == 6
    assert in_child(project.folder, commands, line) == 0
    assert_identical_run(project.folder / 'killed', project.folder / 'whole')


def test_two_ranks_match_one_process_with_and_without_sharding(project):
    halved = f'train_dataloader.batch_size={project.batch_size // 2}'
    layouts = {'two': '', 'sharded': 'parallel.fsdp=True'} if project.can_shard else {'two': ''}
    lines = [project.train(name, halved, option) for name, option in layouts.items()]
    on_ranks(2, within, project.folder, commands, *lines)
    for name in layouts:
        torch.testing.assert_close(outcome(project.folder / name), outcome(project.folder / 'whole'), **CLOSE)


def test_the_converted_config_trains_to_the_same_numbers(project):
    line = 'train elsewhere/native.py --work-dir converted --cfg-options log_level=ERROR'
    assert in_child(project.folder, commands, line, f'test {project.config} converted') == 0
    tested = json.loads((project.folder / 'printed.txt').read_text().splitlines()[-1])
    assert len(tested) > 1 and tested.items() <= records(project.folder / 'whole', 'val')[-1].items()
    assert not (project.folder / 'converted/translation.txt').exists()
    assert_identical_run(project.folder / 'converted', project.folder / 'whole')
