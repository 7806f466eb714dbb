import shutil
from pathlib import Path

import pytest
import torch

from imoe import ops
from imoe.ops import backends, build, staged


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


@pytest.fixture(
    scope='module',
    params=[
        'torch',
        'cpu',
        pytest.param('cuda-on-host', marks=pytest.mark.slow),
        pytest.param('cuda', marks=pytest.mark.gpu),
    ],
)
def device(request):
    """The device to test on, with each back end in turn behind the public functions."""
    name = request.param
    if name == 'cuda' and not torch.cuda.is_available():
        pytest.skip('needs a CUDA device')
    if name != 'torch' and not shutil.which('c++'):
        pytest.skip('needs a C++ compiler')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv('IMOE_OPS', 'torch' if name == 'torch' else 'auto')
        if name == 'cuda-on-host':
            kernels = staged.Staged(request.getfixturevalue('cuda_kernels_on_host'), grouped=True)
            patch.setitem(backends._loaded, 'cpu', kernels)
            patch.setattr(staged, '_has_grouped_kernel', lambda x: True)
        else:
            assert ops.backend('cuda' if name == 'cuda' else 'cpu') == name, ops.fallback_reason()
        yield 'cuda' if name == 'cuda' else 'cpu'


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
