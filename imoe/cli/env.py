"""Print what a bug report needs: versions, devices, compilers, settings and the op's backend."""

import argparse
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from imoe import __version__

_PACKAGES = (
    'torch numpy mmengine mmcv-lite opencv-python opencv-python-headless pillow av decord safetensors '
    'tokenizers huggingface_hub fsspec omegaconf tensorboard ninja setuptools'
)
# Only these are shown with their values, since any other variable might hold a secret.
_SETTINGS = (
    'IMOE_OPS IMOE_CACHE_DIR IMOE_STORE_WAIT IMOE_BUILD_OPS CXX CUDA_HOME CUDA_VISIBLE_DEVICES '
    'TORCH_CUDA_ARCH_LIST OMP_NUM_THREADS GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME'
)
_CHILD = """
import sys
probe, sys.path[:] = sys.argv[1], sys.argv[2:]
from imoe.cli import env
for line in getattr(env, probe)():
    print(line, flush=True)
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    for line in _lines():
        print(line, flush=True)


def _lines() -> Iterator[str]:
    yield f'imoe: {__version__}, in {Path(__file__).parents[1]}'
    yield f'python: {platform.python_version()}, {sys.executable}'
    yield f'platform: {platform.platform()}, {os.cpu_count()} cores'
    for name in _PACKAGES.split():
        versions = [found.version for found in metadata.distributions(name=name)]
        yield f'{name}: {versions[0] if versions else "not installed"}'
    yield f'c++: {_compiler(os.environ.get("CXX", "c++"), "")}'
    cuda_home = os.environ.get('CUDA_HOME')
    yield f'nvcc: {_compiler(shlex.quote(f"{cuda_home}/bin/nvcc") if cuda_home else "nvcc", "release")}'
    for name, value in sorted(os.environ.items()):
        if name in _SETTINGS.split():
            yield f'{name}={value}'
        elif name.startswith('IMOE_'):
            yield f'{name} is set'
    yield from _in_child('images', '_images')
    yield from _in_child('devices', '_devices')
    print('Loading the op. If it has to be compiled, this can take a minute.', file=sys.stderr)
    yield from _in_child('ops', '_ops')


def _compiler(command: str, keyword: str) -> str:
    """Its place, and the first line with ``keyword`` that it prints about its version."""
    try:
        words = shlex.split(command)
        if not (words and (path := shutil.which(words[0]))):
            return f'{command!r} was not found'
        answer = subprocess.run([*words, '--version'], capture_output=True, errors='replace', timeout=20)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return f'{command!r} does not run: {error}'
    version = next((line for line in answer.stdout.splitlines() if keyword in line), 'no version given')
    return f'{version}, {path}'


def _in_child(label: str, probe: str) -> Iterator[str]:
    """Run one of the functions below in a process of its own, which a broken library may well crash."""
    command = [sys.executable, '-c', _CHILD, probe, *sys.path]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors='replace')
    yield from child.stdout.splitlines()
    if child.returncode < 0:
        yield f'{label}: failed: killed by signal {-child.returncode}'
    elif child.returncode:
        last_line = child.stderr.strip().rpartition('\n')[2]
        yield f'{label}: failed: {last_line.removeprefix("imoe.errors.UserError: ")}'


def _images() -> Iterator[str]:
    from imoe.data.vision.opencv import import_mmcv

    import_mmcv()
    yield 'images: OpenCV and mmcv load'


def _devices() -> Iterator[str]:
    import torch
    import torch.distributed as dist

    yield f'torch build: {torch.__version__}, CUDA {torch.version.cuda or "none"}'
    backends = [name for name in ('gloo', 'nccl') if dist.is_available() and dist.is_backend_available(name)]
    yield f'distributed: {", ".join(backends) or "none"}'
    yield f'devices: cpu ({torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()})'
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        yield f'cuda:{index}: {card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB'


def _ops() -> Iterator[str]:
    import torch

    from imoe import ops
    from imoe.ops.build import cache_dir

    yield f'cache: {cache_dir().parent}'
    yield f'ops: {ops.backend("cpu")}'
    if torch.cuda.is_available():
        yield f'ops on cuda: {ops.backend("cuda")}'
    if reason := ops.fallback_reason():
        yield f'ops fell back because: {reason}'
