"""How often an update makes the host wait for the device."""

import warnings

import pytest
import torch

from imoe.builder import build_runner
from imoe.engine import Runner
from imoe.engine.hooks import OptimizerHook
from imoe.layers.gate import Condition, Gate, counting
from imoe.ops import staged
from imoe.tensors import download
from tests.engine.devices import Device, place
from tests.engine.probes import probe
from tests.engine.task_toys import tasks_config
from tests.models.data2vec2 import tiny as data2vec
from tests.models.mae import tiny as mae
from tests.parallel.runs import lm_config, train_all
from tests.toys import records, toy_config

FAMILIES = ['lm', 'mae', 'data2vec', 'tasks']


def config_of(family, folder, *hooks, **changes):
    """Three updates of two micro-batches, with experts, clipping and EMA. Only the last is logged."""
    changes = dict(
        total_iters=3,
        val_data=None,
        eval_iter_period=None,
        checkpoint_config=None,
        log_config__period=50,
        optimizer=dict(type='AdamW', lr=0.01),
        optimizer_config=dict(grad_clip=dict(max_norm=0.1)),
        custom_hooks=[dict(type='EMAHook'), *hooks],
        **changes,
    )
    if family == 'tasks':
        return tasks_config(folder, **changes)
    changes |= dict(train_data__batch_size=4, model__moe=data2vec.MOE, model__ffn_hidden_size=16)
    if family == 'data2vec':
        return data2vec.run_config(folder, data2vec.write_corpus(folder.parent), **changes)
    return dict(lm=lm_config, mae=mae.run_config)[family](folder, **changes)


def waits_by_update(config, monkeypatch):
    device, updates, iterate = Device(monkeypatch), [], Runner._iterate

    def watched(runner, *args):
        device.events.clear()
        with device.holding(runner.model):
            iterate(runner, *args)
        updates.append([event for event in device.events if event.startswith('wait')])

    monkeypatch.setattr(Runner, '_iterate', watched)
    train_all([config])
    return updates


@pytest.mark.parametrize('family', FAMILIES)
def test_an_update_waits_once_even_if_a_hook_reads_everything(family, tmp_path, monkeypatch):
    seen, expected = [], []
    reading = probe(after_backward=lambda runner: expected.append(dict(runner.metrics)))
    train_all([config_of(family, tmp_path / 'cpu', reading)])
    reading = probe(after_backward=lambda runner: seen.append(dict(runner.metrics)))
    waits = waits_by_update(config_of(family, tmp_path / 'device', reading), monkeypatch)
    assert waits[:2] == [['wait: cpu']] * 2
    for found, wanted in zip(seen, expected, strict=True):
        assert (
            list(found) == list(wanted)
            and found.pop('expert_load').keys() == wanted.pop('expert_load').keys()
        )
        assert found == pytest.approx(wanted, rel=1e-4)  # The CPU adds up the norm in fp64.
        assert {type(value) for value in found.values()} == {float}


def test_a_hook_before_the_optimizer_has_the_values_for_a_second_wait(tmp_path, monkeypatch):
    losses = []
    early = probe('VERY_HIGH', after_backward=lambda runner: losses.append(runner.metrics['loss']))
    assert waits_by_update(config_of('lm', tmp_path, early), monkeypatch)[1] == ['wait: cpu'] * 2
    assert losses[-1] == records(tmp_path)[-1]['loss']


def test_a_subclass_of_the_optimizer_hook_has_the_values_before_its_step(tmp_path, monkeypatch):
    losses = []

    class Peeking(OptimizerHook):
        def after_backward(self, runner):
            losses.append(runner.metrics['loss'])
            super().after_backward(runner)

    monkeypatch.setattr('imoe.engine.hooks.OptimizerHook', Peeking)
    train_all([toy_config(tmp_path)])
    assert losses == [line['loss'] for line in records(tmp_path, 'train')]


def test_the_figures_of_routing_are_worked_out_only_for_a_reader(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr('imoe.engine.runner.routing_metrics', lambda loads: calls.append(loads) or {})
    train_all([config_of('lm', tmp_path)])
    assert len(calls) == 1


def test_the_stand_in_notices_every_kind_of_wait(monkeypatch):
    device, x = Device(monkeypatch), place(torch.ones(3))
    reads = [torch.Tensor.tolist, torch.Tensor.cpu, torch.nonzero]
    reads += [lambda x: x.sum().item(), lambda x: bool(x.any()), lambda x: x[x > 0], lambda x: x.to('cpu')]
    for read in [*reads, lambda x: torch.ones(1).to(x.device)]:
        device.events.clear()
        with device.holding(torch.nn.Identity()):
            read(2 * x)
        assert len(device.events) == 1 and device.events[0].startswith('wait')


def test_one_transfer_brings_exactly_what_a_read_of_each_would(monkeypatch):
    dtypes = torch.float32, torch.int64, torch.bfloat16, torch.float64, torch.float16
    draw = torch.Generator().manual_seed(0)
    shapes = (), (3,), (), (2, 2), (0,), (1,)
    tensors = [(99 * torch.randn(shape, generator=draw)).to(dtype) for shape in shapes for dtype in dtypes]
    expected, device = [tensor.tolist() for tensor in tensors], Device(monkeypatch)
    with device.holding(torch.nn.Identity()):
        found = download([1.5, *map(place, tensors), torch.tensor(7)])
    assert device.events == ['wait: cpu']
    assert [x.tolist() if hasattr(x, 'tolist') else x for x in found] == [1.5, *expected, 7]
    assert list(map(type, found[1:6])) == list(map(type, expected[:5]))


@pytest.mark.gpu
@pytest.mark.parametrize('family', FAMILIES[:3])
def test_an_update_on_a_gpu_waits_once(family, tmp_path):
    if not staged._has_grouped_kernel(torch.ones(1, device='cuda', dtype=torch.bfloat16)):
        pytest.skip('torch has no grouped product for this card')

    def watch(runner):  # The second update, after the first has loaded and checked the kernels.
        torch.cuda.set_sync_debug_mode('warn' if runner.iter == 1 else 'default')

    hook = probe('LOWEST', after_train_iter=watch)
    runner = build_runner(config_of(family, tmp_path / 'run', hook, model_device='cuda', bf16=True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter('always')
        try:
            runner.train()
        finally:
            torch.cuda.set_sync_debug_mode('default')
    waits = [f'{w.filename}:{w.lineno}' for w in caught if 'called a synchronizing' in str(w.message)]
    assert len(waits) == 1, waits


@pytest.mark.parametrize('condition', ['attribute', 'token'])
def test_counting_the_choices_of_a_gate_does_not_wait(condition, monkeypatch):
    device, gate = Device(monkeypatch), Gate(8, 8, 4, 2, condition)
    x, *rest = map(place, (torch.ones(3, 5, 8), torch.ones(2, 8), torch.arange(2), torch.arange(1)))
    with device.holding(gate), counting({'gate': gate}, x.device) as counts:
        gate(x, Condition([2, 3], *rest))
        assert not [event for event in device.events if event.startswith('wait')]
        assert counts['gate'].sum().item() == 3 * 5 * 2
