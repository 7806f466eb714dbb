"""Which of torch's attention backends a GPU may choose from. The switches can be read without one."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from imoe.layers.attention import DotProductAttention, _allowed_backends


@pytest.mark.parametrize(('queries', 'keys', 'cudnn'), [(2048, 2048, True), (77, 77, False), (1, 128, False)])
def test_lengths_that_vary_avoid_cudnn(queries, keys, cudnn):
    with _allowed_backends(queries, keys):
        assert torch.backends.cuda.cudnn_sdp_enabled() == cudnn
        assert torch.backends.cuda.flash_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize('chosen', [SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH])
def test_the_users_choice_stands(chosen):
    with sdpa_kernel(chosen), _allowed_backends(77, 77):
        assert torch.backends.cuda.cudnn_sdp_enabled() == (chosen == SDPBackend.CUDNN_ATTENTION)
        assert not torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason='needs a CUDA device')
def test_a_padded_batch_runs_without_cudnn():
    q = torch.randn(2, 4, 77, 64, device='cuda', dtype=torch.bfloat16, requires_grad=True)
    mask = torch.ones(2, 1, 1, 77, device='cuda', dtype=torch.bool)
    assert 'Efficient' in DotProductAttention()(q, q, q, mask).grad_fn.name()
