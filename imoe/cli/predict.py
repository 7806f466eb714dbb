"""Label or caption images and videos, or rank texts against them."""

import argparse
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from imoe.cli.reporting import report
from imoe.errors import ConfigError, UserError

if TYPE_CHECKING:
    from torch import Tensor

    from imoe.data.vision import Media
    from imoe.models import UniPerceiver
    from imoe.models.uni_perceiver import Task

logger = logging.getLogger('imoe')

Predictor = Callable[['Tensor'], dict[str, Any]]  # From a batch of one file to the fields of --json.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('model', metavar='MODEL', help='a checkpoint, a work directory or a folded export')
    parser.add_argument('files', metavar='FILE', nargs='+', help='of the kind that the model was trained on')
    parser.add_argument('--task', metavar='NAME', help="which of the model's tasks to run")
    names = parser.add_mutually_exclusive_group()
    names.add_argument('--classes', nargs='+', metavar='NAME', help='instead of the trained class names')
    names.add_argument('--classes-file', metavar='PATH', help='the same from a file, one name a line')
    names.add_argument('--texts', nargs='+', metavar='TEXT', help='rank these against each file')
    names.add_argument('--texts-file', metavar='PATH', help='the same from a file, one text a line')
    parser.add_argument('--top-k', type=int, metavar='K', help='how many classes or texts to show (5)')
    parser.add_argument('--json', action='store_true', help='print one JSON object for each file')
    parser.add_argument('--ema', action='store_true', help="use EMAHook's average of the weights")
    parser.add_argument('--device', default='auto', help='cpu, cuda or auto (auto)')


def run(args: argparse.Namespace) -> int:
    if args.top_k is not None and args.top_k < 1:
        raise UserError(f'--top-k: found {args.top_k}, expected an integer of 1 or more.')
    if missing := [file for file in args.files if not Path(file).is_file()]:
        raise UserError(f'There is no file {missing[0]}.')
    import torch

    from imoe.builder import load_model
    from imoe.data.vision.media import Unreadable
    from imoe.seeding import seed_all

    try:
        model = load_model(args.model, ema=args.ema, device=args.device)
    except ConfigError as error:
        if error.key.startswith('model.tasks.') and error.key.endswith('.type'):
            raise UserError(
                f'{args.model}: {error.key} is not built in, and a checkpoint runs no code. '
                'In Python, import the module that registers it and call imoe.builder.load_model.'
            ) from None
        raise ConfigError('--device' if error.key == 'model_device' else error.key, error.problem) from None
    predict, task = _predictor(model, args)
    dataset, status = _dataset(args.model, task), 0
    for file in args.files:
        try:
            seed_all('predict')
            pixels = dataset.prepare(file)
        except Unreadable as error:  # The other files still get their answer.
            report(str(error))
            status = 2
            continue
        with torch.no_grad():
            answer = predict(pixels[None].to(next(model.parameters()).device))
        if args.json:
            print(json.dumps({'file': file, **answer}))
        elif 'caption' in answer:
            print(f'{file}\n  {answer["caption"]}')
        else:
            print(file, *(f'  {p:6.1%}  {name}' for name, p in zip(*answer.values(), strict=True)), sep='\n')
    return status


def _predictor(model: Any, args: argparse.Namespace) -> tuple[Predictor, str | None]:
    """What the options ask of the model, and the task that answers."""
    from imoe.arguments import under_key
    from imoe.data import read_class_names
    from imoe.data.lines import read_lines
    from imoe.models import UniPerceiver, ViTClassifier
    from imoe.models.uni_perceiver import Captioning, Classification

    if isinstance(model, ViTClassifier):
        if args.classes or args.classes_file or args.texts or args.texts_file or args.task:
            raise UserError(f'{args.model} holds a ViTClassifier, whose classes are fixed by its training.')
        names = model.class_names or [str(index) for index in range(model.num_classes)]
        return _ranking(lambda x: model(pixels=x).predictions['logits'], 'classes', names, args), None
    if not isinstance(model, UniPerceiver):
        raise UserError(f'{args.model} holds a {type(model).__name__}, which labels no images or videos.')
    task = _task(model, args)
    if args.texts or args.texts_file:
        with under_key('--texts-file'):
            texts = args.texts or [line.strip() for line in read_lines(args.texts_file) if line.strip()]
        return _ranking(lambda x: model.rank(x, texts, task.name), 'texts', texts, args), task.name
    if isinstance(task, Captioning):
        if args.top_k:
            raise UserError(f'--top-k does not apply to the task {task.name!r}, which writes one caption.')
        return lambda x: {'caption': model.caption(x, task.name)[0]}, task.name
    assert isinstance(task, Classification)
    if (args.classes or args.classes_file) and (model.prompts.settings.fc or model.prompts.settings.labels):
        raise UserError(f'{args.model} has prompts for each of its trained classes, and can score no others.')
    if args.classes:
        with under_key('--classes'):
            task.set_classes(model, args.classes)
    elif args.classes_file:
        with under_key('--classes-file'):
            task.set_classes(model, read_class_names(args.classes_file, model.vocabulary.tokenizer))

    def logits(pixels: 'Tensor') -> 'Tensor':
        return model(pixels=pixels, task=task.name).predictions['logits']

    return _ranking(logits, 'classes', task.classes.names, args), task.name


def _task(model: 'UniPerceiver', args: argparse.Namespace) -> 'Task':
    """The one that ``--task`` names, or else the only one that suits the other options."""
    from imoe.models.uni_perceiver import Captioning, Classification, Retrieval

    choices: list[tuple[type, ...]] = [(Classification, Captioning)]
    wanted = 'a Classification or Captioning task. A Retrieval task needs --texts'
    if args.texts or args.texts_file:
        choices, wanted = [(Retrieval,), (Classification,)], 'a Retrieval or Classification task for --texts'
    elif args.classes or args.classes_file:
        choices, wanted = [(Classification,)], 'a Classification task for --classes'
    tasks = [model.task(name) for name in ([args.task] if args.task else model.tasks)]
    for kinds in choices:
        if len(found := [task for task in tasks if isinstance(task, kinds)]) == 1:
            return found[0]
        if found:
            raise UserError(f'Choose a task with --task: {_listed(found)}.')
    raise UserError(f'{args.model}: found {_listed(tasks)}, expected {wanted}.')


def _listed(tasks: list['Task']) -> str:
    return ', '.join(f'{task.name} ({type(task).__name__})' for task in tasks)


def _ranking(
    logits: Callable[['Tensor'], 'Tensor'], key: str, names: list[str], args: argparse.Namespace
) -> Predictor:
    if len(names) < 2:
        found = (
            f'only the {"class" if key == "classes" else "text"} {names[0]!r:.80}' if names else 'no texts'
        )
        raise UserError(f'Found {found}, expected two or more to choose from.')

    def predict(pixels: 'Tensor') -> dict[str, Any]:
        best = logits(pixels)[0].softmax(-1).topk(min(args.top_k or 5, len(names)))
        return {key: [names[index] for index in best.indices.tolist()], 'probabilities': best.values.tolist()}

    return predict


def _dataset(path: str, task: str | None) -> 'Media':
    """What prepares a file as the run's evaluation did. None of the run's data is read."""
    from imoe.builder.testing import saved_config
    from imoe.registry import DATASETS

    config = saved_config(path)
    for key in 'test_data', 'val_data', 'train_data':
        data = config.get(key) or {}
        if section := data.get('dataset') or ((data.get('tasks') or {}).get(task) or {}).get('dataset'):
            break
    else:
        raise UserError(f'{path} had no data for the task {task!r}, so nothing says how to prepare a file.')
    cls = DATASETS.get(section['type'])
    if not hasattr(cls, 'without_data'):
        raise UserError(f'{path} was trained on a {section["type"]}, which is not a built-in set of files.')
    if key == 'train_data':
        logger.warning('The run had no val_data for this, so files go through its training transforms.')
    return cls.without_data(section)
