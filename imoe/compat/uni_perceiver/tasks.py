"""An entry of ``TASKS``, as a task of the model and as its data."""

import os
import re
from typing import Any, NamedTuple

from torch import nn

from imoe.compat.tree import without_defaults
from imoe.compat.uni_perceiver.datasets import Section, Split, dataset, glue, mixing
from imoe.compat.uni_perceiver.network import HUB_TOKENIZER, MERGES
from imoe.compat.uni_perceiver.scope import Scope
from imoe.compat.uni_perceiver.table import TEMPERATURES
from imoe.data import read_class_names

_TYPES = {
    'image_classification': 'Classification',
    'video_classification': 'Classification',
    'image_retrieval': 'Retrieval',
    'video_retrieval': 'Retrieval',
    'image_caption': 'Captioning',
    'video_caption': 'Captioning',
    'text_mlm': 'MaskedLM',
    'text_classification': 'Cloze',
}
_LOSSES = ('CrossEntropy', 'LabelSmoothingCrossEntropy', 'SoftTargetCrossEntropy')
_SPLITS: tuple[Split, ...] = ('TRAIN', 'VAL', 'TEST')
_FILE = 'SHARED_TARGETS_CFG.FILE_PATH'


class Task(NamedTuple):
    """``settings`` go under ``model.tasks``, and ``data`` has a data section for each split."""

    scope: Scope
    name: str
    settings: Section
    data: dict[Split, Section]


def task_type(task: Scope) -> str:
    kind = task['DATASETS.TASK_TYPE']
    if kind not in _TYPES:
        lacks = 'imoe has no VQA' if kind == 'vqa' else f'imoe has {", ".join(_TYPES)}'
        task.refuse('DATASETS.TASK_TYPE', lacks)
    return _TYPES[kind]


def translate_task(task: Scope, tokenizer: str, together: bool) -> Task:
    """``together`` says that all processes are always on the same task."""
    kind = task_type(task)
    splits = [split for split in _SPLITS if task[f'DATASETS.{split}']]
    if not splits:
        task.refuse('DATASETS.TRAIN', 'a task needs a TRAIN, VAL or TEST dataset')
    datasets = {split: dataset(task, split) for split in splits}
    trained = 'TRAIN' in splits
    settings: Section = dict(type=kind, temperature=_temperature(task))
    target_set = None if kind == 'Retrieval' else _target_set(task, kind)
    if kind == 'Classification':
        path = task.locate(task.keys[f'{target_set}.{_FILE}'])
        for section in datasets.values():
            section['class_names'] = dict(path=path, tokenizer=tokenizer)
        if trained and together:
            settings['split_targets'] = task.keys[f'{target_set}.SHARED_TARGETS_CFG.DISTRIBUTED'] or None
        if trained and (mixup := mixing(task)):
            datasets['TRAIN']['mixup'] = mixup
    else:
        settings |= _text_settings(task, kind, f'{target_set}.{_FILE}', tokenizer)
    if kind == 'Retrieval' and trained:
        settings['gather'] = _gathers(task, together) or None
    if trained:
        settings |= _loss(task, 'mixup' in datasets['TRAIN'])
        split = target_set and task.keys.peek(f'{target_set}.SHARED_TARGETS_CFG.DISTRIBUTED')
        if split and not settings.get('split_targets'):
            task.differ('DISTRIBUTED sets are not sharded: the same result, for more time and memory.')
    data = {split: dict(dataset=datasets[split], **_loading(task, kind, split)) for split in splits}
    return Task(task, _name(task), without_defaults(settings, label_smoothing=0, loss_weight=1), data)


def _name(task: Scope) -> str:
    """The name becomes part of parameter names, so it must be a plain word that no module has."""
    name = re.sub(r'\W', '_', task['NAME'], flags=re.ASCII)
    if not name.isidentifier() or hasattr(nn.ParameterDict(), name) or name == 'loss':
        name = f'task_{name}'
    if name != task['NAME']:
        task.differ(f'The task {task["NAME"]} is called {name}.')
    return name


def _temperature(task: Scope) -> str:
    names = {f'logit_scale_{name}': name for name in TEMPERATURES}
    name = task.given_or('MODEL.TEMP_NAME', 'logit_scale_downstream')
    if name not in names:
        task.refuse('MODEL.TEMP_NAME', f'expected logit_scale_ and one of {", ".join(TEMPERATURES)}')
    return names[name]


def _target_set(task: Scope, kind: str) -> str:
    """The key of the task's entry in ``SHARED_TARGETS``."""
    entries = {task.keys.peek(f'{key}.NAME'): key for key in task.keys.children('SHARED_TARGETS')}
    names = task['DATASETS.TARGET_SET']
    if len(names) != 1 or names[0] not in entries:
        found = ', '.join(f'{key}.NAME is {name}' for name, key in entries.items()) or 'there is none'
        task.refuse('DATASETS.TARGET_SET', f'it must name one set of SHARED_TARGETS, where {found}')
    key = entries[names[0]]
    vocabulary = task.keys[f'{key}.NAME'] == 'Vocab_Word'
    if vocabulary != (kind in ('Captioning', 'MaskedLM')):
        task.refuse('DATASETS.TARGET_SET', 'captioning and masked LM, and no others, use Vocab_Word')
    if vocabulary:
        task.keys.ignore(f'{key}.{_FILE}', 'the candidates are made from the vocabulary itself')
    return key


def _text_settings(task: Scope, kind: str, file_key: str, tokenizer: str) -> Section:
    most = task.keys['MODEL.TOKEN_EMBED.POSITION_MAX_LEN']
    length = task['MODEL.MAX_SEQ_LEN']
    if not 2 <= length <= most:
        task.refuse('MODEL.MAX_SEQ_LEN', f'expected from 2 to MODEL.TOKEN_EMBED.POSITION_MAX_LEN ({most})')
    settings: Section = dict(max_length=length)
    if kind == 'Cloze':
        settings |= dict(template=glue(task).template, words=_label_words(task, file_key, tokenizer))
    if kind == 'Captioning':
        steps = task['MODEL.EVAL_MAX_SEQ_LEN']
        search = dict(
            max_steps=steps if 'MODEL.EVAL_MAX_SEQ_LEN' in task else min(steps, most),
            beam_size=task['DECODE_STRATEGY.BEAM_SIZE'],
            length_penalty=task['DECODE_STRATEGY.LEN_PENALTY'],
        )
        settings |= without_defaults(search, beam_size=2, length_penalty=0)
    return settings


def _label_words(task: Scope, file_key: str, tokenizer: str) -> list[str]:
    path = task.locate(task.keys[file_key])
    usual = list(glue(task).words)
    listed = ', '.join(usual)
    if not os.path.isfile(os.path.expanduser(path)):
        task.assume(f"{path} is not here, so the label words are the original's: {listed}.")
    elif tokenizer == HUB_TOKENIZER:
        task.warn(f'{path} can be read only with {MERGES} at hand, so the label words are {listed}.')
    else:
        words = read_class_names(path, tokenizer)
        if len(words) != len(usual):
            task.keys.refuse(file_key, f'it has {len(words)} words, and the task has {len(usual)} labels')
        return words
    task.keys.ignore(file_key, "it was not read, and the original's label words stand in")
    return usual


def _gathers(task: Scope, together: bool) -> bool:
    alone = len(task.keys.children('TASKS')) == 1
    allowed = alone or (together and task.keys['MODEL.FEATURE_GATHER_FORCE'])
    gathers = allowed and task.keys['MODEL.FEATURE_GATHER']
    if gathers:
        task.differ('All-gathered features keep their whole gradient; on W ranks the original keeps 1/W.')
    return gathers


def _loss(task: Scope, mixed: bool) -> Section:
    names = [name for name in task['LOSSES.NAMES'] if name != 'Accuracy']
    if len(names) != 1 or names[0] not in _LOSSES:
        task.refuse('LOSSES.NAMES', f'expected one of {", ".join(_LOSSES)}, with or without Accuracy')
    if mixed != (names[0] == 'SoftTargetCrossEntropy'):
        switches = ' or '.join(task.key(f'DATALOADER.{name}') for name in ('MIXUP', 'CUTMIX'))
        task.refuse('LOSSES.NAMES', f'SoftTargetCrossEntropy is needed exactly when {switches} is above 0')
    if 'Accuracy' in task['LOSSES.NAMES']:
        task.differ('The logged loss does not include the accuracy, which the original adds to it.')
    smoothing = 0.0
    if names[0] != 'CrossEntropy':
        smoothing = task['DATALOADER.MIXUP_LABEL_SMOOTHING' if mixed else 'LOSSES.LABELSMOOTHING']
    weight = task['LOSSES.LOSS_WEIGHT']
    if isinstance(weight, int) and weight != 1:
        task.differ(
            f'{task.key("LOSSES.LOSS_WEIGHT")} counts as {weight}; the original reads any integer as 1.'
        )
    return dict(label_smoothing=smoothing, loss_weight=weight)


def _loading(task: Scope, kind: str, split: Split) -> Section:
    if split == 'TRAIN':
        return dict(batch_size=task['DATALOADER.TRAIN_BATCH_SIZE'])
    if task.given_or('INFERENCE.GENERATION_MODE', kind == 'Captioning') != (kind == 'Captioning'):
        task.refuse('INFERENCE.GENERATION_MODE', 'captioning, and nothing else, is evaluated by beam search')
    section = dict(
        batch_size=task['DATALOADER.TEST_BATCH_SIZE'],
        num_workers=task['DATALOADER.NUM_WORKERS'],
        metrics=_metrics(task, kind),
    )
    return without_defaults(section, num_workers=0)


def _metrics(task: Scope, kind: str) -> list[dict[str, Any]]:
    if kind == 'Captioning':
        task.differ("Captions get BLEU and CIDEr on imoe's own word split; no METEOR, ROUGE-L or SPICE.")
        return [dict(type='Bleu'), dict(type='Cider')]
    if kind == 'Cloze':
        return [dict(type=name) for name in ('Accuracy', glue(task).metric) if name]
    task.differ('Accuracy and recall are fractions from 0 to 1, where the original prints percentages.')
    if task['DATASETS.TASK_TYPE'] == 'image_classification':
        return [dict(type='Accuracy', top_k=[1, 5])]
    return [dict(type='Recall' if kind == 'Retrieval' else 'Accuracy')]
