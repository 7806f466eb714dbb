import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import currently_in_test_context, reject, settings

from imoe.ops import backends, build, staged

BACKENDS = [
    'torch',
    'cpu',
    pytest.param('cuda-on-host', marks=pytest.mark.slow),
    *(pytest.param(f'gpu-{name}', marks=pytest.mark.gpu) for name in ('triton', 'cuda', 'torch')),
]
COMPILERS = {'cpu': 'c++', 'cuda-on-host': 'c++', 'gpu-cuda': 'nvcc'}

# Triton compiles for each new width, and its interpreter is slow.
settings.register_profile('few', settings.get_profile('imoe'), max_examples=4)


@pytest.fixture(scope='session')
def cuda_kernels_on_host(tmp_path_factory):
    """cuda.cu compiled as C++, with loops in place of kernel launches."""
    sources = shutil.copytree(build.SOURCES, tmp_path_factory.mktemp('host') / 'csrc')
    shutil.copy(Path(__file__).with_name('host_launch.h'), sources / 'cuda_launch.cuh')
    (sources / 'cpu.cpp').write_text((sources / 'cuda.cu').read_text().replace('imoe_cuda', 'imoe_host'))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, 'SOURCES', sources)
        torch.ops.load_library(build.find_or_build('cpu'))
    return torch.ops.imoe_host


@pytest.fixture(scope='module', params=['interpreted'] if os.environ.get('TRITON_INTERPRET') else BACKENDS)
def device(request):
    """The device to test on, with each backend in turn behind the public functions."""
    name = request.param
    if name.startswith('gpu') and not torch.cuda.is_available():
        pytest.skip('needs a CUDA device')
    if name in COMPILERS and not shutil.which(COMPILERS[name]):
        pytest.skip(f'needs {COMPILERS[name]}')
    with pytest.MonkeyPatch.context() as patch:
        if name in ('cuda-on-host', 'interpreted'):
            patch.setenv('IMOE_OPS', 'cpu')
            patch.setitem(backends._loaded, ('cpu', 'cpu'), kernels_on_host(request, patch))
        else:
            patch.setenv('IMOE_OPS', name.removeprefix('gpu-'))
        yield 'cuda' if name.startswith('gpu') else 'cpu'


def kernels_on_host(request, patch):
    if request.param == 'cuda-on-host':
        patch.setattr(staged, '_has_grouped_kernel', lambda x: True)
        return staged.Staged(request.getfixturevalue('cuda_kernels_on_host'), grouped=True)
    from imoe.ops import triton_kernels

    launch = triton_kernels.launching.launch

    def leave_out(reason):
        if currently_in_test_context():
            reject()  # Only this example of a property test.
        pytest.skip(reason)

    def interpret(kernel, programs, *arguments, **options):
        if any(getattr(argument, 'dtype', None) == torch.bfloat16 for argument in arguments):
            leave_out("Triton's interpreter gets bf16 wrong")
        if programs > 400:
            leave_out("too large for Triton's interpreter")
        launch(kernel, programs, *arguments, **options)

    patch.setattr(triton_kernels.launching, 'launch', interpret)
    # The interpreter sorts element by element. With short chunks, small inputs also span several.
    patch.setattr(triton_kernels.permute, '_CHUNK', 16)
    patch.setattr(triton_kernels.tiles, 'capability', lambda device: (9, 0))
    return triton_kernels


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
