"""fairseq's ``data2vec_multi``."""

from typing import Any

from imoe.compat.table import Keys
from imoe.compat.tree import without_defaults

_ANNEAL_ITERS = 100_000  # imoe's default.


def check_is_text(keys: Keys) -> None:
    """Refuse other models and modalities at once, rather than for each of their many keys."""
    if keys.peek('model._name') == 'data2vec_text_classification':
        keys.refuse('model._name', 'to fine-tune on GLUE, start from configs/data2vec2/glue')
    for key in ('model._name', 'model.supported_modality', 'task._name'):
        keys.require(key)


def model(keys: Keys, vocab_size: int) -> dict[str, Any]:
    """The section ``model``. fairseq's defaults are written out where imoe's differ."""
    config = dict(type='Data2VecText', vocab_size=vocab_size, **keys.copy_to('model'))
    if keys['model.mlp_ratio'] != 4:
        config['ffn_hidden_size'] = int(keys['model.mlp_ratio'] * keys['model.embed_dim'])
    sections = {name: keys.copy_to(f'model.{name}') for name in ('dropout', 'decoder', 'ema', 'guards')}
    anneal_iters = keys['model.ema_anneal_end_step'] or keys['optimization.max_update']
    if anneal_iters != _ANNEAL_ITERS:
        sections['ema']['anneal_iters'] = anneal_iters
    sections['targets'] = _targets(keys)
    keys.differ("A resumed teacher is exact. The original's loses one step.")
    keys.differ("A masked copy that keeps only padding has a finite loss. The original's is NaN.")
    keys.differ('The collapse guards look at a whole update. The original looks at each micro-batch.')
    return config | {name: section for name, section in sections.items() if section}


def _targets(keys: Keys) -> dict[str, Any]:
    targets = dict(
        top_layers=min(keys['model.average_top_k_layers'], keys['model.depth']),
        source='block' if keys['model.end_of_block_targets'] else None,
        layer_norms=[n for n in ('batch', 'instance', 'layer') if keys[f'model.{n}_norm_target_layer']],
        final_norms=[n for n in ('layer', 'instance') if keys[f'model.{n}_norm_targets']],
    )
    return without_defaults(targets, top_layers=keys['model.depth'], layer_norms=['instance'], final_norms=[])
