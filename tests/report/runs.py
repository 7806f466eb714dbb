"""Work directories written by hand, and a page taken apart."""

import base64
import io
import json
from html.parser import HTMLParser

from PIL import Image

from imoe.cli import main


def write_run(folder, metrics, timing=(), experts=(), config='', log=''):
    folder.mkdir(parents=True, exist_ok=True)
    files = dict(
        metrics=[dict(mode='train') | line for line in metrics],
        timing=timing,
        experts=[dict(format_version=1) | line for line in experts],
    )
    for name, lines in files.items():
        if lines:
            (folder / f'{name}.jsonl').write_text(''.join(json.dumps(line) + '\n' for line in lines))
    (folder / 'config.py').write_text(config, encoding='utf-8')
    (folder / 'train.log').write_text(''.join(f'2026-01-01 00:00:00 {line}\n' for line in log.splitlines()))
    return folder


class ParsedPage(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source = source
        self.tags, self.texts = [], []
        self.feed(self.source)
        self.text = '|'.join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip() and self.lasttag != 'style':
            self.texts.append(data.strip())

    def images(self, alt):
        urls = [found['src'] for tag, found in self.tags if tag == 'img' and found['alt'].startswith(alt)]
        return [
            Image.open(io.BytesIO(base64.b64decode(url.partition(',')[2]))).convert('RGB') for url in urls
        ]


class Page(ParsedPage):
    """What ``imoe report`` writes on some runs."""

    def __init__(self, *work_dirs):
        assert main(['report', *map(str, work_dirs)]) == 0
        super().__init__((work_dirs[0] / 'report.html').read_text(encoding='utf-8'))
