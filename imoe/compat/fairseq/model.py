"""fairseq's ``data2vec_multi``."""

from typing import Any

from imoe.compat.fairseq.table import MODEL_KEYS
from imoe.compat.table import Keys

_ANNEAL_ITERS = 100_000  # imoe's default.


def check_is_text(keys: Keys) -> None:
    """Refuse other models and modalities at once, rather than for each of their many keys."""
    name = keys.peek('model._name')
    if name == 'data2vec_text_classification':
        keys.refuse('model._name', 'to fine-tune on GLUE, start from configs/data2vec2/glue')
    if name != 'data2vec_multi':
        keys.refuse('model._name', 'only the pre-training of data2vec_multi on text is translated')
    if keys.peek('model.supported_modality') != 'TEXT':
        keys.refuse('model.supported_modality', 'imoe has data2vec 2.0 for TEXT, and not for audio or images')
    if keys.peek('task._name') != 'masked_lm':
        keys.refuse('task._name', 'only masked_lm is translated')


def model(keys: Keys, vocab_size: int) -> dict[str, Any]:
    """The section ``model``. fairseq's defaults are written out where imoe's differ."""
    config = dict[str, Any](type='Data2VecText', vocab_size=vocab_size)
    for key, (path, _, _, default) in MODEL_KEYS.items():
        section, _, name = path.rpartition('.')
        if (value := keys[key]) != default:
            (config.setdefault(section, {}) if section else config)[name] = value
    if (ratio := keys['model.mlp_ratio']) != 4:
        config['ffn_hidden_size'] = int(ratio * keys['model.embed_dim'])
    if (iters := keys['model.ema_anneal_end_step'] or keys['optimization.max_update']) != _ANNEAL_ITERS:
        config.setdefault('ema', {})['anneal_iters'] = iters
    if targets := _targets(keys):
        config['targets'] = targets
    keys.report.differences += [
        "A resumed teacher is exact. The original's loses one step.",
        "A masked copy that keeps only padding has a finite loss. The original's is NaN.",
        'The collapse guards look at a whole update. The original looks at each micro-batch.',
    ]
    return config


def _targets(keys: Keys) -> dict[str, Any]:
    targets: dict[str, Any] = {}
    if (top := keys['model.average_top_k_layers']) < keys['model.depth']:
        targets['top_layers'] = top
    if keys['model.end_of_block_targets']:
        targets['source'] = 'block'
    each = [norm for norm in ('batch', 'instance', 'layer') if keys[f'model.{norm}_norm_target_layer']]
    if each != ['instance']:
        targets['layer_norms'] = each
    if final := [norm for norm in ('layer', 'instance') if keys[f'model.{norm}_norm_targets']]:
        targets['final_norms'] = final
    return targets
