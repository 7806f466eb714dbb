"""Evaluate a checkpoint, and print the result as JSON."""

import argparse
import json
import os

from imoe.cli.options import add_config_arguments, naming_origins, read_config
from imoe.cli.ranks import is_first_rank
from imoe.errors import UserError
from imoe.logs import logger

_OTHER_FORMATS = (
    '.csv',
    '.tsv',
    '.xlsx',
    '.parquet',
    '.pkl',
    '.pickle',
    '.npy',
    '.npz',
    '.pt',
    '.pth',
    '.gz',
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        'checkpoint', metavar='CHECKPOINT', help='a checkpoint, work directory or weights file'
    )
    parser.add_argument('--out', metavar='FILE', help="write each sample's prediction there, as JSON lines")


def run(args: argparse.Namespace) -> None:
    if args.out and os.path.realpath(args.out) in map(os.path.realpath, (args.config, args.checkpoint)):
        raise UserError(f'--out: found {args.out}, which is an input of this command. Name another file.')
    if args.out and args.out.lower().endswith(_OTHER_FORMATS):
        raise UserError(f'--out: found {args.out}, but it writes JSON lines. Give a name ending in .jsonl.')
    config, foreign = read_config(args)
    from imoe.builder import evaluate_checkpoint

    if foreign:  # Not its assumptions, which the checkpoint settles.
        for warning in foreign.translation.report.warnings:
            logger.warning(warning)
    with naming_origins(foreign):
        values = evaluate_checkpoint(config, args.checkpoint, args.out)
    if is_first_rank():
        print(json.dumps({'mode': 'val', **values}))
