"""Write a checkpoint's weights as one safetensors file, or as a Hugging Face folder."""

import argparse
import functools
import inspect
import re
from pathlib import Path

from imoe.cli.trained import add_model_arguments, using_model
from imoe.errors import ConfigError, UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'checkpoint', metavar='CHECKPOINT', help='a checkpoint of any layout, or a work directory'
    )
    parser.add_argument('output', metavar='OUTPUT', help='a name ending in .safetensors, or else a folder')
    add_model_arguments(parser, device=False)
    parser.add_argument('--fold', action='store_true', help='merge conditional experts into a dense model')
    parser.add_argument('--task', metavar='NAME', help='the one to fold, of a model with several')
    parser.add_argument('--average-experts', action='store_true', help='for a format that has no experts')
    parser.add_argument('--max-shard-size', metavar='SIZE', help="of a folder's weight files (5GB)")


def run(args: argparse.Namespace) -> None:
    if args.task and not args.fold:
        raise UserError('--task says what --fold keeps, and has no effect without it.')
    is_file = args.output.endswith('.safetensors')
    if args.fold and not is_file:
        raise UserError(
            f'--fold writes one file: found {args.output}, expected a name ending in .safetensors.'
        )
    with using_model(args):
        if is_file:
            _export_file(args)
        else:
            _check_folder(Path(args.output), args.max_shard_size)
            _export_folder(args)
    print(f'Wrote {args.output}.')


def _export_file(args: argparse.Namespace) -> None:
    if args.max_shard_size or args.average_experts:
        option = '--max-shard-size' if args.max_shard_size else '--average-experts'
        raise UserError(f'{option} applies to a folder, not to a single file.')
    from imoe.builder.trained import averaged_weights, model_for_base
    from imoe.checkpoint import export_weights

    if args.fold:
        _export_folded(args)
    else:
        averages = averaged_weights(args.checkpoint) if args.ema else {}
        try:
            model = model_for_base(args.checkpoint)
        except ConfigError:  # It has a part of the user's own. A base under imoe's names needs no model.
            model = None
        export_weights(args.checkpoint, args.output, averages, model)


def _export_folded(args: argparse.Namespace) -> None:
    from imoe.builder.trained import load_model, saved_config
    from imoe.checkpoint.standalone import save_standalone
    from imoe.models import UniPerceiver

    model = load_model(args.checkpoint, ema=args.ema)
    if not isinstance(model, UniPerceiver):
        raise UserError(f'--fold: {args.checkpoint} holds a {type(model).__name__}, not a UniPerceiver.')
    if args.task is None and len(model.tasks) > 1:
        raise UserError(f'--fold keeps one task. Choose it with --task: {", ".join(model.tasks)}.')
    dense, config = model.fold(args.task), saved_config(args.checkpoint)
    config['model'] |= {key: dense.arguments[key] for key in ('moe', 'tasks', 'target_layers')}
    save_standalone(dense, config, args.output)


def _check_folder(folder: Path, max_shard_size: str | None) -> None:
    from imoe.checkpoint.folder import find

    if max_shard_size and not re.fullmatch(r'\d+(\.\d+)? ?[KMGT]B', max_shard_size, re.IGNORECASE):
        raise UserError(f'--max-shard-size: found {max_shard_size!r}, expected a size such as 500MB or 5GB.')
    if folder.is_file() or folder.suffix in ('.pt', '.pth', '.bin', '.ckpt', '.safetensor'):
        raise UserError(f'Cannot export to {folder}: give a folder, or a name ending in .safetensors.')
    if find(folder):  # Commands that are given this folder would read the export from then on.
        raise UserError(f'Cannot export to {folder}: it holds a checkpoint. Give a folder of its own.')
    config = folder / 'config.json'
    if (
        config.is_file()
        and b'model_type' not in config.read_bytes()
        and not any(folder.glob('model*.safetensors'))
    ):
        raise UserError(f"Cannot export to {folder}: that would overwrite {config}, which is not a model's.")


def _export_folder(args: argparse.Namespace) -> None:
    from imoe.arguments import under_key
    from imoe.builder.trained import load_model, saved_tokenizer
    from imoe.data import load_tokenizer
    from imoe.pretrained.folders import replacing_export

    model = load_model(args.checkpoint, ema=args.ema)
    save = getattr(model, 'save_pretrained', None)
    if save is None:
        raise UserError(f'{type(model).__name__} has no Hugging Face format. Export to a .safetensors file.')
    if args.average_experts:
        if 'average_experts' not in inspect.signature(save).parameters:
            raise UserError(f'--average-experts does not apply to a {type(model).__name__}.')
        save = functools.partial(save, average_experts=True)
    name = saved_tokenizer(args.checkpoint)
    with under_key('train_data.dataset.tokenizer'):
        tokenizer = load_tokenizer(name) if name else None
    special_tokens = {'eos_token_id': tokenizer.eos_id} if tokenizer else {}
    with replacing_export(Path(args.output)) as new:  # The tokenizer must change with the weights.
        save(str(new), args.max_shard_size or '5GB', **special_tokens)
        if tokenizer:
            tokenizer.save(new)
