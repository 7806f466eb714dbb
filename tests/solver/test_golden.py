import json

import pytest
import torch
from torch import nn

from imoe.solver import build_optimizer, build_schedule

pytestmark = pytest.mark.golden


@pytest.fixture(scope='module')
def golden(golden_dir):
    return json.loads((golden_dir / 'imix_solver.json').read_text())


def assert_close(got, want, case):
    got, want = (torch.as_tensor(values, dtype=torch.float64) for values in (got, want))
    torch.testing.assert_close(got, want, atol=1e-12, rtol=1e-9, msg=lambda text: f'{case["id"]}: {text}')


def starts_at_half_rate(settings, length, curve):
    """iMIX halves the rate of a linear schedule without warm-up, and imoe does not."""
    linear = settings.get(curve, 'warmup_linear') == 'warmup_linear'
    return linear and settings.get('warmup', -1) == -1 and settings.get(length, -1) != -1


def optimizer_with(rates):
    return torch.optim.SGD([{'params': [torch.zeros(1)], 'lr': rate} for rate in rates], lr=rates[0])


def test_optimizers(golden):
    inputs = golden['optimizer_inputs']
    cases = [
        c for c in golden['optimizer_cases'] if not starts_at_half_rate(c['args'], 't_total', 'schedule')
    ]
    assert cases

    def tensor(values, name):
        return torch.tensor(values[name], dtype=torch.float64).reshape(inputs['shapes'][name])

    for case in cases:
        model = nn.ParameterDict(
            {name: nn.Parameter(tensor(inputs['init'], name)) for name in inputs['shapes']}
        )
        cfg = dict(case['args'], type=case['type'])
        if case['type'] == 'BertAdam':  # This version of iMIX's class never clips.
            cfg['max_grad_norm'] = -1
        optimizer = build_optimizer(model, cfg)
        schedule = build_schedule(case.get('lr_config'), optimizer, len(inputs['grads']))
        for step, (grads, want) in enumerate(zip(inputs['grads'], case['params_after_step'], strict=True)):
            for name, param in model.items():
                param.grad = None if grads[name] is None else tensor(grads, name)
            schedule.apply(step)
            optimizer.step()
            for name, param in model.items():
                assert_close(param.detach().flatten(), want[name], case)


@pytest.mark.parametrize('section', ['lr_cases', 'mlperf_sched_cases'])
def test_policies(golden, section):
    assert golden[section]
    for case in golden[section]:
        cfg = case.get('lr_config') or {'policy' if k == 'name' else k: v for k, v in case['sched'].items()}
        if cfg['policy'] == 'BertWarmupLinearLR' and starts_at_half_rate(cfg, 'max_iters', 'warmup_method'):
            continue
        optimizer = optimizer_with(case['base_lrs'])
        schedule = build_schedule(cfg, optimizer, len(case['lrs'][0]))
        for step, want in enumerate(zip(*case['lrs'], strict=True)):
            schedule.apply(step)
            assert_close([group['lr'] for group in optimizer.param_groups], want, case)


def test_plateau(golden):
    assert golden['plateau_cases']
    for case in golden['plateau_cases']:
        optimizer = optimizer_with(case['base_lrs'])
        schedule = build_schedule(dict(case['lr_config'], metric='score'), optimizer, len(case['metrics']))
        for step, want in enumerate(zip(*case['lrs_after_metric'], strict=True)):
            schedule.report({'score': case['metrics'][step]})
            schedule.apply(step)
            assert_close([group['lr'] for group in optimizer.param_groups], want, case)
