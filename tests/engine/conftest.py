import pytest
import torch


@pytest.fixture(autouse=True, scope='module')
def one_thread():
    """As in the subprocesses whose results are compared with this one's."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """Syncing the disk and timing half precision take half of a toy run, and change none of its results."""
    monkeypatch.setattr('os.fsync', lambda descriptor: None)
    monkeypatch.setattr('imoe.builder.assembly.warn_if_slow', lambda dtype, device: None)
