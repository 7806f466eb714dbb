"""Write a checkpoint's weights as one safetensors file, or as a Hugging Face folder."""

import argparse

from imoe.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'checkpoint', metavar='CHECKPOINT', help='a checkpoint of any layout, or a work directory'
    )
    parser.add_argument('output', metavar='OUTPUT', help='a name ending in .safetensors, or else a folder')
    parser.add_argument('--ema', action='store_true', help="export EMAHook's average of the weights")
    parser.add_argument('--max-shard-size', metavar='SIZE', help="of a folder's weight files (5GB)")


def run(args: argparse.Namespace) -> None:
    from imoe.builder import load_model
    from imoe.builder.testing import averaged_weights, saved_tokenizer
    from imoe.checkpoint import export_weights
    from imoe.data import load_tokenizer

    if args.output.endswith('.safetensors'):
        if args.max_shard_size:
            raise UserError('--max-shard-size applies to a folder, not to a single file.')
        export_weights(args.checkpoint, args.output, averaged_weights(args.checkpoint) if args.ema else {})
    else:
        model = load_model(args.checkpoint, ema=args.ema)
        save = getattr(model, 'save_pretrained', None)
        if save is None:
            raise UserError(
                f'{type(model).__name__} has no Hugging Face format. Export to a .safetensors file.'
            )
        tokenizer = load_tokenizer(name) if (name := saved_tokenizer(args.checkpoint)) else None
        save(
            args.output,
            args.max_shard_size or '5GB',
            **{'eos_token_id': tokenizer.eos_id} if tokenizer else {},
        )
        if tokenizer:
            tokenizer.save(args.output)
    print(f'Wrote {args.output}.')
