"""Label images or videos with a trained model."""

import argparse
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from imoe.cli.reporting import report
from imoe.errors import ConfigError, UserError

if TYPE_CHECKING:
    from imoe.data.vision import LabelledMedia

logger = logging.getLogger('imoe')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('model', metavar='MODEL', help='a checkpoint, a work directory or a folded export')
    parser.add_argument('files', metavar='FILE', nargs='+', help='of the kind that the model was trained on')
    names = parser.add_mutually_exclusive_group()
    names.add_argument('--classes', nargs='+', metavar='NAME', help='instead of the trained class names')
    names.add_argument('--classes-file', metavar='PATH', help='the same from a file, one name a line')
    parser.add_argument('--top-k', type=int, default=5, metavar='K', help='how many classes to show (5)')
    parser.add_argument('--json', action='store_true', help='print one JSON object for each file')
    parser.add_argument('--ema', action='store_true', help="use EMAHook's average of the weights")
    parser.add_argument('--device', default='auto', help='cpu, cuda or auto (auto)')


def run(args: argparse.Namespace) -> int:
    if args.top_k < 1:
        raise UserError(f'--top-k: found {args.top_k}, expected an integer of 1 or more.')
    if missing := [file for file in args.files if not Path(file).is_file()]:
        raise UserError(f'There is no file {missing[0]}.')
    import torch

    from imoe.data.vision.media import Unreadable
    from imoe.seeding import seed_all

    model, names = _load(args)
    dataset, status = _dataset(args.model), 0
    for file in args.files:
        try:
            seed_all('predict')
            pixels = dataset.prepare(file)
        except Unreadable as error:  # The other files are still labelled.
            report(str(error))
            status = 2
            continue
        with torch.no_grad():
            logits = model(pixels=pixels[None].to(next(model.parameters()).device)).predictions['logits'][0]
        best = logits.softmax(-1).topk(min(args.top_k, len(names)))
        classes = [names[index] for index in best.indices.tolist()]
        if args.json:
            print(json.dumps({'file': file, 'classes': classes, 'probabilities': best.values.tolist()}))
        else:
            rows = [
                f'  {share:6.1%}  {name}' for name, share in zip(classes, best.values.tolist(), strict=True)
            ]
            print(file, *rows, sep='\n')
    return status


def _load(args: argparse.Namespace) -> tuple[Any, list[str]]:
    """The model, and the names that its logits stand for."""
    from imoe.arguments import under_key
    from imoe.builder import load_model
    from imoe.data import read_class_names
    from imoe.models import UniPerceiver, ViTClassifier
    from imoe.models.uni_perceiver import Classification

    try:
        model = load_model(args.model, ema=args.ema, device=args.device)
    except ConfigError as error:
        raise ConfigError('--device' if error.key == 'model_device' else error.key, error.problem) from None
    if isinstance(model, ViTClassifier):
        if args.classes or args.classes_file:
            raise UserError(f'{args.model} holds a ViTClassifier, whose classes are fixed by its training.')
        return model, model.class_names or [str(index) for index in range(model.num_classes)]
    if not (isinstance(model, UniPerceiver) and isinstance(task := model.task(), Classification)):
        raise UserError(f'{args.model} holds a {type(model).__name__}, which labels no images or videos.')
    if args.classes:
        with under_key('--classes'):
            task.set_classes(model, args.classes)
    elif args.classes_file:
        with under_key('--classes-file'):
            task.set_classes(model, read_class_names(args.classes_file, model.vocabulary.tokenizer))
    if len(names := task.classes.names) == 1:
        raise UserError(f'Found only the class {names[0]!r:.80}, expected two or more to choose from.')
    return model, names


def _dataset(path: str) -> 'LabelledMedia':
    """What prepares a file as the run's evaluation did. None of the run's data is read."""
    from imoe.builder.testing import saved_config
    from imoe.registry import DATASETS

    config = saved_config(path)
    key = next(key for key in ('test_data', 'val_data', 'train_data') if config.get(key))
    section = config[key]['dataset']
    cls = DATASETS.get(section['type'])
    if not hasattr(cls, 'without_data'):
        raise UserError(f'{path} was trained on a {section["type"]}, which is not a built-in set of files.')
    if key == 'train_data':
        logger.warning('The run had no val_data, so files go through its training transforms.')
    return cls.without_data(section)
