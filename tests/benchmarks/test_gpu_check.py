"""What ``tools/gpu_check.sh`` runs and reports."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).parents[2] / 'tools' / 'gpu_check.sh'
STEPS = [
    'packages',
    'device',
    'op build',
    'op tests',
    'training tests',
    'moe_layer benchmark',
    'lm_update benchmark',
]


def check(folder, python, *arguments):
    """The exit status, the result of each step, and the last line."""
    environment = dict(os.environ, PYTHON=str(python), OUT=str(folder / 'a log'), CUDA_VISIBLE_DEVICES='')
    done = subprocess.run([SCRIPT, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert (folder / 'a log' / 'gpu_check.log').read_text() == done.stdout
    results = dict(re.findall(r'^(\w+(?: \w+)?) +\d+ s  (passed|FAILED)', done.stdout, re.MULTILINE))
    return done.returncode, results, done.stdout.splitlines()[-1]


def interpreter(folder, failing):
    """A stand-in for Python, which fails if its arguments contain ``failing``."""
    path = folder / 'python'
    path.write_text(f'#!/bin/sh\ncase "$*" in *"{failing}"*) exit 3;; esac\n')
    path.chmod(0o755)
    return path


def test_it_fails_without_a_gpu(tmp_path):
    status, results, verdict = check(tmp_path, sys.executable)
    assert (status, results) == (1, {'packages': 'passed', 'device': 'FAILED'})
    assert verdict.startswith('GPU check: FAILED')


def test_it_goes_on_after_a_failure(tmp_path):
    status, results, verdict = check(tmp_path, interpreter(tmp_path, failing='tests/ops'))
    assert (status, results) == (1, dict.fromkeys(STEPS, 'passed') | {'op tests': 'FAILED'})
    assert verdict.startswith('GPU check: FAILED')


def test_a_rehearsal_takes_the_same_steps_and_claims_no_gpu(tmp_path):
    status, results, verdict = check(tmp_path, interpreter(tmp_path, failing='--device cuda'), '--cpu')
    assert (status, results) == (0, dict.fromkeys(STEPS, 'passed'))
    assert verdict.startswith('CPU rehearsal (no GPU was checked): passed')
