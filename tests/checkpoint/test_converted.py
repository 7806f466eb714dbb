"""Token-routed experts that start from a dense model."""

import pytest
import torch
from safetensors.torch import save_file

from imoe.checkpoint import load_weights
from imoe.layers import FeedForward, MoE
from imoe.models import MoELM


def test_an_upcycled_language_model_has_the_dense_logits(tmp_path):
    sizes = dict(vocab_size=11, hidden_size=8, num_layers=2, num_heads=2, num_kv_heads=1, ffn_hidden_size=12)
    dense = MoELM(**sizes, init_std=0.5)
    sparse = MoELM(**sizes, moe=dict(num_experts=4, top_k=2, layers='odd'))
    save_file(dense.state_dict(), tmp_path / 'dense.safetensors')
    report = load_weights(sparse, tmp_path / 'dense.safetensors')
    assert (report.missing, report.unexpected) == (['layers.1.feed_forward.router.weight'], [])
    ids = torch.randint(11, (2, 7))
    torch.testing.assert_close(sparse.logits(ids), dense.logits(ids))


@pytest.mark.parametrize('activation', ['swiglu', 'gelu'])
def test_biases_are_upcycled_too(tmp_path, activation):
    dense, sparse = FeedForward(6, 10, activation, True), MoE(6, 10, 4, 2, activation=activation, bias=True)
    save_file(dense.state_dict(), tmp_path / 'dense.safetensors')
    load_weights(sparse, tmp_path / 'dense.safetensors', ['router'], strict=True)
    x = torch.randn(2, 5, 6)
    torch.testing.assert_close(sparse(x)[0], dense(x))


@pytest.mark.parametrize('dense', [FeedForward(6, 12, 'gelu'), FeedForward(6, 10, 'swiglu')])
def test_another_width_or_activation_is_reported_not_copied(tmp_path, dense):
    save_file(dense.state_dict(), tmp_path / 'dense.safetensors')
    report = load_weights(MoE(6, 10, 4, 2, activation='gelu'), tmp_path / 'dense.safetensors', ['*'])
    assert not report.loaded and sorted(report.unexpected) == sorted(dense.state_dict())
