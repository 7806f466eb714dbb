"""Compiles ``simulated.cpp`` when a test first needs it, and keeps it beside the compiled op."""

import hashlib
import os
import shlex
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

from imoe.ops.build import cache_dir

SOURCE = Path(__file__).with_name('simulated.cpp')


def simulated_library():
    root = Path(torch.__file__).parent
    flags = ['-std=c++20', '-O1', '-shared', '-fPIC', f'-I{root}/include', f'-L{root}/lib']
    flags += [f'-Wl,-rpath,{root}/lib', '-lc10', '-ltorch_cpu']
    digest = hashlib.sha256(repr([torch.__version__, flags, SOURCE.read_bytes()]).encode()).hexdigest()
    library = cache_dir() / f'imoe_simulated_{digest[:16]}.so'
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix('.lock')):
        if not library.exists():
            partial = library.with_suffix('.partial')
            compiler = shlex.split(os.environ.get('CXX', 'c++'))
            subprocess.run([*compiler, SOURCE, *flags, '-o', partial], check=True, timeout=600)
            partial.replace(library)
    return library
