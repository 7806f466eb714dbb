"""One run from a YAML file, against the same run from its converted config."""

import shutil

import torch

from imoe.builder import build_runner
from imoe.cli import main
from imoe.config import load_config
from imoe.solver import build_optimizer, build_schedule
from tests.toys import records


def assert_resumes_and_converts(path, sets, options, tmp_path, middle):
    """Train ``path``, go on from ``middle`` elsewhere, and train its conversion. Returns its log."""
    whole, resumed, converted = tmp_path / 'whole', tmp_path / 'resumed', tmp_path / 'converted.py'
    given = [str(path), '--set', *sets, '--cfg-options', *options]
    assert not main(['train', *given, '--work-dir', str(whole)])
    last = records(whole)[-1]['iter']
    assert middle < last
    shutil.copytree(whole, resumed)
    for checkpoint in resumed.glob('checkpoints/iter_*'):
        if checkpoint.name != f'iter_{middle}':
            shutil.rmtree(checkpoint)
    assert (resumed / 'checkpoints' / f'iter_{middle}').is_dir()
    assert not main(['train', *given, '--work-dir', str(resumed), '--resume'])
    assert records(resumed) == records(whole)
    assert not main(['convert-config', *given, '--output', str(converted)])
    build_runner(dict(load_config(converted)) | dict(work_dir=str(tmp_path / 'native'))).train()
    assert records(tmp_path / 'native') == records(whole)
    return records(whole)


def rates_of(config, steps, length, epoch_iters=0, scale=1):
    """The translated rate after each of these numbers of updates."""
    section = config['optimizer'] | dict(lr=config['optimizer']['lr'] * scale)
    optimizer = build_optimizer(torch.nn.Linear(2, 2), section)
    schedule, rates = build_schedule(config['lr_config'], optimizer, length, epoch_iters=epoch_iters), []
    for step in steps:
        schedule.apply(step)
        rates.append(optimizer.param_groups[0]['lr'])
    return rates
