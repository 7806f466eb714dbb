"""``runner.log``, and what a resume does to the logs."""

import json

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from imoe.engine import Hook
from imoe.engine.hooks import LoggerHook
from imoe.engine.media import _histogram, _image
from imoe.errors import UserError
from imoe.registry import HOOKS
from tests.docs.pages import read
from tests.engine.probes import probe
from tests.parallel.runs import lm_config, on_ranks, train_all
from tests.toys import train

TEXT = '<b>*é*</b>\n\x1b[2J'
CRASH = dict(type='StopAt', iteration=7, crash=True)
WITH_BOARD = dict(log_config__tensorboard=True, checkpoint_config__iter_period=4)


@HOOKS.register_module()
class LogsAllKinds(Hook):
    """Logs in the middle of each update, when ``runner.iter`` is still that of the last checkpoint."""

    def after_backward(self, runner):
        update = runner.iter + 1
        runner.log('a/image', image=torch.full((3, 2, 5), update, dtype=torch.uint8))
        runner.log('weights', histogram=next(runner.model.parameters()))
        runner.log('rows', table={'name': ['x|y', 'z'], 'value': torch.tensor([update, torch.nan])})
        runner.log('note', text=TEXT)


@HOOKS.register_module()
class KeepsMedia(LoggerHook):
    def before_train(self, runner):
        self.seen = []

    def write(self, runner, mode, values):
        pass

    def write_text(self, runner, name, text):
        self.seen.append((runner.iter, name))


def media(work_dir):
    return [json.loads(line) for line in (work_dir / 'media.jsonl').read_text().splitlines()]


def board(work_dir):
    everything = dict(images=0, histograms=0, tensors=0)
    return EventAccumulator(str(work_dir / 'tensorboard'), everything).Reload()


def test_every_logger_has_each_entry_once_after_a_crash(tmp_path):
    hook, run = dict(type='LogsAllKinds'), tmp_path / 'run'
    weights = train(tmp_path / 'whole', total_iters=6, custom_hooks=[hook]).model.encoder.weight.detach()
    with pytest.raises(ZeroDivisionError):
        train(run, **WITH_BOARD, custom_hooks=[hook, CRASH])
    with next(run.glob('tensorboard/*')).open('ab') as file:
        file.write(b'\x40\0\0\0\0\0\0\0torn record')
    train(run, True, **WITH_BOARD, total_iters=6, custom_hooks=[hook])

    assert media(run) == media(tmp_path / 'whole')
    image, histogram, table, text = media(run)[-4:]
    assert image == dict(iter=6, name='a/image', image='pictures/a/image/iter_6.png')
    assert np.array_equal(Image.open(run / image['image']), np.full((2, 5, 3), 6))
    assert sorted(path.name for path in run.rglob('*.png')) == [f'iter_{n}.png' for n in range(1, 7)]
    assert histogram['histogram']['counts'] == np.histogram(weights.double(), 64)[0].tolist()
    assert table['table'] == dict(columns=['name', 'value'], rows=[['x|y', 6], ['z', 'nan']])
    assert text['text'] == TEXT

    events = board(run)
    texts = events.Tensors('note/text_summary')
    for found in events.Images('a/image'), events.Histograms('weights'), texts, events.Scalars('train/loss'):
        assert [event.step for event in found] == [1, 2, 3, 4, 5, 6]
    shown = events.Histograms('weights')[-1].histogram_value
    assert shown.sum_squares == pytest.approx(weights.square().sum().item())
    assert texts[0].tensor_proto.string_val[0].decode() == '    <b>*é*</b>\n    \x1b[2J'
    log = (run / 'train.log').read_text(encoding='utf-8')
    assert 'rows, iter 6:\n    name  value\n    x|y   6\n    z     nan\n' in log
    assert '<b>*é*</b>\n    \\x1b[2J\n' in log


@pytest.mark.parametrize('stage', ['prepare', 'before_train'])
def test_a_users_own_summary_writer_keeps_its_events(tmp_path, stage):
    """It counts samples, so all its steps lie beyond the checkpoint's iteration."""
    writers = []

    def open_writer(runner):
        writers.append(runner.resources.enter_context(SummaryWriter(runner.work_dir / 'tensorboard')))
        writers[-1].add_scalar('mine', 0, runner.position + 1)

    def write(runner):
        writers[-1].add_scalar('mine', runner.iter, runner.position)

    hook = probe(after_train_iter=write, **{stage: open_writer})
    train(tmp_path, **WITH_BOARD, total_iters=3, custom_hooks=[hook])
    train(tmp_path, True, **WITH_BOARD, total_iters=6, custom_hooks=[hook])
    events = board(tmp_path)
    assert sorted(point.value for point in events.Scalars('mine')) == [0, 0, 1, 2, 3, 4, 5, 6]
    assert [point.step for point in events.Scalars('train/loss')] == [1, 2, 3, 4, 5, 6]


def test_an_entry_has_the_iteration_of_its_update_at_every_stage(tmp_path):
    stages = dict(prepare=0, before_train=0, before_train_epoch=1, before_train_iter=1, after_backward=1)
    stages |= dict(after_val=1, after_train_iter=1, after_train_epoch=1, after_train=1)
    calls = {stage: lambda runner, stage=stage: runner.log(stage, text='x') for stage in stages}
    hooks = [dict(type='KeepsMedia'), probe('LOWEST', **calls)]
    runner = train(tmp_path, **WITH_BOARD, total_epochs=1, train_data__batch_size=22, custom_hooks=hooks)
    expected = [(iteration, stage) for stage, iteration in stages.items()]
    assert next(hook.seen for hook in runner.hooks if hook.name == 'KeepsMedia') == expected
    assert [(entry['iter'], entry['name']) for entry in media(tmp_path)] == expected
    assert len(board(tmp_path).Tags()['tensors']) == len(stages)


def test_a_hook_that_a_resume_calls_again_does_not_log_again(tmp_path):
    def replace_data(runner):
        runner.loader.dataset.extra = torch.nn.Dropout(runner.epoch / 4)
        runner.log('note', text='changed')

    hooks = [probe(before_train_epoch=replace_data)]
    train(tmp_path, total_epochs=2, custom_hooks=hooks)
    train(tmp_path, True, total_epochs=3, custom_hooks=hooks)
    assert [entry['iter'] for entry in media(tmp_path)] == [1, 7, 13]


def test_the_example_of_the_manual(tmp_path):
    names = {}
    exec(read('logging.md').split('```python')[1].split('```')[0].replace('every(100)', 'every(1)'), names)
    train(
        tmp_path,
        total_iters=1,
        custom_hooks=[probe(after_train_iter=names['InspectHook']().after_train_iter)],
    )
    assert [entry['name'] for entry in media(tmp_path)] == ['head/values', 'head/map', 'rates', 'note']


def test_names_stay_inside_the_folder_and_what_precedes_an_error_is_logged(tmp_path):
    def log(runner):
        for name in '../up', '/a b', 'pictures', 'pictures':
            runner.log(name, image=np.eye(2))
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(tmp_path, custom_hooks=[probe(before_train_iter=log)])
    files = {str(path.relative_to(tmp_path / 'pictures')) for path in tmp_path.rglob('*.png')}
    assert files == {'_./up/iter_0.png', 'a_b/iter_0.png', 'iter_0.png', 'iter_0_2.png'}
    train(tmp_path, total_iters=1)
    assert not [*tmp_path.rglob('*.png'), *media(tmp_path)]


def test_a_wrong_value_is_named(tmp_path):
    runner = train(tmp_path, total_iters=1)
    for given_value, message in [
        ({}, 'one of image'),
        (dict(text='a', table=[]), 'one of image'),
        (dict(image=torch.zeros(2, 8, 8)), r'image=...\): found the shape \[2, 8, 8\]'),
        (dict(image='cat.png'), 'found a str'),
        (dict(histogram=['a']), 'real numbers'),
        (dict(table=[[1, 2]]), 'a dict for each row'),
        (dict(table=dict(a=[1], b=[])), r'lengths \[0, 1\]'),
        (dict(table=dict(a='xy', b='zw')), "the column 'a' is a str"),
        (dict(table=dict(a=dict(b=1))), "the column 'a' is a dict"),
        (dict(table=dict(a=torch.tensor(1.0))), 'For a single row'),
        (dict(text=3), 'found a int'),
    ]:
        with pytest.raises(UserError, match=rf"^runner.log\('x'.*{message}"):
            runner.log('x', **given_value)


def test_the_forms_of_an_image_agree():
    pixels = np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)  # Both orders fit.
    pixels[0, 0] = 0, 255, 0
    tensor = torch.tensor(pixels).permute(2, 0, 1)
    scaled = (tensor / 255).requires_grad_()
    for form in pixels, pixels.tolist(), Image.fromarray(pixels), tensor, scaled, (scaled - 0.4) / 0.2:
        assert np.array_equal(_image(form), pixels)
    for mask in torch.eye(2).bool(), torch.eye(2)[None].bfloat16(), np.eye(2)[..., None]:
        assert _image(mask).tolist() == [[[255] * 3, [0] * 3], [[0] * 3, [255] * 3]]
    assert (_image(np.zeros((2, 2, 4))) == 255).all()  # Transparent.
    assert _image(Figure(figsize=(2, 1), dpi=10)).shape == (10, 20, 3)


def test_a_batch_is_a_grid_and_a_deep_image_is_not_clipped():
    batch = torch.arange(1, 4, dtype=torch.uint8).view(3, 1, 1, 1).expand(3, 3, 1, 2)
    for form in batch, list(batch), batch.permute(0, 2, 3, 1).numpy():
        assert _image(form)[..., 0].tolist() == [[1, 1, 2, 2], [3, 3, 1, 1]]
    depth = Image.fromarray(np.array([[1000, 2000, 6000]], np.uint16))
    assert _image(depth)[0, :, 0].tolist() == [0, 51, 255]


def test_a_list_of_weights_a_data_frame_and_an_undecodable_name(tmp_path):
    def log(runner):
        runner.log('all', histogram=list(runner.model.parameters()))
        runner.log('\udce9', table=pandas.DataFrame(dict(a=[1, 2], b=['x', 'y'])))

    runner = train(tmp_path, **WITH_BOARD, total_iters=1, custom_hooks=[probe(after_train_iter=log)])
    histogram, table = media(tmp_path)
    assert sum(histogram['histogram']['counts']) == sum(
        weight.numel() for weight in runner.model.parameters()
    )
    assert table == dict(iter=1, name='\\udce9', table=dict(columns=['a', 'b'], rows=[[1, 'x'], [2, 'y']]))


@given(st.lists(st.floats(width=32)))
def test_a_histogram_counts_every_value(values):
    histogram = _histogram(torch.tensor(values))
    assert histogram.nonfinite == sum(not np.isfinite(value) for value in values)
    assert sum(histogram.counts) + histogram.nonfinite == len(values)


@pytest.mark.slow
def test_two_ranks_log_a_sharded_weight_as_one_process_does(tmp_path):
    def config(name, **changes):
        hooks = dict(
            custom_imports=dict(imports=['tests.engine.test_media']), custom_hooks=[dict(type='LogsAllKinds')]
        )
        return lm_config(tmp_path / name, total_iters=1, optimizer__lr=0, **hooks, **changes)

    train_all([config('one')])
    on_ranks(2, train_all, [config('two', parallel=dict(fsdp=True))])
    assert media(tmp_path / 'two') == media(tmp_path / 'one')
