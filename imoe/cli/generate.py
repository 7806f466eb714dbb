"""Continue a prompt with a trained language model."""

import argparse
from pathlib import Path

from imoe.cli.flags import Collect
from imoe.cli.trained import add_model_arguments, naming_flags, using_model
from imoe.errors import UserError
from imoe.logs import show_any_character


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'model', metavar='MODEL', help='a checkpoint, work directory, Hugging Face folder or hub:NAME'
    )
    parser.add_argument(
        '--prompt', action=Collect, default='\n', help='the text to continue (a line break); may be repeated'
    )
    parser.add_argument('--max-new-tokens', type=int, default=200, metavar='N', help='(200)')
    parser.add_argument('--temperature', type=float, default=0.8, help='0 takes the likeliest token (0.8)')
    parser.add_argument('--top-k', type=int, metavar='K', help='draw from the K likeliest tokens')
    parser.add_argument(
        '--top-p', type=float, metavar='P', help='draw from the likeliest tokens that sum to P'
    )
    parser.add_argument('--seed', type=int, default=0, metavar='N', help='(0)')
    parser.add_argument('--tokenizer', help='instead of the one that the model was trained with')
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if Path(args.model).is_file():
        raise UserError(f'{args.model} is a file. Give a checkpoint, work directory or Hugging Face folder.')
    from imoe.api import Predictor

    options = {name: getattr(args, name) for name in ('temperature', 'top_k', 'top_p', 'seed', 'tokenizer')}
    prompts = args.prompt if isinstance(args.prompt, list) else [args.prompt]
    show_any_character('replace')
    with using_model(args), naming_flags(args):
        predictor = Predictor(args.model, ema=args.ema, device=args.device)
        texts = [predictor.generate(prompt, args.max_new_tokens, **options) for prompt in prompts]
    print(*texts, sep='\n\n')
