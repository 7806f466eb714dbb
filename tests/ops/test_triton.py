"""The Triton backend without a card: its numbers in the interpreter, and its machine code."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.ops.test_traffic import Traffic
from tests.ops.triton_offline import launching_with, layer_step

triton = pytest.importorskip('triton')
pytestmark = pytest.mark.slow

SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227}  # The most that one block may have.
MATMULS = {'up', 'project', 'down_backward', 'outer', '_logits'}


def test_the_tests_of_the_ops_pass_in_the_interpreter():
    """In a process of their own, since Triton reads the variable when it is imported."""
    command = [sys.executable, '-m', 'pytest', '-q', '-p', 'no:cacheprovider', '--hypothesis-profile=few']
    command += [str(Path(__file__).parent), '-k', 'interpreted', '-m', 'not slow']
    result = subprocess.run(
        command, env=os.environ | {'TRITON_INTERPRET': '1'}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-5000:]


@pytest.mark.parametrize('architecture', SHARED_MEMORY_KIB)
def test_every_kernel_compiles_without_spills_and_fits_in_shared_memory(architecture, monkeypatch, tmp_path):
    target = triton.backends.compiler.GPUTarget('cuda', architecture, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: target,  # The key under which Triton remembers what it compiled.
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, '_active', driver)
    compiled = []

    def launch(kernel, programs, *arguments, **options):
        compiled.append(kernel.warmup(*arguments, grid=(programs,), **options))

    with launching_with(launch, divmod(architecture, 10)) as kernels, Traffic():
        layer_step(40960, 768, 256, 128, 8)()
        half_precision = list(compiled)
        layer_step(12800, 768, 3072, 8, 2, torch.float16, activation='gelu', bias=True, score='sigmoid')()
        layer_step(4096, 512, 128, 64, 8, torch.float32)()
        # At the first size, so that only the kernels that differ are compiled.
        layer_step(40960, 768, 256, 128, 8, activation='gpt_oss', limit=7.0)()
        if architecture == 90:
            layer_step(40960, 768, 256, 128, 8, lora_rank=8)()
        layer_step(40960, 768, 1365, 128, 8)()  # Rows that do not start on 16 bytes.
        x, slots = (
            torch.empty(4096, 768, device='meta'),
            torch.empty(4096, 8, dtype=torch.int64, device='meta'),
        )
        kernels.router_logits(x, x[:128])
        kernels.dots(kernels.gather(x.bfloat16(), None, slots.flatten(), slots), x.bfloat16(), slots)
        kernels.cross_entropy(x.new_empty(4096, 32000).bfloat16(), slots[:, 0], x.new_empty(()))

    for kernel in compiled:
        (tmp_path / 'kernel.cubin').write_bytes(kernel.asm['cubin'])
        command = [triton.knobs.nvidia.cuobjdump.path, '--dump-resource-usage', tmp_path / 'kernel.cubin']
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert re.search(r'STACK:(\d+)', usage)[1] == '0', f'{kernel.name} spills: {usage}'
        assert kernel.metadata.shared <= SHARED_MEMORY_KIB[architecture] * 1024, kernel.name
        assert not re.search(r'\s(atom|red)\.\S*f(16|32)', kernel.asm['ptx']), (
            f'{kernel.name} has float atomics'
        )
    on_tensor_cores = 'wgmma.mma_async' if architecture == 90 else 'mma.sync'
    assert {kernel.name for kernel in half_precision if on_tensor_cores in kernel.asm['ptx']} == MATMULS
