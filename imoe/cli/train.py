"""Train from a config."""

import argparse
import os

from imoe.cli.options import add_config_arguments, naming_origins, plan_config, read_config
from imoe.cli.ranks import is_first_rank
from imoe.errors import UserError
from imoe.limits import MOST_RANKS
from imoe.logs import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        '--work-dir', metavar='DIR', help='for logs and checkpoints (work_dirs/<config name>)'
    )
    parser.add_argument(
        '--resume',
        nargs='?',
        const=True,
        default=False,
        metavar='CHECKPOINT',
        help='continue from CHECKPOINT, or from the newest whole one in the work directory if there is any',
    )
    parser.add_argument('--load-from', metavar='WEIGHTS', help='start from these weights')
    parser.add_argument('--seed', type=int, metavar='N', help='of the weights, the data order and dropout')
    parser.add_argument(
        '--dry-run', action='store_true', help='check the config and print the plan, without data'
    )
    parser.add_argument('--world-size', type=int, metavar='N', help='the ranks that --dry-run plans for')


def run(args: argparse.Namespace) -> int:
    if args.world_size is not None and not (args.dry_run and 0 < args.world_size <= MOST_RANKS):
        raise UserError(
            f'--world-size takes 1 or more, up to {MOST_RANKS:,}, with --dry-run. '
            '`imoe launch` starts real ranks.'
        )
    read = plan_config if args.dry_run else read_config
    config, foreign = read(args, work_dir=args.work_dir, seed=args.seed)
    if args.load_from and isinstance(config.get('load_from'), dict):
        config.load_from.path = args.load_from  # Its allow_missing and strict still apply.
    elif args.load_from:
        config.load_from = args.load_from
    if foreign and (args.load_from or isinstance(args.resume, str)):
        foreign.translation.report.settle(['load_from'])
    if args.dry_run:
        from imoe.builder.plan import describe_run

        if is_first_rank():
            with naming_origins(foreign):
                plan = describe_run(config, args.world_size or int(os.environ.get('WORLD_SIZE', 0)))
            print(foreign.around(plan) if foreign else plan)
        return 0
    from imoe.builder import build_runner

    if foreign:
        foreign.translation.report.warn()
    with naming_origins(foreign):
        runner = build_runner(config, args.resume)
    if foreign and is_first_rank() and runner.iter < runner.total_iters:  # A finished run keeps its record.
        logger.info(foreign.save(runner.work_dir))
    runner.train()
    # The shell's convention, so that `train && next step` does not go on after half a run.
    return 128 + runner.stop_signal if runner.stop_signal and runner.iter < runner.total_iters else 0
