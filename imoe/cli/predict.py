"""Label or caption images and videos, or rank texts against them."""

import argparse
import json
from pathlib import Path
from typing import Any

from imoe.cli.ranks import print_error
from imoe.cli.trained import add_model_arguments, naming_flags, using_model
from imoe.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'model',
        metavar='MODEL',
        help='a checkpoint, work directory, folded export, Hugging Face folder or hub:NAME',
    )
    parser.add_argument(
        'files',
        metavar='FILE',
        nargs='+',
        help='of the kind that the model was trained on, or a folder of such',
    )
    parser.add_argument('--task', metavar='NAME', help="which of the model's tasks to run")
    names = parser.add_mutually_exclusive_group()
    names.add_argument(
        '--classes', nargs='+', action='extend', metavar='NAME', help='instead of the trained class names'
    )
    names.add_argument('--classes-file', metavar='PATH', help='the same from a file, one name a line')
    names.add_argument(
        '--texts', nargs='+', action='extend', metavar='TEXT', help='rank these against each file'
    )
    names.add_argument('--texts-file', metavar='PATH', help='the same from a file, one text a line')
    parser.add_argument('--top-k', type=int, metavar='K', help='how many classes or texts to show (5)')
    parser.add_argument('--json', action='store_true', help='print one JSON object for each file')
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.top_k is not None and args.top_k < 1:
        raise UserError(f'--top-k: found {args.top_k}, expected an integer of 1 or more.')
    if missing := [file for file in args.files if not Path(file).exists()]:
        raise UserError(f'There is no file or folder {missing[0]}.')
    from imoe.api import Predictor

    names = dict(classes=args.classes or args.classes_file, texts=args.texts or args.texts_file)
    status = 0
    with using_model(args), naming_flags(args):
        predictor = Predictor(args.model, ema=args.ema, device=args.device)
        for answer in predictor.predict_each(args.files, task=args.task, top_k=args.top_k, **names):
            if 'error' in answer:  # The other files still get their answer.
                print_error(answer['error'])
                status = 2
            else:
                print(json.dumps(answer) if args.json else _for_people(**answer))
    return status


def _for_people(file: str, **answer: Any) -> str:
    if 'caption' in answer:
        return f'{file}\n  {answer["caption"]}'
    return '\n'.join([file, *(f'  {p:6.1%}  {name}' for name, p in zip(*answer.values(), strict=True))])
