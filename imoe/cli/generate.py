"""Continue a prompt with a trained language model."""

import argparse
import sys
from pathlib import Path

from imoe.errors import ConfigError, UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'model', metavar='MODEL', help='a checkpoint, work directory or Hugging Face Mixtral folder'
    )
    parser.add_argument('--prompt', default='\n', help='the text to continue (a line break)')
    parser.add_argument('--max-new-tokens', type=int, default=200, metavar='N', help='(200)')
    parser.add_argument('--temperature', type=float, default=0.8, help='0 takes the likeliest token (0.8)')
    parser.add_argument('--top-k', type=int, metavar='K', help='draw from the K likeliest tokens')
    parser.add_argument(
        '--top-p', type=float, metavar='P', help='draw from the likeliest tokens that sum to P'
    )
    parser.add_argument('--seed', type=int, default=0, metavar='N', help='(0)')
    parser.add_argument('--tokenizer', help='instead of the one that the model was trained with')
    parser.add_argument('--ema', action='store_true', help="use EMAHook's average of the weights")
    parser.add_argument('--device', default='auto', help='cpu, cuda or auto (auto)')


def run(args: argparse.Namespace) -> None:
    if not 0 <= args.seed < 2**64:
        raise UserError(f'--seed: found {args.seed}, expected an integer from 0 to 2**64 - 1.')
    if args.prompt.encode(errors='ignore').decode() != args.prompt:
        raise UserError('--prompt is not UTF-8 text.')
    if Path(args.model).is_file():
        raise UserError(f'{args.model} is a file. Give a checkpoint, work directory or Hugging Face folder.')
    try:
        text = _continuation(args)
    except ConfigError as error:  # What the library calls top_k, the user knows as --top-k.
        option = error.key.removeprefix('model_')
        if option not in vars(args):
            raise
        raise ConfigError('--' + option.replace('_', '-'), error.problem) from None
    encoding = sys.stdout.encoding or 'utf-8'  # A model may write what the terminal cannot show.
    print(text.encode(encoding, errors='replace').decode(encoding))


def _continuation(args: argparse.Namespace) -> str:
    import torch

    from imoe.arguments import under_key
    from imoe.builder import load_model
    from imoe.builder.testing import saved_tokenizer
    from imoe.builder.world import choose_device
    from imoe.data import load_tokenizer
    from imoe.models import MoELM

    device = choose_device(args.device)
    if (Path(args.model) / 'config.json').is_file():
        if args.ema:
            raise UserError(f'--ema: {args.model} is an export, and holds one set of weights.')
        model, source = MoELM.from_pretrained(args.model).to(device), args.model
    else:
        loaded, source = load_model(args.model, ema=args.ema, device=args.device), saved_tokenizer(args.model)
        if not isinstance(loaded, MoELM):
            raise UserError(f'{args.model} holds a {type(loaded).__name__}, not a language model.')
        model = loaded
    if not (args.tokenizer or source):
        raise UserError(f'--tokenizer is required: the config in {args.model} names none.')
    with under_key('tokenizer'):
        tokenizer = load_tokenizer(args.tokenizer or source)
    if not (prompt := tokenizer.encode(args.prompt)):
        raise UserError('--prompt must hold at least one token.')
    ids = model.generate(
        torch.tensor([prompt], device=device),
        args.max_new_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        generator=torch.Generator(device).manual_seed(args.seed),
        eos_token_id=tokenizer.eos_id,
    )
    return tokenizer.decode(ids[0].tolist())
