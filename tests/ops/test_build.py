import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from imoe import ops
from imoe.errors import UserError
from imoe.ops import backends, build, selfcheck

ROOT = Path(__file__).parents[2]
needs_compiler = pytest.mark.skipif(not shutil.which('c++'), reason='needs a C++ compiler')


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, in a process that has loaded nothing."""
    monkeypatch.setenv('IMOE_CACHE_DIR', str(tmp_path / 'a cache'))
    monkeypatch.delenv('IMOE_OPS', raising=False)
    monkeypatch.setattr(backends, '_loaded', {})
    monkeypatch.setattr(backends, '_failures', {})
    return tmp_path / 'a cache' / 'ops'


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """Sources that compile in an instant."""
    folder = tmp_path / 'csrc'
    folder.mkdir()
    (folder / 'cpu.cpp').write_text('int answer = 42;')
    monkeypatch.setattr(build, 'SOURCES', folder)
    return folder


def test_importing_builds_nothing(cache):
    subprocess.run([sys.executable, '-c', 'import imoe.ops'], check=True, cwd=ROOT)
    assert not cache.parent.exists()


def test_the_environment_forces_the_reference_kernels(cache, monkeypatch):
    monkeypatch.setenv('IMOE_OPS', 'torch')
    assert (ops.backend('cpu'), ops.fallback_reason()) == ('torch', 'IMOE_OPS=torch is set')
    assert not cache.exists()
    monkeypatch.setenv('IMOE_OPS', 'troch')
    with pytest.raises(
        UserError, match=r"IMOE_OPS must be one of auto, triton, cuda, cpu, torch, not 'troch'"
    ):
        ops.backend('cpu')


@pytest.mark.parametrize('fault', ['compiler', 'cache', 'library'])
def test_a_fault_warns_once_and_leaves_the_reference_kernels(cache, sources, monkeypatch, fault):
    if fault == 'compiler':
        monkeypatch.setenv('CXX', 'no-such-compiler')
    elif fault == 'cache':
        cache.parent.write_text('a file is in the way')
    else:
        cache.mkdir(parents=True)
        (cache / build.library_name('cpu')).write_text('not a library')
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter('always')
        assert ops.backend('cpu') == 'torch'
        assert ops.group_by_expert(torch.tensor([[1], [0]]), 2).slots.tolist() == [[1], [0]]
    (warning,) = (str(w.message) for w in caught if w.category is RuntimeWarning)
    assert ops.fallback_reason() in warning
    assert {'compiler': 'no-such-compiler', 'cache': str(cache), 'library': 'delete it'}[fault] in warning


@pytest.mark.parametrize('passes', [True, False])
def test_the_last_backend_of_a_gpu_groups_its_matmuls_if_it_can_and_never_fails(cache, monkeypatch, passes):
    def compare(kernels, device):
        if not passes:
            raise RuntimeError('differs')

    monkeypatch.setattr(torch.version, 'cuda', '13.0')
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: True)
    monkeypatch.setattr(selfcheck, 'compare_with_reference', compare)
    backends._failures.update({('cuda', 'triton'): 'no C compiler', ('cuda', 'cuda'): 'no nvcc'})
    on_gpu = SimpleNamespace(dtype=torch.bfloat16, device=torch.device('cuda'))
    assert backends.kernels_for(on_gpu).grouped == passes
    assert backends.failure(on_gpu.device, 'torch') is None


def test_the_cache_folder_follows_the_environment(monkeypatch):
    monkeypatch.delenv('IMOE_CACHE_DIR', raising=False)
    monkeypatch.delenv('XDG_CACHE_HOME', raising=False)
    assert build.cache_dir() == Path.home() / '.cache/imoe/ops'
    monkeypatch.setenv('XDG_CACHE_HOME', '/xdg')
    assert build.cache_dir() == Path('/xdg/imoe/ops')
    monkeypatch.setenv('IMOE_CACHE_DIR', '/own')
    assert build.cache_dir() == Path('/own/ops')


def test_the_name_changes_with_all_that_the_library_depends_on(sources, monkeypatch):
    changes = [
        lambda: monkeypatch.setattr(torch.backends.cpu, 'get_cpu_capability', lambda: 'AVX2'),
        lambda: monkeypatch.setattr(torch.backends.cpu, 'get_cpu_capability', lambda: 'DEFAULT'),
        lambda: (sources / 'new.h').write_text('// a header'),
        lambda: (sources / 'new.h').write_text('// an edit'),
        lambda: monkeypatch.setattr(torch, '__version__', '9.9'),
        lambda: monkeypatch.setattr(build.platform, 'machine', lambda: 'riscv64'),
    ]
    names = set()
    for change in changes:
        change()
        names.add(build.library_name('cpu'))
    assert len(names) == len(changes)


def test_callers_that_start_together_share_one_build(cache, sources, monkeypatch):
    builds = []

    def compile_library(kind, target):
        builds.append(kind)
        time.sleep(0.2)
        target.touch()

    monkeypatch.setattr(build, 'compile_library', compile_library)
    with ThreadPoolExecutor(4) as pool:
        (library,) = set(pool.map(build.find_or_build, ['cpu'] * 4))
    assert (builds, library.parent) == (['cpu'], cache)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which('nvcc'), reason='needs nvcc')
@pytest.mark.parametrize('stand_in', ['link', 'wrapper'])
def test_the_cuda_toolkit_is_found_behind_a_link_or_a_wrapper(tmp_path, monkeypatch, stand_in):
    real, nvcc = shutil.which('nvcc'), tmp_path / 'bin' / 'nvcc'
    nvcc.parent.mkdir()
    if stand_in == 'link':
        nvcc.symlink_to(real)
    else:
        nvcc.write_text(f'#!/bin/sh\nexec "{real}" "$@"\n')
        nvcc.chmod(0o755)
    monkeypatch.setenv('PATH', str(nvcc.parent), prepend=os.pathsep)
    monkeypatch.delenv('CUDA_HOME', raising=False)
    monkeypatch.delenv('CUDA_PATH', raising=False)
    toolkit = Path(build._build_environment('cuda')['CUDA_HOME'])
    assert (toolkit / 'bin' / 'nvcc.profile').exists()

    monkeypatch.setenv('CUDA_HOME', '/chosen')
    assert build._build_environment('cuda')['CUDA_HOME'] == '/chosen'


@pytest.mark.slow
@needs_compiler
def test_a_failed_build_names_its_log(cache, sources):
    (sources / 'cpu.cpp').write_text('#error this cannot compile')
    with pytest.warns(RuntimeWarning, match='the output is in'):
        assert ops.backend('cpu') == 'torch'
    (log,) = cache.glob('*.log')
    assert str(log) in ops.fallback_reason()
    assert 'this cannot compile' in log.read_text()


@pytest.mark.slow
@needs_compiler
def test_ranks_build_after_a_killed_build_whose_compiler_lives_on(cache, sources, tmp_path):
    started, stuck = tmp_path / 'started', tmp_path / 'stuck-c++'
    stuck.write_text(f'#!/bin/sh\ncase "$*" in *cpu.cpp*) touch {started}; sleep 600;; esac\nexec c++ "$@"\n')
    stuck.chmod(0o755)
    script = f'from imoe.ops import build; build.SOURCES = build.Path({str(sources)!r}); '
    command = [sys.executable, '-c', script + 'build.find_or_build("cpu")']
    victim = subprocess.Popen(command, env={**os.environ, 'CXX': str(stuck)}, start_new_session=True)
    try:
        while not started.exists():
            assert victim.poll() is None
            time.sleep(0.1)
        victim.kill()
        ranks = [subprocess.Popen(command) for _ in range(2)]
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        os.killpg(victim.pid, signal.SIGTERM)  # ninja passes this on to the stuck compiler.
        victim.wait()
    assert [path.name for path in cache.iterdir() if path.suffix != '.lock'] == [build.library_name('cpu')]


@pytest.mark.slow
@needs_compiler
def test_a_wheel_built_ahead_of_time_without_avx2_needs_no_compiler(cache, tmp_path, monkeypatch):
    project = tmp_path / 'project'
    shutil.copytree(ROOT / 'imoe', project / 'imoe', ignore=shutil.ignore_patterns('__pycache__', '*.so'))
    shutil.copytree(ROOT / 'configs', project / 'configs')
    for path in [ROOT / 'setup.py', ROOT / 'pyproject.toml', ROOT / 'LICENSE', *ROOT.glob('*.md')]:
        shutil.copy(path, project)
    monkeypatch.setenv('ATEN_CPU_CAPABILITY', 'default')
    monkeypatch.setenv('IMOE_BUILD_OPS', '1')
    subprocess.run([sys.executable, '-m', 'build', '--wheel', '--no-isolation'], cwd=project, check=True)
    (wheel,) = project.glob('dist/*.whl')
    assert not wheel.name.endswith('any.whl')
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / 'site')

    monkeypatch.setenv('CXX', 'no-such-compiler')
    script = """
import torch
from imoe.ops import backend, reference, selfcheck
assert backend('cpu') == 'cpu'
torch.ops.imoe_cpu.router_logits = reference.router_logits  # Only a GPU has a kernel for it.
selfcheck.compare_with_reference(torch.ops.imoe_cpu, torch.device('cpu'))
"""
    subprocess.run([sys.executable, '-c', script], cwd=tmp_path / 'site', check=True)
    assert not cache.exists()
