import textwrap

import pytest


@pytest.fixture
def files(tmp_path):
    """Writes YAML files, with ``__`` for a slash in a name, and returns the first."""

    def files(**texts):
        paths = [tmp_path / f'{name.replace("__", "/")}.yaml' for name in texts]
        for path, text in zip(paths, texts.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return paths[0]

    return files
