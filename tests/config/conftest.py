import sys

import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file of lines. Whatever a test imports from such files is forgotten afterwards."""
    monkeypatch.setattr(sys, 'path', list(sys.path))
    stems = set()

    def write(name, *lines):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('\n'.join([*lines, '']), encoding='utf-8')
        stems.add(path.stem)
        return path

    known = set(sys.modules)
    yield write
    for name in stems - known:
        sys.modules.pop(name, None)
