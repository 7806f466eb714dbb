"""Links, paths and Python names resolve, and a reader can reach every page."""

import pkgutil
import re

import pytest

from tests.docs.pages import DOCS, ROOT, links, prose, read

PAGES = sorted([*ROOT.glob('*.md'), *DOCS.rglob('*.md')])


def anchors(page):
    """As GitHub makes them from the headings."""
    seen = []
    for heading in re.findall(r'^#+ (.*)', prose(page.read_text(encoding='utf-8')), re.MULTILINE):
        slug = re.sub(r'[^\w\- ]', '', heading.lower()).replace(' ', '-')
        yield f'{slug}-{seen.count(slug)}' if slug in seen else slug
        seen.append(slug)


def broken_links(page):
    for link in links(page.read_text(encoding='utf-8')):
        path, _, anchor = link.partition('#')
        target = page.parent / path if path else page
        if '://' not in link and not (target.exists() and (not anchor or anchor in anchors(target))):
            yield link


def test_links_and_anchors_resolve():
    assert [f'{page.relative_to(ROOT)}: {link}' for page in PAGES for link in broken_links(page)] == []


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / 'a.md'
    page.write_text("# It's `--here`\n```\n# Code\n```\n[a](#its---here) [`b`](a.md#code) ![c](c.png)\n")
    assert list(broken_links(page)) == ['a.md#code', 'c.png']


def test_paths_of_the_checkout_exist():
    pattern = r'(?<![\w/.-])(?:tests|tools|benchmarks|configs)/[\w/.]*\w'
    assert [
        (p.name, path) for p in PAGES for path in re.findall(pattern, read(p)) if not (ROOT / path).exists()
    ] == []


def test_python_names_exist():
    for page in PAGES:
        text = read(page)
        names = re.findall(r'(?<![\w/])imoe(?:\.\w+)+', text)
        for module, imported in re.findall(r'from (imoe[\w.]*) import ([\w, ]+)', text):
            names += [f'{module}.{name}' for name in imported.split(', ')]
        for name in set(names):
            assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize('index', [ROOT / 'README.md', DOCS / 'README.md'], ids=['readme', 'index'])
def test_every_page_is_listed(index):
    listed = {index.parent / link.partition('#')[0] for link in links(read(index))}
    assert set(DOCS.rglob('*.md')) - listed - {index} == set()


def test_each_tutorial_leads_to_the_next():
    order = [DOCS / link for link in links(read('README.md')) if link.startswith('tutorials/')]
    for page, following in zip(order, [*order[1:], DOCS / 'README.md'], strict=True):
        ending = read(page).rpartition('\nNext: ')[2]
        assert (page.parent / links(ending)[0].partition('#')[0]).resolve() == following.resolve(), page
