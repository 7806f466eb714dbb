"""Retrieval, captioning and prompts in whole runs on two ranks."""

import pytest
import torch

from imoe.builder import build_runner, load_model
from imoe.registry import DATASETS
from tests.models.uni_perceiver.tiny import MOE, NAMES, RandomClips, clips, run_config
from tests.parallel.runs import assert_same_run, on_ranks, train_all

pytestmark = pytest.mark.slow


@DATASETS.register_module()
class CaptionedClips(RandomClips):
    def __getitem__(self, index):
        return super().__getitem__(index)['pixels'], [f'{NAMES[index % 5]} {index}']

    def collate(self, samples):
        pixels, captions = zip(*samples, strict=True)
        return dict(pixels=torch.stack(pixels), captions=list(captions))


def config(work_dir, task, size=10, batch_size=2, model=None, **changes):
    """An epoch of 10 ends with a filler for the second rank, and one of 11 with a single sample."""
    quiet = dict(moe=MOE, drop_path=0.0, random_time_offset=False, tasks=dict(pairs=task))
    data = dict(dataset=dict(type='CaptionedClips', size=size), batch_size=batch_size, global_batch_size=4)
    return run_config(
        work_dir,
        quiet | (model or {}),
        custom_imports=dict(imports=[__name__]),
        train_data=data,
        val_data=dict(dataset=dict(type='CaptionedClips', size=5), batch_size=2),
        total_epochs=1,
        **changes,
    )


def test_gathered_retrieval_equals_one_process_on_the_whole_batch(tmp_path):
    task, runs = dict(type='Retrieval', gather=True, label_smoothing=0.1), {}
    for size in (10, 11):
        train_all([config(tmp_path / str(size), task, size, batch_size=4)])
        for fsdp in (False, True):
            runs[size, fsdp] = config(tmp_path / f'{size}-{fsdp}', task, size, parallel=dict(fsdp=fsdp))
    on_ranks(2, train_all, list(runs.values()))
    for (size, _), run in runs.items():
        assert_same_run(run['work_dir'], tmp_path / str(size))


def train_and_caption(section):
    """Then the second rank's captions all end at once, while the first rank's go on."""
    runner = build_runner(section)
    runner.train()
    task, rank = runner.model.task(), int(torch.distributed.get_rank())
    score = task.logits
    task.logits = lambda *args: score(*args) + 100 * (2 * rank - 1) * (torch.arange(258) == 256)
    return runner.model.caption(clips()[rank:])


def test_prompted_captioning_under_fsdp(tmp_path):
    task = dict(type='Captioning', max_steps=3)
    model = dict(moe=MOE | dict(condition='context'), prompts=dict(token_bias=True, deep=2, inputs=1))
    train_all([config(tmp_path / 'one', task, model=model)])
    sharded = config(tmp_path / 'two', task, model=model, parallel=dict(fsdp=True), recompute=True)
    first, second = on_ranks(2, train_and_caption, sharded)
    assert_same_run(tmp_path / 'two', tmp_path / 'one')
    assert first == load_model(tmp_path / 'one').caption(clips()) and all(first) and second == ['', '']
