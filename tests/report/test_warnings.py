"""Whole runs with a fault: the log and the page name it in the same words."""

import pytest
import torch

from imoe.errors import RunError
from tests.engine.probes import probe, spoil
from tests.report.runs import Page
from tests.toys import train

TITLES = 'Dead experts', 'Overloaded experts', 'Dropped tokens', 'Skipped updates', 'Starved data loader'


@torch.no_grad()
def collapse(runner):
    """Every token prefers expert 2."""
    runner.model.encoder.bias[0] = 100
    runner.model.moe.router.weight[:, 0] = torch.tensor([0, 0, 1, 0])


def starve(runner):
    runner.timing = runner.timing | dict(iter_time=0.5, data_time=0.4)


def warned(work_dir):
    lines = (line.partition(' WARNING ')[2] for line in (work_dir / 'train.log').read_text().splitlines())
    return [line for line in lines if line.startswith(TITLES)]


def shown(work_dir):
    texts = Page(work_dir).texts
    return ['{}: {} {}'.format(*texts[i : i + 3]) for i, text in enumerate(texts) if text in TITLES]


@pytest.mark.parametrize(
    ('changes', 'titles'),
    [
        ({}, ()),
        (dict(model__top_k=1, custom_hooks=[probe(before_train_iter=collapse)]), TITLES[:2]),
        (dict(model__capacity_factor=0.5, model__capacity_scope='batch'), TITLES[2:3]),
        (dict(custom_hooks=[spoil(3, 4)]), TITLES[3:4]),
        (dict(custom_hooks=[probe(after_train_iter=starve)]), TITLES[4:]),
        (dict(fp16=dict(init_scale=1024), custom_hooks=[spoil(3, 4)]), ()),
        (dict(fp16=dict(init_scale=2), custom_hooks=[spoil(3, 4)]), TITLES[3:4]),
    ],
)
def test_the_log_and_the_page_agree(changes, titles, tmp_path):
    train(tmp_path, model=dict(type='ToyMoE'), train_data__batch_size=16, log_config__period=5, **changes)
    assert tuple(line.partition(':')[0] for line in warned(tmp_path)) == titles
    assert shown(tmp_path) == warned(tmp_path)


def test_a_fault_is_logged_when_it_arises_and_not_again_after_a_resume(tmp_path):
    hooks, seen = [probe(after_train_iter=starve)], {}
    note = probe(
        'VERY_LOW', after_train_iter=lambda runner: seen.setdefault(len(warned(tmp_path)), runner.iter)
    )
    train(tmp_path, total_iters=150, log_config__period=25, custom_hooks=[*hooks, note])
    train(tmp_path, resume=True, total_iters=200, log_config__period=25, custom_hooks=hooks)
    assert seen == {0: 1, 1: 100} and len(warned(tmp_path)) == 1


def test_a_run_that_fails_before_its_first_record_is_explained(tmp_path):
    with pytest.raises(RunError):
        train(tmp_path, log_config__period=50, custom_hooks=[spoil(*range(13))])
    assert shown(tmp_path) == warned(tmp_path) and '10 updates had' in shown(tmp_path)[0]
    assert 'The last attempt failed|Stopped after iteration 10' in Page(tmp_path).text
