import pytest
import torch

from tests.device.ranks import Ranks


@pytest.fixture(scope='session')
def ranks_of(tmp_path_factory):
    """Gives the shared ``Ranks`` of a kind of device and a size."""
    started = {}

    def find(kind, size):
        if kind == 'simulated' and torch.backends.cuda.is_built():
            pytest.skip('the simulated device needs a CPU build of torch')
        if (kind, size) not in started:
            started[kind, size] = Ranks(kind, size, tmp_path_factory.mktemp('ranks'))
        return started[kind, size]

    yield find
    for ranks in started.values():
        ranks.close()


@pytest.fixture(
    params=[pytest.param('simulated', marks=pytest.mark.slow), pytest.param('gpu', marks=pytest.mark.gpu)]
)
def kind(request):
    return request.param


@pytest.fixture
def on_device(ranks_of, kind):
    """Calls a function in one process that has the device."""
    return lambda function, *args: ranks_of(kind, 1).run(function, *args)[0]


@pytest.fixture
def on_simulated(ranks_of):
    return lambda function, *args: ranks_of('simulated', 1).run(function, *args)[0]
