"""Compiles the native kernels, and caches them. It imports nothing of imoe, because setup.py runs it too.

A library's file name holds a digest of all that it depends on, so a stale one is never found, and machines
can share a cache. The file appears by a rename, so one that exists is whole.
"""

import hashlib
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

SOURCES = Path(__file__).parent / 'csrc'
_MAIN_FILES = {'cpu': 'cpu.cpp', 'cuda': 'cuda.cu'}
_AVX2_FLAGS = ['-mavx2', '-mfma', '-mf16c', '-DCPU_CAPABILITY=AVX2', '-DCPU_CAPABILITY_AVX2']
# In a child process, because cpp_extension loads what it builds, and needs PATH changed to find ninja.
_CHILD = """
import sys
from torch.utils.cpp_extension import load
source, folder, *flags = sys.argv[1:]
load('kernels', [source], flags, flags, build_directory=folder, is_python_module=False)
"""


class BuildError(RuntimeError):
    """The kernels could not be compiled."""


def cache_dir() -> Path:
    """The folder that libraries built on first use are kept in."""
    default = Path(os.environ.get('XDG_CACHE_HOME') or '~/.cache') / 'imoe'
    return Path(os.environ.get('IMOE_CACHE_DIR') or default).expanduser().absolute() / 'ops'


def compiler_flags(kind: str) -> list[str]:
    """The flags for the ``'cpu'`` or the ``'cuda'`` kernels on this machine."""
    if kind == 'cuda':
        return ['-O3']
    # The loops around the products are bound by memory, so AVX-512 machines take the AVX2 build too.
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ('AVX2', 'AVX512')
    return ['-O2', '-fvisibility=hidden', *(_AVX2_FLAGS if has_avx2 else [])]


def library_name(kind: str) -> str:
    """The file name of the library that suits these sources, this torch and this machine."""
    facts: list[object] = [torch.__version__, torch.version.git_version, compiler_flags(kind)]
    facts += [sys.implementation.cache_tag, sys.platform, platform.machine(), platform.libc_ver()]
    if kind == 'cuda':
        cards = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
        facts += [torch.version.cuda, os.environ.get('TORCH_CUDA_ARCH_LIST') or sorted(cards)]
    facts += [(path.name, path.read_bytes()) for path in sorted(SOURCES.glob('[!.]*'))]
    return f'imoe_{kind}_{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.so'


def find_or_build(kind: str) -> Path:
    """The library installed with the package, or else the cached one, which is built if need be."""
    name = library_name(kind)
    installed, cached = Path(__file__).with_name(name), cache_dir() / name
    if installed.exists():
        return installed
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        # The system releases this lock when its holder dies, unlike the one in cpp_extension.
        with FileLock(cached.with_suffix('.lock')):
            if not cached.exists():
                compile_library(kind, cached)
    return cached


def compile_library(kind: str, target: Path) -> None:
    """Builds ``target``, in a new folder: the compiler of a killed build may still be writing to its own."""
    compiler = os.environ.get('CXX', 'c++')
    if not shutil.which(compiler.partition(' ')[0]):
        raise BuildError(f'the C++ compiler {compiler!r} was not found; install one, or name it in CXX')
    logging.getLogger('imoe').info('compiling the %s expert op, once; this can take a minute', kind)
    for leftover in target.parent.glob(f'{target.stem}.build-*'):
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f'{target.stem}.build-', dir=target.parent) as folder:
        source = SOURCES.absolute() / _MAIN_FILES[kind]
        child = subprocess.run(
            [sys.executable, '-c', _CHILD, str(source), str(Path(folder).absolute()), *compiler_flags(kind)],
            cwd=folder,  # Python would import from the user's folder first.
            env=_build_environment(kind),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if child.returncode:
            log = target.with_suffix('.log')
            log.write_bytes(child.stdout)
            raise BuildError(f'compiling {source.name} failed; the output is in {log}')
        built = Path(folder) / 'kernels.so'
        with built.open('rb') as file:
            os.fsync(file.fileno())
        built.replace(target)


def _build_environment(kind: str) -> dict[str, str]:
    path = os.pathsep.join([os.environ.get('PATH', os.defpath), sysconfig.get_path('scripts')])
    environment = {**os.environ, 'PATH': path}
    is_named = environment.get('CUDA_HOME') or environment.get('CUDA_PATH')
    if kind == 'cuda' and not is_named and (nvcc := shutil.which('nvcc', path=path)):
        environment['CUDA_HOME'] = str(_toolkit_of(Path(nvcc)))
    return environment


def _toolkit_of(nvcc: Path) -> Path:
    """The CUDA toolkit's folder. torch's guess from the path is wrong if ``nvcc`` is a link or a wrapper."""
    nvcc = nvcc.resolve()
    # A dry run prints nvcc's settings, among them the folder of the real program.
    dry_run = subprocess.run([nvcc, '--dryrun', '-E', '-x', 'cu', os.devnull], capture_output=True)
    found = re.search(r'^#\$ _HERE_=(.+)$', os.fsdecode(dry_run.stderr), re.MULTILINE)
    return Path(found[1]).parent if found else nvcc.parent.parent
