"""Whole runs: the teacher's hook, resuming, layouts, starting from other weights, and the shipped configs."""

import itertools
import json
from pathlib import Path

import pytest
import torch

from imoe.builder import build_runner, evaluate_checkpoint, load_model
from imoe.builder.plan import describe_run
from imoe.checkpoint import Checkpoint
from imoe.config import load_config
from imoe.engine import Hook
from imoe.errors import ConfigError, RunError
from imoe.registry import HOOKS
from tests.models.data2vec2.tiny import MOE, SIZES, run_config, write_corpus
from tests.parallel.runs import assert_identical_run, assert_same_run, on_ranks, train_all
from tests.toys import checkpoints, records

CONFIGS = Path(__file__).parents[3] / 'configs' / 'data2vec2'
STOP = dict(custom_hooks=[dict(type='StopAt', iteration=2)])


@pytest.fixture(scope='module')
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp('text'))


def train(work_dir, corpus, **changes):
    runner = build_runner(run_config(work_dir, corpus, **changes))
    runner.train()
    return runner


def assemble(config):
    runner = build_runner(config)
    runner.resources.close()
    return runner


def copy_of(module):
    return {name: value.clone() for name, value in module.state_dict().items() if torch.is_tensor(value)}


@HOOKS.register_module()
class WatchStudent(Hook):
    """Keeps the student as it is before each update, and makes the second update non-finite."""

    priority = 'VERY_HIGH'

    def before_train(self, runner):
        self.states = []

    def after_backward(self, runner):
        self.states.append(copy_of(runner.model.layers))
        if runner.iter == 1:
            runner.model.embedding.norm.bias.grad.fill_(torch.inf)


@pytest.mark.parametrize('moe', [None, MOE])
def test_the_teacher_follows_a_plain_loop_and_waits_for_a_skipped_update(tmp_path, corpus, moe):
    runner = train(tmp_path, corpus, model__moe=moe, total_iters=5, custom_hooks=[dict(type='WatchStudent')])
    expected, *students = *runner.hooks[0].states, copy_of(runner.model.layers)
    del students[1]
    decays = [0.5 + 0.4 / 3, 0.5 + 0.8 / 3, 0.9, 0.9]
    for decay, student in zip(decays, students, strict=True):
        expected = {name: decay * expected[name] + (1 - decay) * student[name] for name in student}
    torch.testing.assert_close(copy_of(runner.model.teacher), expected)

    log = records(tmp_path, 'train')
    assert [line['ema_decay'] for line in log] == pytest.approx([1000 * d for d in (decays[0], *decays)])
    for key, module in (('model_norm', runner.model.layers), ('ema_norm', runner.model.teacher)):
        assert log[-1][key] == pytest.approx(torch.nn.utils.get_total_norm(module.parameters()).item())


def test_masks_gradients_and_spreads_ignore_the_batch_split(tmp_path, corpus):
    exact = dict(
        model__dropout=0,
        model__decoder__input_dropout=0,
        model__decoder__noise_std=0,
        model__moe=MOE,
        train_data__dataset__mode='none',
        total_iters=2,
    )
    for size in 2, 8:
        train(tmp_path / str(size), corpus, **exact, train_data__batch_size=size)
    assert_same_run(tmp_path / '2', tmp_path / '8')


@pytest.mark.parametrize('key', ['target_var', 'pred_var'])
def test_a_collapse_fails_the_run_with_a_checkpoint(tmp_path, corpus, key):
    with pytest.raises(RunError, match=rf'after iteration 3: .* model\.guards\.min_{key} \(9\)'):
        train(tmp_path, corpus, model__guards={f'min_{key}': 9, 'after_iters': 1})
    assert 'iter_3' in checkpoints(tmp_path)


@pytest.mark.parametrize('moe', [None, MOE])
def test_exact_resume(tmp_path, corpus, moe):
    changes = dict(model__moe=moe, optimizer=dict(type='FairseqAdam', lr=0.01))
    train(tmp_path / 'whole', corpus, **changes)
    assert train(tmp_path / 'cut', corpus, **changes, **STOP).iter == 2
    train_all([run_config(tmp_path / 'cut', corpus, **changes)], resume=True)
    assert_identical_run(tmp_path / 'cut', tmp_path / 'whole')


def test_half_precision_keeps_an_fp32_teacher_and_recomputation_changes_nothing(tmp_path, corpus):
    for name in 'plain', 'recomputed':
        runner = train(
            tmp_path / name,
            corpus,
            bf16=True,
            recompute=name != 'plain',
            total_iters=1,
            val_data=None,
            eval_iter_period=None,
        )
    assert not runner.skipped
    assert {p.dtype for p in runner.model.teacher.parameters()} == {torch.float32}
    assert_identical_run(tmp_path / 'recomputed', tmp_path / 'plain')


def whole_and_resumed(whole, cut):
    train_all([*whole, *(config | STOP for config in cut)])
    train_all(cut, resume=True)


@pytest.mark.slow
@pytest.mark.parametrize('moe', [None, MOE])
def test_two_ranks_match_one_process_and_resume_exactly(tmp_path, corpus, moe):
    layouts = dict(ddp={}, fsdp=dict(fsdp=True))
    if moe:
        layouts |= dict(experts=dict(expert=2), both=dict(fsdp=True, expert=2))
    train(tmp_path / 'one', corpus, model__moe=moe)
    whole, cut = (
        [
            run_config(tmp_path / kind / name, corpus, model__moe=moe, parallel=p)
            for name, p in layouts.items()
        ]
        for kind in ('whole', 'cut')
    )
    on_ranks(2, whole_and_resumed, whole, cut)
    for name in layouts:
        assert_same_run(tmp_path / 'whole' / name, tmp_path / 'one')
        assert_identical_run(tmp_path / 'cut' / name, tmp_path / 'whole' / name)


@pytest.mark.slow
def test_fsdp_in_half_precision_loads_and_averages_in_fp32(tmp_path, corpus, dense):
    changes = dict(model__moe=MOE, load_from=str(dense), bf16=True, recompute=True, total_iters=1)
    configs = [
        run_config(
            tmp_path / name,
            corpus,
            **changes,
            parallel=dict(fsdp=True),
            model__ema=dict(decay=d, end_decay=d),
        )
        for name, d in (('still', 1), ('moved', 0.999))
    ]
    on_ranks(2, train_all, configs)
    start, end = (dict(Checkpoint(tmp_path / name).weights()) for name in ('still', 'moved'))
    for name in (name for name in end if name.startswith('teacher.')):
        expected = 0.999 * start[name] + 0.001 * end[name.replace('teacher', 'layers')]
        torch.testing.assert_close(end[name], expected, rtol=1e-6, atol=1e-8)
    assert torch.equal(*(w['teacher.0.attention.q.weight'] for w in (start, Checkpoint(dense).weights())))
    assert start['teacher.0.feed_forward.router.weight'].any()


@pytest.fixture
def dense(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp('dense')
    train(folder, corpus)
    return folder


def test_upcycling_keeps_student_teacher_and_loss(tmp_path, corpus, dense):
    runner = assemble(run_config(tmp_path, corpus, model__moe=MOE, load_from=str(dense)))
    assert runner.evaluate() == pytest.approx(
        {k: v for k, v in records(dense)[-1].items() if k not in ('mode', 'iter')}, rel=1e-5
    )
    for name, average, weight in runner.model.teacher_pairs():
        assert torch.equal(average, weight) == ('router' in name) or name.endswith('k.bias'), name


def test_weights_without_a_teacher_start_it_from_the_loaded_student(tmp_path, corpus, dense):
    weights = {name: t for name, t in Checkpoint(dense).weights().items() if not name.startswith('teacher.')}
    torch.save(weights, tmp_path / 'student.pt')
    model = assemble(run_config(tmp_path / 'run', corpus, load_from=str(tmp_path / 'student.pt'))).model
    for name, average, _ in model.teacher_pairs():
        assert torch.equal(average, weights[name.replace('teacher', 'layers')])


@pytest.mark.parametrize('rows', [[*range(11)], [*range(14), 2, 3, 4]])
def test_positions_survive_another_max_positions(tmp_path, dense, rows):
    model = assemble(fine_tuning(tmp_path, load_from=str(dense), model__max_positions=len(rows) - 2)).model
    stored = Checkpoint(dense).weights()['embedding.positions.weight']
    assert torch.equal(model.embedding.positions.weight, stored[rows])


def test_data_with_other_padding_is_refused(tmp_path, corpus):
    with pytest.raises(ConfigError, match=r'model\.pad_id: found 1, but train_data pads with 257'):
        train(tmp_path, corpus, model__pad_id=1)


def fine_tuning(folder, regression=False, **changes):
    """The label of a pair is the number of a's in it, or whether there are any."""
    pairs = list(itertools.product(['a', 'b', 'ab', 'bb'], ['a', 'b', 'bbb']))
    counts = [(first + second).count('a') for first, second in pairs]
    labels = counts if regression else ['some' if count else 'none' for count in counts]
    rows = [f'{first}\t{second}\t{label}\n' for (first, second), label in zip(pairs, labels, strict=True)]
    (folder / 'pairs.tsv').write_text('one\ttwo\tlabel\n' + ''.join(rows))
    dataset = dict(
        type='LabelledText', files=str(folder / 'pairs.tsv'), text_key=['one', 'two'], regression=regression
    )
    base = dict(
        model=dict(type='Data2VecTextClassifier', num_classes=1 if regression else 2, dropout=0, **SIZES),
        train_data=dict(dataset=dataset, batch_size=12),
        val_data=dict(
            dataset=dataset, batch_size=5, metrics=[dict(type='Pearson' if regression else 'Matthews')]
        ),
        optimizer=dict(type='FairseqAdam', lr=0.01),
        total_iters=60,
        eval_iter_period=None,
    )
    return run_config(folder / 'run', None, **base | changes)


@pytest.mark.parametrize(('regression', 'metric', 'moe'), [(False, 'matthews', MOE), (True, 'pearson', None)])
def test_fine_tuning_learns(tmp_path, dense, regression, metric, moe):
    config = fine_tuning(tmp_path, regression, load_from=str(dense), model__moe=moe)
    train_all([config])
    assert evaluate_checkpoint(config, tmp_path / 'run')[metric] > 0.95


def test_checkpoints_and_exports_keep_the_class_names(tmp_path):
    train_all([fine_tuning(tmp_path, total_iters=1)])
    load_model(tmp_path / 'run').save_pretrained(tmp_path / 'out')
    config = json.loads((tmp_path / 'out' / 'config.json').read_text())
    assert config['id2label'] == {'0': 'none', '1': 'some'}


def test_rows_that_are_too_long_are_refused_before_training(tmp_path, corpus):
    with pytest.raises(ConfigError, match=r'train_data\.dataset\.seq_len: .* 9 tokens, .* is 8'):
        build_runner(fine_tuning(tmp_path, model__max_positions=8))
    for mode in 'none', 'complete':
        blocks = dict(type='TextBlocks', files=corpus, seq_len=13, mode=mode)
        with pytest.raises(ConfigError, match=r'val_data\.dataset\.seq_len: .* 13 tokens'):
            build_runner(run_config(tmp_path / mode, corpus, val_data__dataset=blocks))


def test_a_probe_moves_only_its_head(tmp_path, dense):
    config = fine_tuning(
        tmp_path, model__linear_probe=True, model__moe=MOE, model__dropout=0.5, total_iters=2
    )
    runner = build_runner(config | dict(load_from=str(dense)))
    before = copy_of(runner.model)
    runner.train()
    after = load_model(tmp_path / 'run').state_dict()
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        'head.output.weight',
        'head.output.bias',
    }
    assert torch.equal(*(runner.model.train().features(torch.arange(8)[None]) for _ in range(2)))


@pytest.mark.parametrize('regression', [False, True])
def test_a_head_of_the_wrong_size_is_refused(tmp_path, regression):
    with pytest.raises(ConfigError, match=r'model\.num_classes: found 3'):
        build_runner(fine_tuning(tmp_path, regression, model__num_classes=3))


@pytest.mark.slow
@pytest.mark.parametrize(('name', 'count'), [('text_large', '385,379,584'), ('text_base', '152,961,792')])
def test_full_size_parameter_counts(name, count):
    plan = describe_run(load_config(CONFIGS / f'{name}.py'), 32)
    assert f'{count} in total' in plan and 'TeacherHook' in plan and '64 = 2 x 1 accumulated x 32' in plan


@pytest.mark.parametrize('path', sorted(CONFIGS.glob('glue/*.py')), ids=lambda path: path.stem)
def test_glue_configs_plan(path):
    config = load_config(path).to_dict()
    config['model']['num_layers'] = 1
    assert 'Data2VecTextClassifier' in describe_run(config)
