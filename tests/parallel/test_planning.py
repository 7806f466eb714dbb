"""Layouts that cannot work are refused, and the dry run knows what a real run holds."""

import re
from pathlib import Path

import pytest
import torch

from imoe.builder import build_runner
from imoe.builder.model import build_model, place_model
from imoe.builder.plan import describe_run
from imoe.builder.settings import RunSettings
from imoe.cli import main
from imoe.errors import ConfigError
from imoe.parallel import World
from imoe.parallel.initialization import Initializer
from imoe.tensors import local
from tests.parallel.runs import lm_config, on_ranks
from tests.toys import toy_config

CONFIGS = Path(__file__).parents[2] / 'configs' / 'moe_lm'


@pytest.mark.parametrize(
    ('layout', 'size', 'message'),
    [
        (dict(tensor=2, pipeline=2), 6, r'multiple of 4 ranks, such as 4 or 8, but there are 6'),
        (dict(expert=4), 2, r'expert=4 needs a multiple of 4 ranks'),
        (dict(expert=3), 3, r'parallel.expert: found 3.*num_experts \(4\).*1, 2, 4\.'),
        (dict(tensor=4), 4, r'parallel.tensor: found 4.*num_kv_heads \(2\).*1, 2\.'),
        (dict(tensor=2, context=4), 8, r'parallel.context: found 4.*1, 2\.'),
        (dict(pipeline=8), 8, r'parallel.pipeline: makes 8 stages of 4 layers.*1 to 4'),
        (dict(pipeline=2, virtual_pipeline=3), 2, r'parallel.virtual_pipeline.*1 to 2'),
        (dict(virtual_pipeline=2), 2, r'parallel.virtual_pipeline.*needs pipeline'),
        (dict(pipeline_dtype='bfloat16'), 2, r'parallel.pipeline_dtype.*needs pipeline'),
        (dict(hybrid_shard=2), 4, r'parallel.hybrid_shard: found 2.*needs fsdp=True'),
        (dict(fsdp=True, hybrid_shard=4), 6, r'hybrid_shard=4 needs a multiple of 4 ranks, such as 4 or 8'),
        (dict(fsdp=True, hybrid_shard=3, expert=2), 6, r'parallel.hybrid_shard: found 3.*expert \(2\)'),
        (dict(tensors=2), 2, r"parallel.tensors.*'tensor'"),
        ({}, 3, r'global_batch_size: found 8.*such as 6 or 9'),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_with_those_that_do(tmp_path, layout, size, message):
    with pytest.raises(ConfigError, match=message):
        describe_run(lm_config(tmp_path, parallel=layout), size)


@pytest.mark.parametrize(('name', 'message'), [('tensor', 'parallel_plan'), ('expert', 'no MoE layer')])
def test_a_users_model_is_refused_what_it_cannot_take(tmp_path, name, message):
    with pytest.raises(ConfigError, match=message):
        describe_run(toy_config(tmp_path, parallel={name: 2}), 2)


def test_one_process_is_refused_a_layout_for_several_before_anything_is_written(tmp_path):
    with pytest.raises(ConfigError, match='imoe launch'):
        build_runner(lm_config(tmp_path / 'run', parallel=dict(tensor=2)))
    assert not (tmp_path / 'run').exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ('name', 'total', 'active'),
    [('8x7b', 46_702_792_704, 12_879_925_248), ('8x22b', 140_620_634_112, 39_152_031_744)],
)
def test_the_dry_run_plans_mixtral_on_256_devices(capsys, name, total, active):
    assert main(['train', str(CONFIGS / f'mixtral_{name}.py'), '--dry-run', '--world-size', '256']) == 0
    plan = capsys.readouterr().out
    assert f'{total:,} in total, {active:,} active' in plan
    assert 1 <= planned_bytes(plan)[0] / (4 * total / 256) < 1.01


def planned_bytes(plan):
    return tuple(int(n.replace(',', '')) for n in re.findall(r'\(([\d,]+) bytes\)', plan))[:3]


def held_bytes(configs):
    held = []
    for config in configs:
        runner = build_runner(config)
        runner.train()
        weights = list(runner.model.parameters())
        state = [value for entry in runner.optimizer.state.values() for value in entry.values()]
        gradients = [local(weight.grad).nbytes for weight in weights if weight.grad is not None]
        # Storage, not shape: a shard that is a view of the whole tensor would keep all of it.
        stored = [sum(local(t).untyped_storage().nbytes() for t in tensors) for tensors in (weights, state)]
        held.append((stored[0], sum(gradients), stored[1]))
    return held


@pytest.mark.slow
def test_the_dry_run_gives_the_bytes_that_a_real_run_holds(tmp_path):
    layouts = [{}, dict(fsdp=True), dict(expert=4), dict(fsdp=True, expert=2), dict(tensor=2, pipeline=2)]
    layouts.append(dict(fsdp=True, hybrid_shard=2, expert=4))
    changes = dict(optimizer=dict(type='AdamW', lr=1e-3, frozen=['layers.1.attention']), total_iters=1)
    configs = [lm_config(tmp_path / str(i), parallel=layout, **changes) for i, layout in enumerate(layouts)]
    held = on_ranks(4, held_bytes, configs)
    for index, config in enumerate(configs):
        assert planned_bytes(describe_run(config, 4)) == max((rank[index] for rank in held), key=sum)


def peak_of_whole_parameters(config):
    """The most parameters that were real and not yet sharded, at any time while the model was built."""
    peak, fill = [0], Initializer.fill

    def watched(self, model, part, device):
        fill(self, model, part, device)
        whole = [
            p for m in (model, self._template) for p in m.parameters() if local(p) is p and not p.is_meta
        ]
        peak[0] = max(peak[0], sum(p.numel() for p in whole))

    Initializer.fill = watched
    runner = build_runner(config)
    return peak[0] / sum(p.numel() for p in runner.model.parameters())


@pytest.mark.slow
def test_no_rank_ever_holds_the_whole_model(tmp_path):
    assert max(on_ranks(2, peak_of_whole_parameters, lm_config(tmp_path, parallel=dict(fsdp=True)))) < 0.3


def test_initial_weights_follow_the_seed_and_differ_between_blocks(tmp_path):
    settings = RunSettings(model=lm_config(tmp_path)['model'])
    first, again, other = (
        place_model(build_model(settings, seed), settings, seed, World()).model.state_dict()
        for seed in (1, 1, 2)
    )
    torch.testing.assert_close(first, again, atol=0, rtol=0)
    assert not torch.equal(first['head.weight'], other['head.weight'])
    assert not torch.equal(first['layers.0.attention.q.weight'], first['layers.1.attention.q.weight'])
    assert first['layers.3.feed_forward.experts.up_weight'].std().item() == pytest.approx(0.2, rel=0.1)
