"""Read the manual's pages, and run what they show."""

import multiprocessing
import re
import runpy
import shlex
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / 'docs'
BLOCK = re.compile(r'(?P<lead>[^\n]*)\n+```(?P<language>\w*)\n(?P<code>.*?)^```$', re.DOTALL | re.MULTILINE)
TIMEOUT = 300


def read(page):
    return (DOCS / page).read_text(encoding='utf-8')


def blocks(text):
    found = list(BLOCK.finditer(text))
    assert len(found) * 2 == text.count('```') > 0, 'Code blocks must start at the margin.'
    return found


def prose(text):
    return re.sub(r'^```.*?^```$', '', text, flags=re.DOTALL | re.MULTILINE)


def section(page, heading):
    """The text under a heading, up to the next one of any level."""
    return re.split(r'^#+ ', prose(read(page)).split(f'# {heading}\n')[1], flags=re.MULTILINE)[0]


def rows(text):
    """The rows of all tables, each as a dict by column. The first column is also under 0."""
    for table in re.findall(r'(?:^\|.*\n)+', text, re.MULTILINE):
        header, _, *body = (
            [cell.strip() for cell in re.split(r'(?<!\\)\|', line)[1:-1]] for line in table.splitlines()
        )
        yield from ({0: cells[0], **dict(zip(header, cells, strict=True))} for cells in body)


def quoted(text):
    return re.findall(r'`([^`]+)`', text)


def links(text):
    return re.findall(r'\]\(([^)\s]+)\)', re.sub(r'`[^`\n]*`', '', prose(text)))


def run(command, folder):
    """The status and the output of a command line."""
    if command.startswith('imoe '):
        return fork(folder, argv=shlex.split(command, comments=True)[1:])
    result = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True, timeout=TIMEOUT)
    return result.returncode, result.stdout + result.stderr


def fork(folder, argv=None, example=None):
    """The child starts with torch imported, and with nothing that other tests have registered."""
    context = multiprocessing.get_context('forkserver')
    context.set_forkserver_preload(['imoe.builder', 'pytest', 'torch._dynamo', 'torch.utils.tensorboard'])
    output = folder / '.output'
    job = dict(folder=folder, output=output, argv=argv, example=example)
    script = str(Path(__file__).with_name('child.py'))
    child = context.Process(target=runpy.run_path, args=(script, {'JOB': job}, '__main__'))
    child.start()
    child.join(TIMEOUT)
    child.terminate()  # A launcher passes this on to its ranks.
    child.join(30)
    child.kill()
    child.join()
    return child.exitcode, output.read_text()
