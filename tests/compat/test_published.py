"""All the files that the four projects publish, whatever their format."""

import re
import socket

from imoe.cli import main


def test_each_file_passes_a_dry_run_offline_or_is_named_as_a_part(shared, monkeypatch, capsys):
    attempts = []

    def offline(*address, **_):
        attempts.append(address)
        raise OSError('offline')

    monkeypatch.setattr(socket, 'getaddrinfo', offline)
    monkeypatch.setattr(socket.socket, 'connect', offline)
    passed = 0
    for path in sorted((shared / 'upstream-configs').rglob('*.yaml')):
        if path.stem.startswith('base') or path.parent.name in ('model', 'sched', 'dataset'):
            assert main(['train', str(path), '--dry-run']) == 2
            assert re.search('is a (base|group) file', capsys.readouterr().err), path
        else:
            assert main(['train', str(path), '--dry-run']) == 0, path
            passed += 1
    assert (passed, attempts) == (10, [])
