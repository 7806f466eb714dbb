"""A user's change to a model reaches training, the dry run, testing and loading alike."""

import pytest
import torch
from torch import nn

import imoe
from imoe.builder import build_runner
from imoe.builder.evaluation import evaluate_checkpoint
from imoe.builder.plan import describe_run
from imoe.errors import ConfigError
from imoe.registry import MODEL_TRANSFORMS
from tests.parallel.runs import assert_identical_run, lm_config
from tests.toys import records, toy_config


class LowRankLinear(nn.Linear):
    """Twice a frozen layer, plus a trained product that starts at zero."""

    def __init__(self, base, rank):
        super().__init__(base.in_features, base.out_features, bias=False, device='meta')
        self.weight = nn.Parameter(2 * base.weight.detach(), requires_grad=False)
        self.bias = base.bias
        self.a = nn.Parameter(torch.randn(rank, base.in_features, device=base.weight.device))
        self.b = nn.Parameter(base.weight.new_zeros(base.out_features, rank))

    def forward(self, x):
        return super().forward(x) + x @ self.a.T @ self.b.T


@MODEL_TRANSFORMS.register_module()
def low_rank(model, names: list[str], rank: int = 2):
    for name in names:
        model.set_submodule(name, LowRankLinear(model.get_submodule(name), rank))


@MODEL_TRANSFORMS.register_module()
def wrap(model):
    return nn.Sequential(model)


NAME = 'layers.1.attention.q'
TRANSFORMS = [dict(type='low_rank', names=[NAME])]


def config_of(work_dir, **changes):
    return lm_config(work_dir, **dict(total_iters=2, model__num_layers=2, train_data__batch_size=8) | changes)


@pytest.mark.parametrize(('make_config', 'name'), [(config_of, NAME), (toy_config, 'encoder')])
def test_the_values_that_it_sets_are_kept_and_the_others_stay_the_same(tmp_path, make_config, name):
    """The first model is built on the meta device, and the second whole."""
    transforms = [dict(type='low_rank', names=[name])]
    states = []
    for config in make_config(tmp_path / 'a'), make_config(tmp_path / 'b', model_transforms=transforms):
        runner = build_runner(config)
        with runner.resources:
            states.append(runner.model.state_dict())
    plain, changed = states
    assert changed.pop(f'{name}.a').std() > 0.5
    assert not changed.pop(f'{name}.b').any()
    plain[f'{name}.weight'] *= 2
    torch.testing.assert_close(dict(changed), dict(plain), atol=0, rtol=0)


def test_every_command_builds_the_transformed_model(tmp_path):
    config = config_of(tmp_path / 'run', model_transforms=TRANSFORMS)
    runner = build_runner(config)
    runner.train()
    trained = runner.model.get_submodule(NAME)
    assert trained.b.any() and not trained.weight.requires_grad

    total = sum(parameter.numel() for parameter in runner.model.parameters())
    assert f'{total:,} in total' in describe_run(config)
    scores = evaluate_checkpoint(config, tmp_path / 'run')
    assert scores['loss'] == pytest.approx(records(tmp_path / 'run', 'val')[-1]['loss'])
    torch.testing.assert_close(imoe.load_model(tmp_path / 'run').state_dict(), runner.model.state_dict())

    resumed = config | dict(work_dir=str(tmp_path / 'resumed'))
    build_runner(
        resumed | dict(custom_hooks=[*config['custom_hooks'], dict(type='StopAt', iteration=1)])
    ).train()
    build_runner(resumed, resume=True).train()
    assert_identical_run(tmp_path / 'resumed', tmp_path / 'run')


@pytest.mark.parametrize(
    ('entry', 'message'),
    [
        (dict(type='low_rank', names=[NAME], rnak=1), r"model_transforms\[0\].rnak.*'rank'"),
        (dict(type='lowrank'), r"model_transforms\[0\].type.*'low_rank'"),
        (dict(type='wrap'), r'model_transforms\[0\]: returned a Sequential'),
    ],
)
def test_a_mistake_is_refused(tmp_path, entry, message):
    with pytest.raises(ConfigError, match=message):
        describe_run(config_of(tmp_path, model_transforms=[entry]))
