"""MMEngine's dataloaders and evaluators."""

from typing import Any

from imoe.compat.mmengine.config_names import unambiguous
from imoe.compat.table import Keys
from imoe.compat.tree import without_defaults


def has(keys: Keys, section: str) -> bool:
    """Whether a section is there. Configs switch one off with None."""
    return bool(keys.children(section))


def train_data(keys: Keys, by_epoch: bool) -> dict[str, Any]:
    data = _data(keys, 'train')
    has_sampler = has(keys, 'train_dataloader.sampler')
    shuffle = keys['train_dataloader.sampler.shuffle' if has_sampler else 'train_dataloader.shuffle']
    if shuffle:
        keys.differ('The shuffled order is another one for the same seed.')
    else:
        data['shuffle'] = False
    is_infinite = keys.peek('train_dataloader.sampler.type') == 'InfiniteSampler'
    if by_epoch and is_infinite:
        keys.refuse('train_dataloader.sampler.type', 'its epoch never ends. Use DefaultSampler')
    if by_epoch and keys['train_dataloader.drop_last']:
        data['drop_last'] = True
    if not (by_epoch or is_infinite):
        end = 'drops the rest' if keys.peek('train_dataloader.drop_last') else 'has a short batch'
        keys.warn(
            'train_dataloader.sampler: in a run by iteration, batches are full and run on into the next '
            f'epoch, as with InfiniteSampler. MMEngine {end} at the end of an epoch.'
        )
    return data


def evaluation_data(keys: Keys, split: str) -> dict[str, Any]:
    key = f'{split}_evaluator'
    metrics = keys[key] or []
    if isinstance(metrics, dict):
        metrics = [{'type': 'Evaluator', **metrics} if 'metrics' in metrics else metrics]
    if not all(isinstance(metric, dict) for metric in metrics):
        keys.reject(key, 'dict(type=...) or a list of them')
    if keys.peek(f'{split}_dataloader.drop_last'):
        keys.warn(f'{split}_dataloader.drop_last has no effect: every sample is evaluated.')
    scope = keys.peek('default_scope')
    return _data(keys, split) | dict(metrics=[unambiguous(metric, 'metric', scope) for metric in metrics])


def _data(keys: Keys, split: str) -> dict[str, Any]:
    loader = f'{split}_dataloader'
    collate = keys[f'{loader}.collate_fn']
    data = dict(
        dataset=unambiguous(keys[f'{loader}.dataset'], 'dataset', keys.peek('default_scope')),
        batch_size=keys[f'{loader}.batch_size'],
        num_workers=keys[f'{loader}.num_workers'],
        collate_fn=collate if isinstance(collate, dict) else dict(type=collate),
    )
    if data['num_workers']:
        data['pin_memory'] = keys[f'{loader}.pin_memory']
    return without_defaults(data, num_workers=0)
