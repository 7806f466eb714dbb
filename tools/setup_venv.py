"""Make .venv, or bring it up to date. This runs before anything is installed, so it imports no package."""

import hashlib
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / '.venv'
PYTHON = str(VENV / 'bin' / 'python')
STAMP = VENV / 'imoe-setup.stamp'


def run(*command: str) -> None:
    print(shlex.join(command), flush=True)
    if subprocess.run(command, cwd=ROOT).returncode:
        sys.exit('Set-up failed at the command above. `make setup` continues from there.')


def install(*arguments: str) -> None:
    run(PYTHON, '-m', 'pip', 'install', '--constraint', 'constraints.txt', *arguments)


def can_import(module: str) -> bool:
    try:
        return subprocess.run([PYTHON, '-I', '-c', f'import {module}'], capture_output=True).returncode == 0
    except OSError:
        return False


def wanted_stamp() -> str:
    """Changes with the requirements, and when the checkout moves, since it is installed by its path."""
    files = ('setup.py', 'constraints.txt', 'tools/setup_venv.py', '.venv/pyvenv.cfg')
    return hashlib.sha256(
        b''.join([bytes(ROOT), *((ROOT / name).read_bytes() for name in files)])
    ).hexdigest()


def main() -> None:
    if not can_import('pip'):
        if sys.version_info < (3, 10):  # noqa: UP036 (this is the one file that an older Python gets to run)
            sys.exit('imoe needs Python 3.10 or newer. Name one: make setup PYTHON=python3.11')
        run(sys.executable, '-m', 'venv', str(VENV))

    if not STAMP.exists() or STAMP.read_text() != wanted_stamp():
        # torch goes first and stays visible to setup.py, which can compile the op against it.
        install('torch', 'setuptools')
        install('--no-build-isolation', '--editable', '.[dev]')
        STAMP.write_text(wanted_stamp())

    if not can_import('cv2'):
        # mmengine asks for the build of OpenCV that needs libGL, which servers lack. The headless build
        # writes the same files, so both have to go before it is installed.
        print('OpenCV does not load here, so its headless build takes its place.')
        run(PYTHON, '-m', 'pip', 'uninstall', '--yes', 'opencv-python', 'opencv-python-headless')
        install('--no-deps', 'opencv-python-headless')
        run(PYTHON, '-I', '-c', 'import cv2')


if __name__ == '__main__':
    main()
