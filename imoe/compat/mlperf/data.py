"""The datasets and the sizes of their batches."""

from typing import Any

from imoe.compat.table import Keys

_C4_TRAIN = 'c4-train.{00768..01023}-of-01024.json'
_C4_VALIDATION = 'c4-validation_24567exp.json'
_MOVED_ON_THE_HUB = {'wikitext': 'Salesforce/wikitext'}


def translate_data(keys: Keys, world_size: int) -> dict[str, Any]:
    """``train_data`` and ``val_data``."""
    name = keys['dataset.dataset_name']
    text = dict(seq_len=keys['max_length'], tokenizer=keys['model.name_or_path'])
    if name == 'c4_mlperf':
        train_files = f'{keys["dataset.train_dataset_path"].rstrip("/")}/{_C4_TRAIN}'
        validation = dict(files=f'{keys["dataset.eval_dataset_path"].rstrip("/")}/{_C4_VALIDATION}', **text)
        if documents := keys['n_eval_examples']:
            validation['max_documents'] = documents
    else:
        parts = ['datasets', _MOVED_ON_THE_HUB.get(name, name), keys['dataset.dataset_config_name']]
        source = ':'.join(filter(None, parts))
        train_files, validation = f'{source}:train', dict(files=f'{source}:validation', **text)

    streaming = keys['dataset.streaming']
    if streaming:
        keys.differ(
            'A seeded order of the shards, and of the rows within each, replaces the shuffle buffer. '
            'The last row of each shard is padded, rather than that of every 65,536 documents.'
        )
        if name != 'c4_mlperf':
            keys.differ(f'{name} is downloaded whole before training. Only its tokenising is streamed.')
    else:
        keys.differ(
            'shuffle draws a seeded order of all rows, where the original fails without streaming. '
            'Only the very last row is padded, rather than that of every 65,536 documents.'
        )
    keys.differ('Padding has a valid id and is masked. The original writes -100 into the ids and the mask.')
    keys.differ("The tokenizer is read from tokenizer.json, whose ids may differ from SentencePiece's.")
    dataset = dict(type='StreamedText' if streaming else 'PackedText', files=train_files, **text)
    batch_size = _batch_size(keys, 'train', world_size)
    train_data = dict(dataset=dataset, batch_size=batch_size, **keys.copy_to('train_data'))
    val_data = dict(
        dataset=dict(type='PackedText', **validation), batch_size=_batch_size(keys, 'eval', world_size)
    )
    return dict(train_data=train_data, val_data=val_data)


def data_ranks(keys: Keys, world_size: int) -> int:
    """At least 1: a launch that is too small for the layout is refused later, with the sizes that fit."""
    degrees = keys['tensor_parallelism'] * keys['context_parallelism'] * keys['pipeline_parallelism']
    return max(1, world_size // degrees)


def _batch_size(keys: Keys, split: str, world_size: int) -> int:
    """Rows per data-parallel rank and micro-batch."""
    own_key, total_key = f'per_device_{split}_batch_size', f'global_{split}_batch_size'
    if keys['context_parallelism'] * keys['pipeline_parallelism'] > 1:  # Only the GPU backend has these.
        return keys[own_key]
    total, ranks = keys[total_key], data_ranks(keys, world_size)
    if total is None:
        return keys[own_key] * keys['tensor_parallelism']  # XLA counts every device, these too.
    if split == 'train' and total % ranks:
        keys.reject(total_key, f'a multiple of {ranks} data-parallel ranks')
    return -(-total // ranks)
