"""Draw a config's samples as its model gets them, on one HTML page."""

import argparse

from imoe.cli.options import add_config_arguments, naming_origins, plan_config, write_output
from imoe.cli.report import html_output
from imoe.errors import UserError

MOST_SAMPLES = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument('-o', '--output', metavar='FILE', default='browse.html', help='(browse.html)')
    parser.add_argument('--data', choices=['train', 'val', 'test'], help='show only this data section')
    parser.add_argument('--task', metavar='NAME', help='show only this task')
    parser.add_argument('--count', type=int, default=12, metavar='N', help='samples of each dataset (12)')
    parser.add_argument('--seed', type=int, metavar='N', help="instead of the config's")
    parser.set_defaults(world_size=None)


def run(args: argparse.Namespace) -> None:
    output = html_output(args.output)
    if not 1 <= args.count <= MOST_SAMPLES:
        raise UserError(f'--count: found {args.count}, expected 1 to {MOST_SAMPLES:,}, which is the limit.')
    config, foreign = plan_config(args, seed=args.seed)
    from imoe.builder.browsing import browse

    with naming_origins(foreign):
        page = browse(config, args.config, args.count, args.data and f'{args.data}_data', args.task)
    write_output(output, page)
    print(f'Wrote {output}.')
