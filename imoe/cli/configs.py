"""List the configs that come with imoe, or print one."""

import argparse
import re
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'name', nargs='?', default='', metavar='NAME', help='a config to print, or a folder of them to list'
    )


def run(args: argparse.Namespace) -> None:
    from imoe.config.shipped import bare_name, shipped_configs, shipped_path

    folder = f'{bare_name(args.name).rstrip("/")}/'.lstrip('/')
    listed = {name: path for name, path in shipped_configs().items() if name.startswith(folder)}
    if not listed:
        print(_portable_source(shipped_path(args.name)), end='')
        return
    width = max(map(len, listed))
    for name in sorted(listed, key=lambda name: name.startswith('_base_/')):  # Whole recipes first.
        first_line = listed[name].read_text(encoding='utf-8').partition('\n')[0]
        print(f'{name:<{width}}  {first_line.removeprefix("# ")}')


def _portable_source(path: Path) -> str:
    """The file with its bases given by name, so that a copy of it works in any folder."""
    from imoe.config.shipped import PREFIX, shipped_configs

    names = {file: f"'{PREFIX}{name}.py'" for name, file in shipped_configs().items()}
    source = path.read_text(encoding='utf-8')
    return re.sub(r"'([\w./]+\.py)'", lambda m: names.get((path.parent / m[1]).resolve(), m[0]), source)
