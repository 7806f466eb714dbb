"""The migration page's worked port runs as it is shown."""

import pytest

from tests.docs.pages import read
from tests.docs.test_tutorials import follow


@pytest.mark.slow
def test_the_worked_port(tmp_path):
    page = tmp_path / 'port.md'
    page.write_text(read('migration.md').split('### A worked port\n')[1].split('\n### ')[0])
    follow(page, tmp_path)
