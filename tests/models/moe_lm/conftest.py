import pytest
import torch

from imoe.models import MoELM

SIZES = {
    'vocab_size': 50,
    'hidden_size': 32,
    'num_layers': 2,
    'num_heads': 4,
    'num_kv_heads': 2,
    'ffn_hidden_size': 24,
}


@pytest.fixture
def tiny_lm():
    """Builds a small model whose weights are large enough for every part to matter."""
    torch.manual_seed(0)

    def build(moe=(), **options):
        moe = None if moe is None else {'num_experts': 4, 'top_k': 2, **dict(moe)}
        return MoELM(**{**SIZES, 'init_std': 0.2, **options}, moe=moe)

    return build
