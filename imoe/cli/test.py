"""Evaluate a checkpoint, and print the result as JSON."""

import argparse
import json

from imoe.cli.options import add_config_arguments, naming_origins, read_config
from imoe.cli.ranks import is_first_rank
from imoe.logs import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        'checkpoint', metavar='CHECKPOINT', help='a checkpoint, work directory or weights file'
    )


def run(args: argparse.Namespace) -> None:
    config, foreign = read_config(args)
    from imoe.builder import evaluate_checkpoint

    if foreign:  # Not its assumptions, which the checkpoint settles.
        for warning in foreign.translation.report.warnings:
            logger.warning(warning)
    with naming_origins(foreign):
        values = evaluate_checkpoint(config, args.checkpoint)
    if is_first_rank():
        print(json.dumps({'mode': 'val', **values}))
