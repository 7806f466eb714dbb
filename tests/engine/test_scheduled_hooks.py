"""``FreezeHook`` and ``SwitchPipelineHook``."""

import pytest

from imoe.builder import build_runner
from imoe.errors import ConfigError
from imoe.registry import MODELS
from tests.engine.probes import probe, weights
from tests.engine.test_hook_effects import assert_resumes, config, resumed, run
from tests.toys import ToyModel


def freeze(*params, **schedule):
    return dict(type='FreezeHook', params=list(params), **schedule)


def updates_that_move(settings, name, resume=False):
    values = {}

    def note(runner):
        values[runner.iter] = weights(runner.model)[name]

    watch = probe(before_train=note, after_train_iter=note)
    run(settings | dict(custom_hooks=[*settings['custom_hooks'], watch]), resume)
    return [n for n in values if n - 1 in values and not values[n].equal(values[n - 1])]


@pytest.mark.parametrize(
    ('hooks', 'name', 'expected'),
    [
        ([freeze('encoder', end=4)], 'encoder.weight', [5, 6, 7, 8, 9]),
        ([freeze('*.bias', begin=1, end=2, by_epoch=True)], 'head.bias', [1, 2, 3, 7, 8, 9]),
        ([freeze('encoder', begin=3, end=7), freeze('weight', begin=1, end=5)], 'encoder.weight', [1, 8, 9]),
        ([freeze('norm', begin=2, end=7, eval_mode=True)], 'norm.running_mean', [1, 2, 8, 9]),
    ],
)
def test_weights_are_frozen_by_schedule(tmp_path, hooks, name, expected):
    settings = config(tmp_path, *hooks, model__batch_norm=True, eval_iter_period=2, checkpoint_config=None)
    assert updates_that_move(settings, name) == expected


@pytest.mark.slow
def test_freezing_resumes_and_follows_a_changed_config(tmp_path):
    hook = freeze('norm', begin=2, end=7, eval_mode=True)
    settings = config(tmp_path / 'run', hook, model__batch_norm=True)
    run(settings)
    assert_resumes(settings, 4)
    for index, hooks in enumerate([[], [hook | dict(end=5)], [hook | dict(params=['head'])]]):
        changed = settings | dict(work_dir=str(tmp_path / str(index)), custom_hooks=hooks)
        start = tmp_path / 'run/checkpoints/iter_6'
        assert updates_that_move(changed, 'norm.weight', start) == [7, 8, 9]


@MODELS.register_module()
class CornerPixels(ToyModel):
    def forward(self, pixels, labels):
        return super().forward(pixels[:, 0, 0, :4], labels % 3)


def switch(size, **schedule):
    return dict(type='SwitchPipelineHook', transforms=[dict(type='Resize', size=(size, size))], **schedule)


def test_the_pipeline_is_switched_in_workers_and_across_a_resume(tmp_path):
    sizes = []
    watch = probe(
        before_train_iter=lambda runner: sizes.append(runner.micro_batches[0].data['pixels'].shape[-1])
    )
    dataset = dict(type='Stripes', split='train', transforms=[dict(type='Resize', size=(4, 4))])
    data = dict(dataset=dataset, batch_size=2, num_workers=1)
    changes = dict(train_data=data, val_data=None, total_epochs=None, total_iters=6)
    settings = config(tmp_path / 'run', switch(8, begin=4), switch(6, begin=2), watch, **changes)
    settings['model'] = dict(type='CornerPixels')
    run(settings)
    assert sizes == [4, 4, 6, 6, 8, 8]
    data['num_workers'] = 0
    assert_resumes(settings, 3, 5)
    sizes.clear()
    resumed(settings, 4, custom_hooks=[switch(8, begin=5), switch(5, begin=2), watch])
    assert sizes == [5, 8]


@pytest.mark.parametrize(
    ('hook', 'message'),
    [
        (freeze('encodr'), "FreezeHook.params: 'encodr' matches no parameter"),
        (freeze('head', begin=3, end=3), r'custom_hooks\[0\].end: found 3'),
        (switch(4, begin=1), 'Augmented has no method build_pipeline'),
        (switch(4, begin=1, task='a'), 'The run has no tasks'),
    ],
)
def test_mistakes_are_found_before_training(tmp_path, hook, message):
    with pytest.raises(ConfigError, match=message):
        build_runner(config(tmp_path, hook))
