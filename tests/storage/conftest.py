"""``flaky://``: the local disk as a store that fails on demand."""

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from imoe.checkpoint import uploader
from tests.storage.stores import RUN, Site
from tests.toys import train


class Flaky(LocalFileSystem):
    """Calls ``trouble(operation, path)`` before each operation. It may raise or block."""

    protocol = 'flaky'
    trouble = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix('flaky://'))

    def _risk(self, operation, path):
        if Flaky.trouble:
            Flaky.trouble(operation, str(path))

    def _open(self, path, mode='rb', **options):
        self._risk('write' if 'w' in mode else 'read', path)
        return super()._open(path, mode, **options)

    def info(self, path, **options):
        self._risk('info', path)
        return super().info(path, **options)

    def rm_file(self, path):
        self._risk('remove', path)
        return super().rm_file(path)

    def cp_file(self, source, target, **options):
        self._risk('copy', source)
        return super().cp_file(source, target, **options)


@pytest.fixture(autouse=True)
def flaky(monkeypatch, tmp_path):
    fsspec.register_implementation('flaky', Flaky, clobber=True)
    monkeypatch.setattr(Flaky, 'trouble', None)
    monkeypatch.setattr(uploader, '_PAUSES', (0.01, 0.05))
    monkeypatch.setenv('IMOE_STORE_WAIT', '2')
    return Flaky


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture(scope='session')
def unbroken(tmp_path_factory):
    """The work directory of a run without a mirror."""
    return train(tmp_path_factory.mktemp('unbroken'), **RUN).work_dir
