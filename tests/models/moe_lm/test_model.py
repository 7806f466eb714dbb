import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from imoe.errors import ConfigError, UserError
from imoe.layers import RoutingSums, count_parameters, recompute
from imoe.layers.head import LMHead
from imoe.models.sampling import Sampler
from imoe.registry import MODELS

CONFIGS = Path(__file__).parents[3] / 'configs' / '_base_' / 'models'


def means_and_gradients(model, *micro_batches):
    """What the engine computes for one update."""
    counts = [model.loss_counts(**batch) for batch in micro_batches]
    losses = [model(**batch).losses for batch in micro_batches]
    assert counts[0].keys() == losses[0].keys()
    means = {name: sum(part[name] for part in losses) / sum(n[name] for n in counts) for name in counts[0]}
    return means, torch.autograd.grad(sum(means.values()), list(model.parameters()))


@pytest.mark.parametrize(
    ('name', 'expected'),
    [
        ('mixtral_8x7b', (46_702_792_704, 12_879_925_248)),
        ('mixtral_8x22b', (140_620_634_112, 39_152_031_744)),
        ('olmoe_1b_7b', (6_919_161_856, 1_282_017_280)),
        ('qwen3_30b_a3b', (30_532_122_624, 3_353_032_704)),
    ],
)
def test_full_size_parameter_counts(name, expected):
    with torch.device('meta'):
        model = MODELS.build(runpy.run_path(CONFIGS / f'{name}.py')['model'])
    assert count_parameters(model) == expected


@pytest.mark.parametrize('moe', [None, {'z_loss_coef': 0.1, 'capacity_factor': 1.0, 'layers': [1]}])
def test_the_gradient_does_not_depend_on_the_split(tiny_lm, moe):
    model = tiny_lm(moe)
    ids = torch.randint(50, (4, 9))
    labels = ids.masked_fill(torch.rand(4, 9) < 0.3, -100)
    batch = {'input_ids': ids, 'labels': labels, 'lengths': torch.tensor([0, 9, 3, 6])}
    parts = [{key: value[rows] for key, value in batch.items()} for rows in ([0], [1], [2, 3])]
    assert_close(means_and_gradients(model, *parts), means_and_gradients(model, batch))


@pytest.mark.parametrize('side', ['right', 'left'])
def test_padding_changes_nothing(tiny_lm, side):
    model = tiny_lm({'z_loss_coef': 0.1})
    ids = torch.randint(50, (2, 6))
    pad = (0, 3) if side == 'right' else (3, 0)
    marks = {'right': {'lengths': torch.tensor([6, 6])}, 'left': {'attention_mask': F.pad(ids * 0 + 1, pad)}}
    padded = {'input_ids': F.pad(ids, pad), 'labels': F.pad(ids, pad), **marks[side]}
    assert_close(
        means_and_gradients(model, padded), means_and_gradients(model, {'input_ids': ids, 'labels': ids})
    )
    assert_close(model(**padded).routing, model(ids, ids).routing)


def test_evaluation_has_no_regularisers_and_routing_is_keyed_by_module(tiny_lm):
    model, ids = tiny_lm({'z_loss_coef': 0.1, 'layers': 'odd'}), torch.randint(50, (2, 6))
    assert list(model(ids, ids).losses) == ['cross_entropy', 'aux_loss', 'z_loss']
    output = model.eval()(ids, ids)
    assert list(output.losses) == ['cross_entropy']
    assert model.loss_counts(ids, ids) == {'cross_entropy': 10}
    assert [model.get_submodule(name) for name in output.routing] == [model.blocks()[1].feed_forward]


def test_recomputation_changes_nothing(tiny_lm):
    model, ids = tiny_lm({'z_loss_coef': 0.1}), torch.randint(50, (2, 6))
    batch = {'input_ids': ids, 'labels': ids}
    expected = means_and_gradients(model, batch)
    for block in model.blocks():
        recompute(block)
    assert_close(means_and_gradients(model, batch), expected, rtol=0, atol=0)


def test_two_stages_with_parts_removed_equal_the_whole(tiny_lm):
    whole, first, last = (tiny_lm({'aux_loss': 'pooled'}) for _ in range(3))
    for stage in (first, last):
        stage.load_state_dict(whole.state_dict())
    first.norm = first.head = last.embedding = None
    del first.layers['1'], last.layers['0']
    ids = torch.randint(50, (2, 6))
    hidden, earlier = first.features(ids)
    hidden, later = last.features(hidden)
    assert_close(last.head(hidden), whole.logits(ids))
    losses = last.routing_loss([RoutingSums.total(earlier.values()), *later.values()])
    assert_close(losses['aux_loss'], whole(ids, ids).losses['aux_loss'])


def test_initialising_part_by_part_equals_initialising_the_whole(tiny_lm):
    moe = {'bias': True, 'bias_update_rate': 0.1, 'num_shared_experts': 1}
    whole = tiny_lm(moe)
    with torch.device('meta'):
        model = tiny_lm(moe)
    torch.manual_seed(5)
    whole.reset_parameters()
    torch.manual_seed(5)
    state = {}
    for part in (model.embedding, *model.blocks(), model.norm, model.head):
        for tensor in part.to_empty(device='cpu').state_dict().values():
            tensor.fill_(torch.nan)
        model.reset_parameters()
        state |= {name: tensor for name, tensor in model.state_dict().items() if not tensor.is_meta}
        part.to_empty(device='meta')
    assert_close(state, dict(whole.state_dict()), rtol=0, atol=0)
    assert whole.layers['0'].feed_forward.experts.up_weight.std().item() == pytest.approx(0.2, rel=0.05)


@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float16])
@pytest.mark.parametrize('autocast', [True, False])
def test_half_precision_is_close_to_fp32(tiny_lm, dtype, autocast):
    model, ids = tiny_lm({'top_k': 4}), torch.randint(50, (2, 12))  # With all experts, no choice can flip.
    batch = {'input_ids': ids, 'labels': ids}
    means, grads = means_and_gradients(model, batch)
    with torch.autocast('cpu', dtype, enabled=autocast):
        losses = (model if autocast else model.to(dtype))(**batch).losses
    loss = sum(losses[name] / count for name, count in model.loss_counts(**batch).items())
    loss.backward()
    eps = torch.finfo(dtype).eps
    assert_close(loss, sum(means.values()), rtol=eps, atol=0)
    for parameter, grad in zip(model.parameters(), grads, strict=True):
        assert (parameter.grad - grad).norm() < 16 * eps * grad.norm()


@pytest.mark.parametrize('chunk_size', [1, 4, 100])
@pytest.mark.parametrize('frozen', [False, True])
def test_the_head_loss_equals_cross_entropy(chunk_size, frozen):
    torch.manual_seed(0)
    head = LMHead(8, 11, chunk_size).requires_grad_(not frozen)
    hidden, targets = torch.randn(2, 5, 8, requires_grad=True), torch.randint(11, (2, 5))
    targets[0, 1:] = -100
    inputs = [hidden] if frozen else [hidden, head.weight]
    found = head(hidden, targets)
    expected = F.cross_entropy(head(hidden).flatten(0, 1), targets.flatten(), reduction='sum')
    assert_close(found, expected)
    assert_close(torch.autograd.grad(found * 3, inputs), torch.autograd.grad(expected * 3, inputs))


@pytest.mark.parametrize('tokens', [0, 3])
def test_the_head_gives_zeros_when_nothing_is_predicted(tokens):
    head = LMHead(8, 11)
    loss = head(torch.randn(tokens, 8), torch.full((tokens,), -100))
    loss.backward()
    assert loss == 0 and not head.weight.grad.any()


@pytest.mark.parametrize(
    ('device', 'vocab_size', 'expected'),
    [('cpu', 8, 1024), ('meta', 32_000, 8192), ('meta', 128_256, 4096), ('meta', 2**20, 1024)],
)
def test_the_head_takes_larger_chunks_off_the_cpu_unless_told(device, vocab_size, expected):
    with torch.device(device):
        head = LMHead(4, vocab_size).bfloat16()
    assert head.chunk_size == expected
    head.chunk_size = 7
    assert head.chunk_size == 7


def test_the_head_loss_never_holds_all_logits():
    head, hidden = LMHead(4, 1000, chunk_size=8), torch.randn(256, 4, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        head(hidden, torch.randint(1000, (256,))).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 8 * 1000 * 4


def test_the_loss_scale_saves_small_fp16_gradients():
    head = LMHead(1, 2)
    head.weight.data = torch.tensor([[0.0], [-20.0]])  # Token 1 has a probability of 2e-9: zero in fp16.
    with torch.autocast('cpu', torch.float16):
        loss = head(torch.ones(1, 1), torch.tensor([0]))
    (loss * 2**20).backward()
    assert head.weight.grad[1].item() / 2**20 == pytest.approx(2.061e-9, rel=2e-3)


def test_greedy_generation_equals_rerunning_the_whole_row(tiny_lm):
    model = tiny_lm({'noise_std': 1.0})
    expected = prompt = torch.randint(50, (3, 4))
    found = model.generate(prompt, 12, temperature=0)
    assert model.training
    for _ in range(12):
        expected = torch.cat([expected, model.eval().logits(expected)[:, -1:].argmax(-1)], 1)
    assert torch.equal(found, expected)
    assert torch.equal(model.generate(prompt, 0), prompt)


def test_generation_is_seeded_and_ends_at_the_end_token(tiny_lm):
    model, prompt = tiny_lm(), torch.randint(50, (2, 1))
    free = model.generate(prompt, 20, generator=torch.Generator().manual_seed(0))
    end = free[0, 3].item()
    found = model.generate(prompt, 20, generator=torch.Generator().manual_seed(0), eos_token_id=end)
    assert torch.equal(found[0, :4], free[0, :4])
    assert (found[0, 3:] == end).all()
    alone = model.generate(prompt[:1], 20, temperature=0)
    assert model.generate(prompt[:1], 20, temperature=0, eos_token_id=alone[0, 1].item()).shape == (1, 2)


@pytest.mark.parametrize(
    ('temperature', 'top_k', 'top_p', 'expected'),
    [
        (1.0, None, None, [1, 4, 2, 3]),
        (0.5, 99, 1.0, [1, 16, 4, 9]),
        (1.0, 2, None, [0, 4, 0, 3]),
        (1.0, None, 0.75, [0, 4, 2, 3]),
        (1.0, 3, 0.75, [0, 4, 0, 3]),
        (1.0, None, 1e-9, [0, 1, 0, 0]),
        (1e-60, None, None, [0, 1, 0, 0]),
    ],
)
def test_sampling_frequencies(temperature, top_k, top_p, expected):
    sample = Sampler(temperature, top_k, top_p, torch.Generator().manual_seed(0))
    counts = sample(torch.tensor([1.0, 4, 2, 3]).log().expand(20000, 4)).bincount(minlength=4)
    assert_close(counts / 20000, torch.tensor(expected) / sum(expected), rtol=0.1, atol=0)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'temperature': -1}, 'temperature'),
        ({'top_k': 0}, 'top_k'),
        ({'top_p': 0}, 'top_p'),
        ({'max_new_tokens': -1}, 'max_new_tokens'),
        ({'max_new_tokens': 8}, 'max_new_tokens: found 8, .* max_positions'),
        ({'input_ids': torch.zeros(1, 0, dtype=torch.long)}, 'input_ids'),
        ({'input_ids': torch.tensor([[50]])}, 'vocabulary'),
    ],
)
def test_bad_generation_arguments_are_named(tiny_lm, options, message):
    with pytest.raises(UserError, match=message):
        tiny_lm(max_positions=8).generate(
            **{'input_ids': torch.tensor([[1]]), 'max_new_tokens': 2, **options}
        )


@pytest.mark.parametrize('name', ['labels', 'lengths', 'attention_mask'])
def test_a_batch_entry_of_the_wrong_shape_is_named(tiny_lm, name):
    ids = torch.randint(50, (2, 6))
    with pytest.raises(UserError, match=f'{name} has shape'):
        tiny_lm()(**{'input_ids': ids, 'labels': ids, name: ids[:, 1:]})


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'num_heads': 3}, 'model.num_heads: found 3'),
        ({'num_kv_heads': 3}, 'model.num_kv_heads: found 3'),
        ({'head_size': 5}, 'model.head_size'),
        ({'moe': {'top_k': 1}}, 'model.moe.num_experts: is required'),
        ({'moe': {'num_experts': 2, 'top_k': 3}}, 'model.moe.top_k: found 3'),
        ({'moe': {'num_experts': 2, 'topk': 1}}, "model.moe.topk: unknown key. Did you mean 'top_k'"),
        ({'moe': {'num_experts': 2, 'top_k': 1, 'layer': [0]}}, "Did you mean 'layers'"),
    ],
)
def test_config_mistakes_are_named(options, message):
    config = runpy.run_path(CONFIGS / 'mixtral_8x7b.py')['model'] | {'num_layers': 1} | options
    with pytest.raises(ConfigError, match=message), torch.device('meta'):
        MODELS.build(config, 'model')
