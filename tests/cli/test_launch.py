"""What becomes of the ranks when ``imoe launch`` itself is killed."""

import os
import re
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_ranks_of_a_killed_launcher_save_and_stop(quickstart, tiny, tmp_path):
    options = [quickstart, '--work-dir', tmp_path, *tiny, 'total_iters=3000', 'eval_iter_period=None']
    with subprocess.Popen(
        [sys.executable, '-m', 'imoe.cli', 'launch', 'train', '2', *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {'OMP_NUM_THREADS': '1'},
    ) as launcher:
        assert any(line.startswith('train iter') for line in launcher.stdout)
        launcher.kill()
        output = launcher.stdout.read()  # It ends when the last rank has.
    stopped = re.search(r'Stopped after iteration (\d+): SIGTERM', output)
    assert stopped and 'Traceback' not in output, output
    assert (tmp_path / f'checkpoints/iter_{stopped[1]}').is_dir()
    assert not (tmp_path / '.lock').exists()
