import logging
import os
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from imoe.ops.build import cache_dir

settings.register_profile('imoe', derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile('imoe')

# The experiment trackers contact no one.
os.environ.update(WANDB_MODE='offline', WANDB_ERROR_REPORTING='false', MLFLOW_DISABLE_TELEMETRY='true')

if 'PYTEST_XDIST_WORKER' in os.environ:  # The workers already fill the cores.
    os.environ['OMP_NUM_THREADS'] = '1'
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker('gpu') and not torch.cuda.is_available():
        pytest.skip('needs a CUDA device')


@pytest.fixture(scope='session', autouse=True)
def _private_cache(tmp_path_factory):
    """Tokens go to a temporary folder. The compiled op stays where it is, or every run would build it."""
    root, ops = tmp_path_factory.mktemp('cache'), cache_dir()
    with suppress(OSError):  # A read-only home.
        ops.mkdir(parents=True, exist_ok=True)
        (root / 'ops').symlink_to(ops)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv('IMOE_CACHE_DIR', str(root))
        yield


@pytest.fixture(autouse=True)
def _restore_logger():
    """A run sets the level and the handlers for its whole process."""
    logger = logging.getLogger('imoe')
    handlers = list(logger.handlers)
    logger.setLevel(logging.NOTSET)  # A fixture of a wider scope may have trained already.
    yield
    logger.handlers[:] = handlers


@pytest.fixture(scope='session')
def shared():
    """The folder of third-party data and configs beside the checkout."""
    folder = Path(__file__).parents[2] / 'shared'
    if not (folder / 'data').is_dir():
        pytest.skip('third-party data is not part of the project, and is absent here')
    return folder


@pytest.fixture(scope='session')
def golden_dir():
    return Path(os.environ.get('IMOE_GOLDEN_DIR') or Path(__file__).parent / 'golden')


@pytest.fixture(autouse=True)
def _batch_scheduling():
    """Ranks inherit it, and with more ranks than cores they then waste less time in gloo's spinning threads.

    It is set for each test, since as root the AV1 encoder makes its caller real-time.
    """
    with suppress(AttributeError, OSError):  # Only Linux has it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes hold the time of day, and xdist's workers must all give a test the same name."""
    return argname if isinstance(val, bytes) else None
