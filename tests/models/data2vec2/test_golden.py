"""One pass of fairseq's own model. Its weights come in as a user's would: through a checkpoint file."""

import argparse
import json

import pytest
import torch
from safetensors.torch import load_file

from imoe.checkpoint import load_weights
from imoe.errors import UserError
from imoe.models import Data2VecText, Data2VecTextClassifier
from imoe.models.data2vec2 import fairseq
from imoe.models.data2vec2.masking import split_positions

pytestmark = pytest.mark.golden


@pytest.fixture(scope='module')
def golden(golden_dir):
    about = json.loads((golden_dir / 'data2vec2_text.json').read_text())
    return about, load_file(golden_dir / 'data2vec2_text.safetensors')


def section(tensors, prefix):
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def encoder_arguments(about):
    model = about['model']
    return dict(
        vocab_size=about['vocab_size'],
        pad_id=about['special_ids']['pad'],
        hidden_size=model['embed_dim'],
        num_layers=model['depth'],
        num_heads=model['num_heads'],
        ffn_hidden_size=int(model['mlp_ratio'] * model['embed_dim']),
        max_positions=model['modalities']['text']['max_source_positions'],
        norm_eps=model['norm_eps'],
        dropout=0,
    )


def build(about):
    model = about['model']
    text = model['modalities']['text']
    decoder = text['decoder']
    return Data2VecText(
        **encoder_arguments(about),
        num_masks=model['clone_batch'],
        mask_ratio=text['mask_prob'],
        loss_beta=model['loss_beta'],
        loss_scale=model['loss_scale'],
        targets=dict(
            top_layers=model['average_top_k_layers'],
            source='block' if model['end_of_block_targets'] else 'feed_forward',
            layer_norms=[n for n in ('batch', 'instance', 'layer') if model[f'{n}_norm_target_layer']],
            final_norms=[n for n in ('layer', 'instance') if model[f'{n}_norm_targets']],
        ),
        decoder=dict(
            hidden_size=decoder['decoder_dim'],
            num_layers=decoder['decoder_layers'],
            kernel_size=decoder['decoder_kernel'],
            groups=decoder['decoder_groups'],
            residual=decoder['decoder_residual'],
            projection_layers=decoder['projection_layers'],
            projection_ratio=decoder['projection_ratio'],
            input_dropout=decoder['input_dropout'],
            noise_std=text['mask_noise_std'],
        ),
    )


class Planted:
    """Unpickling this the usual way creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), 'w')


def write_checkpoint(path, golden, prefix='', **settings):
    about, tensors = golden
    teacher = {prefix + name: tensor for name, tensor in section(tensors, 'teacher.').items()}
    content = dict(
        cfg=dict(model=argparse.Namespace(**about['model'] | settings)),
        model=section(tensors, 'weights.') | {'_ema': teacher},
        extra_state=Planted(path.with_name('planted')),
    )
    torch.save(content, path)
    return path


def assert_near(found, stored, tolerance, name):
    assert found.shape == stored.shape, name
    assert (found - stored).abs().max() <= tolerance * stored.abs().max(), name


@pytest.mark.parametrize('prefix', ['', 'blocks.'])
def test_outputs_and_gradients(golden, tmp_path, prefix):
    about, tensors = golden
    model = build(about)
    load_weights(model, write_checkpoint(tmp_path / 'last.pt', golden, prefix), strict=True)
    assert not (tmp_path / 'planted').exists()
    ids, real, mask = tensors['inputs.source'], ~tensors['inputs.padding_mask'], tensors['inputs.mask']
    encoded = []
    model.decoder.register_forward_pre_hook(lambda _, inputs: encoded.append(inputs[0]))
    output = model(ids, mask=mask)
    output.losses['regression'].backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    embedded = model.embedding(ids, real)
    found = {
        'embeddings': embedded,
        'targets_full': model.teacher(embedded, real),
        'decoder_input': model.decoder.fill(encoded[0], split_positions(mask)[0], ids.shape[1]),
        'features': model.features(ids),
        'loss': output.losses['regression'],
        'sample_size': torch.tensor(model.loss_counts(ids, mask=mask)['regression']),
        'grad_norm': torch.nn.utils.get_total_norm(gradients.values()),
        **output.predictions,
        **{name: torch.tensor(float(value)) for name, value in output.logs.items()},
    }
    for name, stored in section(tensors, 'outputs.').items():
        assert_near(found[name], stored, about['tolerance']['outputs'], name)

    for (
        letter
    ) in 'kv':  # The tolerance is for q, k and v as one tensor. The gradient of k's bias is all rounding.
        for name in [name for name in gradients if '.attention.q.' in name]:
            gradients[name] = torch.cat([gradients[name], gradients[name.replace('.q.', f'.{letter}.')]])
    stored_gradients = section(tensors, 'grads.')
    assert stored_gradients
    for name, stored in stored_gradients.items():
        own = next(iter(fairseq.rename({name: stored})))
        assert_near(gradients[own], stored, about['tolerance']['grads'], name)


def test_the_classifier_takes_the_student(golden, tmp_path):
    about, tensors = golden
    model = Data2VecTextClassifier(num_classes=3, **encoder_arguments(about))
    load_weights(model, write_checkpoint(tmp_path / 'last.pt', golden), ['head'], strict=True)
    found = model.features(tensors['inputs.source'])
    assert_near(found, tensors['outputs.features'], about['tolerance']['outputs'], 'features')


@pytest.mark.parametrize('setting', [dict(num_heads=1000), dict(norm_eps=0.5), dict(layer_norm_first=True)])
def test_settings_that_no_shape_shows_are_checked(golden, tmp_path, setting):
    with pytest.raises(UserError, match=f'last.pt was trained with {next(iter(setting))}'):
        load_weights(build(golden[0]), write_checkpoint(tmp_path / 'last.pt', golden, **setting))
