"""Follow each page of docs/tutorials as a reader would, in an empty folder with links to configs/ and tools/.

A new page is tested as soon as it exists. Each of its code blocks must be one of these:

- A file, if the text before it ends with the name in backticks and a colon: "Save this as `tiny.py`:".
- ``console``: commands after ``$ ``, each followed by an excerpt of its output. Those lines must appear in
  that order, and ``...`` stands for any text. The status must be 2 if one starts with ``error:``, else 0.
- ``pycon``: a doctest, in a fresh interpreter.

``<!-- uses: configs.md -->`` first writes the files of that page. ``<!-- not run: REASON -->`` just before a
block leaves it out. ``<!-- slow -->`` marks the page's test as slow.
"""

import multiprocessing
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / 'docs' / 'tutorials').glob('*.md'))
BLOCK = re.compile(r'(?P<lead>[^\n]*)\n+```(?P<language>\w*)\n(?P<code>.*?)^```$', re.DOTALL | re.MULTILINE)
TIMEOUT = 300


@pytest.fixture(scope='module')
def context():
    """Its children start with torch imported, and with nothing that other tests have registered."""
    context = multiprocessing.get_context('forkserver')
    context.set_forkserver_preload(['imoe.builder', 'pytest', 'torch._dynamo', 'torch.utils.tensorboard'])
    return context


@pytest.mark.parametrize(
    'page',
    [
        pytest.param(p, id=p.stem, marks=[pytest.mark.slow] * ('<!-- slow -->' in p.read_text()))
        for p in PAGES
    ],
)
def test_tutorial(page, context, tmp_path, monkeypatch):
    monkeypatch.setenv('PYTHON', sys.executable)
    for folder in ('configs', 'tools'):
        (tmp_path / folder).symlink_to(ROOT / folder)
    follow(page, context, tmp_path)


@pytest.mark.parametrize(
    ('language', 'code'),
    [
        ('console', '$ echo one\ntwo'),
        ('console', '$ seq 2\n2\n1'),
        ('console', '$ imoe train missing.py'),
        ('pycon', '>>> 1 + 1\n3'),
        ('python', 'unnamed = True'),
    ],
)
def test_a_false_or_unchecked_block_fails(language, code, context, tmp_path):
    page = tmp_path / 'page.md'
    page.write_text(f'Look:\n\n```{language}\n{code}\n```\n')
    with pytest.raises(AssertionError):
        follow(page, context, tmp_path)


def follow(page, context, folder):
    text = page.read_text()
    for name in re.findall(r'<!-- uses: (\S+) -->', text):
        for block in BLOCK.finditer(page.with_name(name).read_text()):
            save(block, folder)
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) * 2 == text.count('```') > 0, 'Code blocks must start at the margin.'
    for block in blocks:
        if block['lead'].startswith('<!-- not run: '):
            continue
        if block['language'] == 'console':
            for part in re.split(r'^\$ ', block['code'].replace('\\\n', ''), flags=re.MULTILINE)[1:]:
                command, *excerpt = part.splitlines()
                check(command, excerpt, *run(command, context, folder))
        elif block['language'] == 'pycon':
            check(block['code'], [], *fork(context, folder, example=block['code']))
        else:
            assert save(block, folder), f'This block is neither a named file nor run:\n{block["code"]}'


def save(block, folder):
    name = re.search(r'`([\w/]+\.\w+)`:$', block['lead'])
    if not name or block['language'] in ('console', 'pycon'):
        return False
    (folder / name[1]).parent.mkdir(parents=True, exist_ok=True)
    (folder / name[1]).write_text(block['code'])
    return True


def run(command, context, folder):
    if command.startswith('imoe '):
        return fork(context, folder, argv=shlex.split(command)[1:])
    result = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT)
    return result.returncode, result.stdout + result.stderr


def fork(context, folder, argv=None, example=None):
    output = folder / '.output'
    job = dict(folder=folder, output=output, argv=argv, example=example)
    script = str(Path(__file__).with_name('child.py'))
    child = context.Process(target=runpy.run_path, args=(script, {'JOB': job}, '__main__'))
    child.start()
    child.join(TIMEOUT)
    child.kill()
    child.join()
    return child.exitcode, output.read_text()


def check(command, excerpt, status, output):
    report = f'$ {command}\n{output}'
    assert status == (2 if any(line.startswith('error:') for line in excerpt) else 0), report
    remaining = iter(output.splitlines())
    for line in excerpt:
        pattern = '.*'.join(map(re.escape, line.split('...')))
        assert any(re.fullmatch(pattern, found) for found in remaining), f'Missing: {line}\n{report}'
