"""A fairseq file as a whole, with its data and its runtime."""

import os
from collections.abc import Mapping
from typing import Any

from imoe.compat.fairseq.model import check_is_text, model
from imoe.compat.fairseq.solver import precision, solver
from imoe.compat.fairseq.table import TABLE, TEXT
from imoe.compat.table import Format, Keys
from imoe.compat.tree import without_defaults
from imoe.errors import ConfigError
from imoe.storage.reading import read_text

_ROBERTA_VOCABULARY = 50265
_SAVE_PERIOD = 5000  # For a file that saves only by epoch.
_WORLD = 'distributed_training.distributed_world_size'


def recognizes(raw: Mapping[str, Any]) -> bool:
    """Whether a parsed file is one of fairseq's, for whatever task."""
    sections = (raw.get(name) for name in ('task', 'model', 'criterion', 'optimizer'))
    named = any(isinstance(section, Mapping) and '_name' in section for section in sections)
    return named or bool({'distributed_training', 'optimization', 'common'} & raw.keys())


def translate(keys: Keys, world_size: int) -> dict[str, Any]:
    """The native config that trains as the file does."""
    check_is_text(keys)
    folders = _folders(keys)
    micro_batches = _micro_batches(keys, world_size)
    data = _data(keys, folders, keys['dataset.train_subset'], keys['dataset.batch_size'])
    data['global_batch_size'] = data['batch_size'] * micro_batches
    keys.differ('Batches are reshuffled in each epoch. The original forms them once, sorted by length.')
    config = dict[str, Any](model=model(keys, _vocab_size(keys, folders[0])), train_data=data)
    saving = _saving(keys)
    if not keys['dataset.disable_validation']:
        config |= _validation(keys, folders[0], saving['iter_period'])
    config |= solver(keys) | precision(keys, micro_batches)
    return config | dict(checkpoint_config=saving) | _runtime(keys)


def _folders(keys: Keys) -> list[str]:
    text = keys['task.data']
    folders = [folder.rstrip('/') for folder in ([text] if '://' in text else text.split(':')) if folder]
    if not folders:
        keys.reject('task.data', 'a folder with dict.txt and train.bin')
    if len(folders) > 1:
        keys.differ('The folders of task.data are shuffled together. The original reads one in each epoch.')
    return folders


def _vocab_size(keys: Keys, folder: str) -> int:
    """Four implicit symbols, those of the dictionary, and ``<mask>`` unless it is among them."""
    path = f'{folder}/dict.txt'
    file = os.path.expanduser(path)
    if not os.path.isfile(file):
        keys.assume(
            f"{path} is not on this machine, so the vocabulary is taken to be RoBERTa's "
            f'{_ROBERTA_VOCABULARY:,} tokens (model.vocab_size).',
            unless=('model.vocab_size',),
        )
        return _ROBERTA_VOCABULARY
    # Only lines are counted here. The dataset checks them.
    lines = [line for line in read_text(file).split('\n') if line.strip()]
    return 4 + len(lines) + (not any(line.startswith('<mask> ') for line in lines))


def _micro_batches(keys: Keys, world_size: int) -> int:
    """How many make an update, over all workers."""
    given = keys['optimization.update_freq']
    steps, *others = {given} if isinstance(given, int) else set(given)
    if others:
        keys.refuse('optimization.update_freq', 'the batch size cannot change from epoch to epoch')
    workers, launched = keys[_WORLD] or world_size, world_size
    total = workers * steps
    if total % launched:
        raise ConfigError(
            _WORLD,
            f'found {workers}, which makes {total} micro-batches in an update, and {launched} processes '
            f'cannot share those. Launch a divisor of {total}, '
            f'or change the batch with --set {_WORLD}={launched}.',
        )
    if workers != launched:
        rows = total * keys.peek('dataset.batch_size')
        keys.differ(
            f'The file is for {workers} processes, and this launch has {launched}. To keep the batch of '
            f'{rows} rows, each accumulates {total // launched} micro-batches.'
        )
    return total


def _data(keys: Keys, folders: list[str], split: str, batch_size: int) -> dict[str, Any]:
    length, most = keys['task.tokens_per_sample'], keys.peek(f'{TEXT}.max_source_positions')
    if not 2 <= length <= most:
        keys.reject('task.tokens_per_sample', f'2 to {TEXT}.max_source_positions ({most})')
    files = [f'{folder}/{split}' for folder in folders]
    dataset = dict(type='TextBlocks', files=files if len(files) > 1 else files[0], seq_len=length)
    dataset = without_defaults(dict(dataset, mode=keys['task.sample_break_mode']), mode='none')
    return dict(dataset=dataset, batch_size=batch_size, **keys.copy_to('train_data'))


def _validation(keys: Keys, folder: str, save_period: int) -> dict[str, Any]:
    split = keys['dataset.valid_subset']
    if ',' in split:
        keys.refuse('dataset.valid_subset', 'there is one validation split')
    period = keys['dataset.validate_interval_updates'] or save_period
    keys.differ(
        f'Validation runs every {period} updates and at the end. The original also validates '
        'after each epoch and before each save.'
    )
    batch_size = keys['dataset.batch_size_valid'] or keys['dataset.batch_size']
    return dict(val_data=_data(keys, [folder], split, batch_size), eval_iter_period=period)


def _saving(keys: Keys) -> dict[str, Any]:
    period = keys['checkpoint.save_interval_updates'] or _SAVE_PERIOD
    keys.differ(
        f'Checkpoints are saved every {period} updates and at the end. '
        'The original also saves after each epoch.'
    )
    kept = keys['checkpoint.keep_interval_updates']  # The original keeps its last one besides.
    return without_defaults(dict(iter_period=period, max_num_checkpoints=kept + 1 if kept > 0 else None))


def _runtime(keys: Keys) -> dict[str, Any]:
    config: dict[str, Any] = dict(
        keys.copy_to(''),
        by_iter=True,
        log_config=keys.copy_to('log_config'),
        work_dir=keys['checkpoint.save_dir'] or None,
        load_from=keys['checkpoint.finetune_from_model'] or None,
        model_device='cpu' if keys['common.cpu'] else None,
    )
    if not keys['common.tensorboard_logdir']:
        config['log_config']['tensorboard'] = False
    keys.differ('Logged values are those of one update. The original averages them over its interval.')
    return without_defaults(config)


FORMAT = Format('fairseq', TABLE, 'defaults', recognizes, translate)
