"""Write one HTML page on some runs: what is wrong, their curves, and what their experts do."""

import argparse
from pathlib import Path

from imoe.errors import RunError, UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('work_dirs', metavar='WORK_DIR', nargs='+', help='of a run that may still be going')
    parser.add_argument('-o', '--output', metavar='FILE', help='by default report.html in the first WORK_DIR')


def run(args: argparse.Namespace) -> None:
    folders = [Path(folder).expanduser() for folder in args.work_dirs]
    output = Path(args.output).expanduser() if args.output else folders[0] / 'report.html'
    if output.suffix.lower() not in ('.html', '.htm'):  # A slip must not overwrite a run's records.
        raise UserError(f'--output: found {output}, expected a name ending in .html.')
    from imoe.report.page import render
    from imoe.storage import atomic_write

    page = render(folders)
    try:
        with atomic_write(output) as partial:
            partial.write_text(page, encoding='utf-8', errors='backslashreplace')
    except RunError as error:
        raise UserError(f'{error} Choose another file with -o.') from None
    print(f'Wrote {output}.')
