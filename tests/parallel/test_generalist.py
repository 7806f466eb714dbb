"""A tiny Uni-Perceiver on all five kinds of task, with the ranks on different ones."""

import pytest
import torch

from imoe.builder import build_runner
from imoe.builder.plan import describe_run
from imoe.checkpoint import Checkpoint
from imoe.errors import ConfigError
from tests.engine.task_toys import assert_ranks_differed, tasks_config, tasks_of_runs
from tests.parallel.runs import assert_identical_run, assert_same_run, on_ranks
from tests.toys import records

CLOZE = dict(type='Cloze', template='{a} is {mask}', words=['bad', 'good'])
TASKS = dict(
    classes=dict(type='Classification'),
    pairs=dict(type='Retrieval'),
    captions=dict(type='Captioning', max_steps=3, loss_weight=0.5),
    words=dict(type='MaskedLM', mask_prob=0.5),
    moods=CLOZE,
)


def generalist(folder, name, **changes):
    """Five updates of four micro-batches. No data names the task ``idle``."""

    def section(split, fraction):
        images = dict(
            type='Stripes', split=split, fraction=fraction, transforms=[dict(type='Resize', size=8)]
        )
        pairs = dict(type='CaptionedClasses', dataset=images, templates=['{}'])
        words = dict(type='Passages', files=str(folder / 'lines.txt'), words=3)
        moods = dict(type='LabelledSentences', files=str(folder / 'moods.tsv'))
        parts = zip(TASKS, (images, pairs, pairs, words, moods), (2, 3, 2, 3, 2), strict=True)
        return {task: dict(dataset=dataset, batch_size=rows) for task, dataset, rows in parts}

    validation = section('val', 0.02)
    for task, metric in dict(classes='Accuracy', pairs='Recall', captions='Cider', moods='Accuracy').items():
        validation[task]['metrics'] = [dict(type=metric)]
    sizes = dict(hidden_size=16, num_layers=2, num_heads=2, ffn_hidden_size=16, image_size=8, patch_size=4)
    moe = dict(num_experts=4, top_k=2, noise='gaussian')
    base = dict(
        model=dict(
            type='UniPerceiver',
            vocab_size=260,
            max_text_length=24,
            tasks=TASKS | dict(idle=CLOZE),
            moe=moe,
            drop_path=0.1,
            temperature=0.5,
            **sizes,
        ),
        train_data=dict(tasks=section('train', 0.02), global_micro_batches=4),
        val_data=dict(tasks=validation),
        optimizer_config=dict(grad_clip=dict(max_norm=0.5)),
        total_iters=5,
        log_config__period=2,
    )
    return tasks_config(folder / name, **base | changes)


@pytest.fixture(scope='module')
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp('generalist')
    lines = ['a fine day', 'so dull', 'it rains all week', 'what fun', 'no']
    (folder / 'lines.txt').write_text('\n'.join(lines))
    rows = [f'{line}\t{index % 2}' for index, line in enumerate(lines)]
    (folder / 'moods.tsv').write_text('\n'.join(['text\tlabel', *rows]))
    fsdp = dict(parallel=dict(fsdp=True))
    configs = dict(
        ddp=generalist(folder, 'ddp'),
        fsdp=generalist(folder, 'fsdp', **fsdp),
        stopped=generalist(
            folder, 'broken', custom_hooks=[dict(type='NoteTasks'), dict(type='StopAt', iteration=3)], **fsdp
        ),
        broken=generalist(folder, 'broken', **fsdp),
    )
    alone = tasks_of_runs(dict(one=generalist(folder, 'one')))
    assert set(alone['one']) == set(TASKS)
    return folder, on_ranks(2, tasks_of_runs, configs)


@pytest.mark.slow
@pytest.mark.parametrize('layout', ['ddp', 'fsdp'])
def test_two_ranks_on_different_tasks_match_one_process(runs, layout):
    folder, seen = runs
    assert_ranks_differed(seen, layout)
    assert_same_run(folder / layout, folder / 'one')
    (validation,) = records(folder / layout, 'val')
    assert {f'{task}/loss' for task in TASKS} | {'captions/cider'} <= validation.keys()

    runner = build_runner(generalist(folder, f'untrained_{layout}'))
    runner.resources.close()
    trained = Checkpoint(folder / layout).weights()
    first = {name: value for name, value in runner.model.named_parameters() if value.requires_grad}
    untouched = [name for name, value in first.items() if torch.equal(value, trained[name])]
    assert untouched and untouched == [name for name in first if 'idle' in name]


@pytest.mark.slow
def test_a_resume_is_exact(runs):
    assert_identical_run(runs[0] / 'broken', runs[0] / 'fsdp')


@pytest.mark.parametrize(('task', 'option'), [('pairs', 'gather'), ('classes', 'split_targets')])
def test_tasks_that_exchange_features_need_all_ranks(tmp_path, task, option):
    config = generalist(tmp_path, 'run', **{f'model__tasks__{task}__{option}': True})
    with pytest.raises(ConfigError, match=f"together: must be True, since the task '{task}'"):
        describe_run(config, 2)
