import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from imoe.ops import backend, build, expert_ffn, group_by_expert, staged, twin
from imoe.ops.backends import kernels_for
from imoe.ops.selfcheck import checked_kernels, compare_with_twin


def test_the_first_use_check_accepts_every_back_end_and_draws_no_random_numbers(device):
    state = torch.get_rng_state()
    compare_with_twin(kernels_for(torch.ones(1, device=device)), torch.device(device))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize('factor', [1.05, torch.nan])
@pytest.mark.parametrize('name', ['gather', 'combine', 'dots', 'activate'])
def test_the_first_use_check_refuses_a_wrong_kernel(name, factor):
    kernels = SimpleNamespace(**{**vars(twin), name: lambda *args: getattr(twin, name)(*args) * factor})
    with pytest.raises(RuntimeError, match='differs from the PyTorch one'):
        compare_with_twin(staged.Staged(kernels), torch.device('cpu'))


def test_a_failing_grouped_product_costs_only_the_grouping(monkeypatch):
    cpu = torch.device('cpu')
    monkeypatch.setattr(staged, '_has_grouped_kernel', lambda x: True)
    assert checked_kernels(twin, cpu).grouped
    project = staged.GroupedProducts.project
    monkeypatch.setattr(staged.GroupedProducts, 'project', lambda *args: 2 * project(*args))
    with pytest.warns(RuntimeWarning, match='one expert at a time, because with grouped_mm'):
        assert not checked_kernels(twin, cpu).grouped
    with pytest.raises(RuntimeError, match='gather differs'):
        checked_kernels(SimpleNamespace(**vars(twin) | {'gather': lambda *args: -twin.gather(*args)}), cpu)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which('nvcc'), reason='needs nvcc')
def test_nvcc_compiles_the_source_with_wide_loads_and_no_spills(tmp_path):
    from torch.utils.cpp_extension import COMMON_NVCC_FLAGS, include_paths

    command = ['nvcc', '-std=c++20', '-arch=sm_90', *COMMON_NVCC_FLAGS, *build.compiler_flags('cuda')]
    command += [f'-isystem={path}' for path in include_paths()]
    command += ['-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE']  # A CPU build of torch lacks that generated header.
    command += ['-Xptxas=-v', '--keep', '-c', build.SOURCES / 'cuda.cu']
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert set(re.findall(r'(\d+) bytes (?:spill|stack frame)', result.stderr)) == {'0'}

    kernels = (tmp_path / 'cuda.ptx').read_text().split('.entry ')[1:]
    wide = [kernel for kernel in kernels if re.match(r'\w+Pack\w+Li[48]E', kernel)]
    assert len(wide) == 15  # Five kernels in three dtypes.
    assert all(re.search(r'ld\.global(\.nc)?\.(v4\.\w32|v2\.\w64)', kernel) for kernel in wide)
    assert not any(re.search(r'\s(atom|red)\.', kernel) for kernel in kernels)


@pytest.mark.gpu
def test_bf16_forward_and_backward_never_wait_for_the_device():
    shapes = [(512, 64), (512, 2), (8, 2, 32, 64), (8, 64, 32), (8, 2, 32), (8, 64)]
    x, weights, *parameters = (torch.randn(s).to('cuda', torch.bfloat16).requires_grad_() for s in shapes)
    expert_ids = torch.randint(8, (512, 2), device='cuda')
    if not staged.can_group(x, parameters[1]):
        pytest.skip('torch has no grouped product for this card')
    assert backend('cuda') == 'cuda'
    torch.cuda.set_sync_debug_mode('error')
    try:
        expert_ffn(x, weights, group_by_expert(expert_ids, 8), *parameters).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode('default')
    assert x.grad.isfinite().all()


@pytest.mark.gpu
def test_an_expert_out_of_range_is_a_device_side_assertion():
    script = 'import torch, imoe.ops as ops; print(ops.group_by_expert(torch.tensor([[4]]).cuda(), 4))'
    result = subprocess.run([sys.executable, '-c', script], capture_output=True, text=True)
    assert result.returncode != 0
    assert 'every_expert_index_is_in_range' in result.stdout + result.stderr
