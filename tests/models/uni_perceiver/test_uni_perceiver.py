"""The model: folding, upcycling, imports, its losses and its mistakes."""

import argparse
import math
import re

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from imoe.builder.plan import describe_run
from imoe.checkpoint import load_weights
from imoe.config import load_config
from imoe.errors import UserError
from imoe.layers import ExpertLinear, Gate
from imoe.layers.patches import sincos_positions
from imoe.registry import MODELS
from tests.models.uni_perceiver.tiny import MOE, NAMES, RECIPES, clips, logits, model_section, tiny

TWO_TASKS = dict(first=dict(type='Classification'), second=dict(type='Classification'))


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=1e-5)


def saved(state, folder):
    torch.save(state, folder / 'weights.pth')
    return folder / 'weights.pth'


def test_the_full_recipe_has_the_original_parameters_less_the_unused():
    gate = (8 * 768 + 768) + 2 * 768 + 8 * 768
    unused = 10 + 768 + 768  # Other tasks' temperatures, the visual type and the second text type.
    for changes, count in (({}, 422_668_811 - 12 * gate), ({'model.moe': None}, 124_757_003)):
        with torch.device('meta'):
            model = MODELS.build(load_config(RECIPES / 'kinetics400.py', changes).model)
        assert sum(p.numel() for p in model.parameters()) == count - unused


@pytest.mark.parametrize('name', ['kinetics400', 'imagenet', 'quickstart', 'fashion_mnist'])
def test_a_dry_run_needs_neither_data_nor_tokenizer(name):
    changes = {'model.tokenizer': '/no/such/file', 'model.num_layers': 1}
    assert 'UniPerceiver' in describe_run(load_config(RECIPES / f'{name}.py', changes))


@pytest.mark.parametrize('condition', ['attribute', 'task', 'modality'])
def test_a_folded_model_is_dense_and_has_the_same_logits(condition):
    moe = MOE | dict(condition=condition, layers=[1], share_gate=False, noise='gaussian')
    model = tiny(moe=moe, tasks=TWO_TASKS, layer_scale=0.5).train()
    dense = model.fold('second')
    assert model.training and not any(isinstance(m, Gate | ExpertLinear) for m in dense.modules())
    assert list(dense.target_layers) == ([] if condition == 'task' else ['1'])
    close(logits(dense), logits(model.eval(), task='second'))
    for each in (dense.task(), model.task('second')):
        each.set_classes(model, ['new', 'names'])
    close(logits(dense), logits(model, task='second'))


@pytest.mark.parametrize('moe', [None, MOE | dict(condition='token')])
def test_folding_needs_experts_that_can_be_merged(moe):
    with pytest.raises(UserError, match='fold'):
        tiny(moe=moe).fold()


@pytest.mark.parametrize('condition', ['attribute', 'task', 'modality', 'token', 'context'])
def test_an_upcycled_model_has_the_dense_logits(tmp_path, condition):
    dense, model = tiny(moe=None), tiny(1, moe=MOE | dict(condition=condition, share_gate=False))
    load_weights(model, saved(dense.state_dict(), tmp_path), ['*gate'], strict=True)
    close(logits(model), logits(dense))


def test_position_tables_are_resized(tmp_path):
    small = tiny()
    with torch.no_grad():
        small.embedding.temporal_positions.copy_(torch.tensor([[0.0], [4], [8]]))
        small.embedding.spatial_positions.copy_(torch.tensor([[0.0], [4], [40], [44]]))
    large, scaled = tiny(image_size=16, max_frames=6), tiny(image_size=16, position_scale=0.5)
    for model in (large, scaled):
        load_weights(model, saved(small.state_dict(), tmp_path), strict=True)
    assert large.embedding.temporal_positions[:, 3].tolist() == [0, 1, 3, 5, 7, 8]
    line = torch.tensor([0.0, 1, 3, 4])
    close(large.embedding.spatial_positions[:, 3], (10 * line[:, None] + line).flatten())
    close(scaled.embedding.spatial_positions.view(4, 4, 16)[::2, ::2].flatten(0, 1), sincos_positions(2, 16))

    told = [
        tiny(image_size=16, position_scale=0.5, interpolate_positions=True),
        tiny(image_size=16, interpolate_positions=False),
    ]
    for model in told:
        load_weights(model, saved(small.state_dict(), tmp_path), strict=True)
    close(told[0].embedding.spatial_positions, large.embedding.spatial_positions)
    close(told[1].embedding.spatial_positions, sincos_positions(4, 16))


def old_naming(name, tensor):
    for new, old in {
        'fused_encoder.': 'encoder.',
        'loss_prepare.': 'predictor.',
        'self_attn.qkv_proj': 'attention.self.qkv_proj',
        'self_attn.in_proj_': 'attention.self.qkv_proj.',
        'self_attn.dense': 'attention.output.dense',
        'self_attn.out_proj': 'attention.output.dense',
        'linear1.': 'ffn.dense.',
        'linear2.': 'ffn.dense2.',
        'norm1.': 'LayerNormModules.0.',
        'norm2.': 'LayerNormModules.1.',
        'gamma_1': 'attention_output.residual_scale',
        'gamma_2': 'ffn_output.residual_scale',
        '.gate.': '.deepspeed_moe.gate.',
        '.experts.': '.deepspeed_moe.experts.',
    }.items():
        name = name.replace(new, old)
    return name, tensor.view(1, 1, -1) if 'residual_scale' in name else tensor


@pytest.mark.parametrize('case', ['video_cls', 'dense_image_cls'])
def test_both_original_namings_give_one_model(tmp_path, case):
    golden = load_file(RECIPES.parents[1] / 'tests' / 'golden' / f'uni_perceiver_{case}.safetensors')
    state = {k.removeprefix('weights.'): v for k, v in golden.items() if k.startswith('weights.')}
    state['token_embed.embeddings.weight'] = torch.randn(258, 32)
    old = dict(old_naming(*item) for item in state.items()) | {'visual_embed.unused': torch.ones(1)}
    sizes = dict(hidden_size=32, num_layers=4, ffn_hidden_size=64, image_size=32, patch_size=16, max_frames=4)
    sizes |= dict(
        moe=MOE | dict(layers='even'), layer_scale=1.0, tasks=dict(video_cls=dict(type='Classification'))
    )
    files = [
        (True, {'model': {f'module.{name}': tensor for name, tensor in state.items()}}),
        (True, {'module': old, 'args': argparse.Namespace(rank=0)}),
        (False, {'module': old}),  # The visual type goes into the bias.
    ]
    results = []
    for seed, (visual_type, content) in enumerate(files):
        model = tiny(seed, visual_type=visual_type, **sizes)
        load_weights(model, saved(content, tmp_path), ['*gate'] * (case != 'video_cls'), strict=True)
        results.append(logits(model, clips(size=32)))
    close(results[1], results[0])
    close(results[2], results[0])


def test_names_are_encoded_once_until_the_weights_change():
    model, calls = tiny(), []
    model.layers['0'].register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    before = logits(model)
    assert torch.equal(logits(model), before) and calls == [3, len(NAMES), 3]
    model.load_state_dict(tiny(1).state_dict())
    assert torch.equal(logits(model), logits(tiny(1)))


@pytest.mark.parametrize('condition', ['attribute', 'context'])
def test_a_name_scores_the_same_beside_longer_ones(condition):
    model = tiny(moe=MOE | dict(condition=condition))
    padded = logits(model)[:, :1]
    model.task().set_classes(model, NAMES[:1])
    close(logits(model), padded)


def test_losses_of_soft_and_missing_labels():
    model = tiny(tasks=dict(clips=dict(type='Classification', label_smoothing=0.2, loss_weight=3)))
    surprise = -logits(model).log_softmax(1)
    labels = torch.tensor([4, -1, 0])
    close(model(clips(), labels).losses['clips'], 3 * (surprise[0, 4] + surprise[2, 0]))
    assert model.loss_counts(clips(), labels) == {'clips': 2}
    shares = 0.7 * F.one_hot(torch.tensor([4, 1, 0]), 5) + 0.3 * F.one_hot(torch.tensor([0, 1, 4]), 5)
    close(model.train()(clips(), shares).losses['clips'], 3 * ((0.8 * shares + 0.2 / 5) * surprise).sum())
    assert model.loss_counts(clips(), shares) == {'clips': 3}


def test_the_time_offset_covers_every_place_in_training_only():
    embedding, image = tiny(random_time_offset=True).embedding, clips(frames=1)
    assert len({embedding.visual(image)[0, 0, 0].item() for _ in range(10)}) == 1
    assert len({embedding.train().visual(image)[0, 0, 0].item() for _ in range(40)}) == 3


def test_a_scale_is_capped_and_does_not_stick_there():
    model = tiny().train()
    scale = model.head.log_scales['clips']
    scale.data.fill_(6)
    capped = logits(model)
    model.after_update()
    assert scale.item() == pytest.approx(math.log(100)) and torch.equal(logits(model), capped)
    model(clips(), torch.tensor([0, 1, 2])).losses['clips'].backward()
    assert scale.grad != 0


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        (dict(moe=MOE | dict(top_k=5)), 'model.moe.top_k'),
        (dict(moe=MOE | dict(layers=[2])), 'model.moe.layers'),
        (dict(moe=MOE | dict(branches=['ffn'])), 'model.moe.branches[0]'),
        (dict(moe=MOE | dict(noise_scale=1)), 'model.moe.noise_scale'),
        (dict(tasks={}), 'model.tasks'),
        (dict(tasks=dict(train=dict(type='Classification'))), 'model.tasks.train'),
        (dict(tasks=dict(a=dict(type='Classification', smoothing=0.1))), "'label_smoothing'"),
        (dict(image_size=9), 'model.image_size'),
        (dict(image_size=12), 'model.image_size is 12'),
        (dict(max_frames=1), 'model.max_frames is 1'),
        (dict(max_text_length=5), "'bumble bee' has 11 tokens"),
        (dict(vocab_size=256), 'model.vocab_size=258'),
    ],
)
def test_a_mistake_names_its_key(changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        model = MODELS.build(model_section(**changes))
        model.task().set_classes(model, NAMES)
        logits(model)
