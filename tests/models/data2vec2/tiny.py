"""Tiny models, and configs of whole runs."""

import random

import torch

from imoe.models import Data2VecText
from tests.toys import toy_config

SIZES = dict(vocab_size=259, pad_id=257, hidden_size=16, num_layers=2, num_heads=2, max_positions=12)
DECODER = dict(hidden_size=8, num_layers=2, kernel_size=3)
MOE = dict(num_experts=4, top_k=2, z_loss_coef=1e-3, bias_update_rate=1e-3)


def randomize(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(0.3 * torch.randn(parameter.shape, generator=generator))
    return model


def tiny(**changes):
    """Without dropout or noise, and with a teacher that differs from the student."""
    decoder = DECODER | dict(input_dropout=0, noise_std=0) | changes.pop('decoder', {})
    return randomize(Data2VecText(**SIZES | dict(dropout=0, num_masks=2, decoder=decoder) | changes))


def write_corpus(folder):
    """Lines of 1 to 10 bytes."""
    draw = random.Random(0)
    lines = [''.join(draw.choices('abcdef', k=draw.randint(1, 10))) for _ in range(41)]
    (folder / 'corpus.txt').write_text('\n'.join(lines))
    return str(folder / 'corpus.txt')


def run_config(work_dir, corpus, **changes):
    """Four updates on padded rows, with dropout and noise. SGD, since Adam would magnify rounding."""
    dataset = dict(type='TextBlocks', files=corpus, seq_len=12, mode='eos')
    ema = dict(decay=0.5, end_decay=0.9, anneal_iters=3)
    base = dict(
        model=dict(type='Data2VecText', **SIZES, init_std=0.2, num_masks=2, decoder=DECODER, ema=ema),
        train_data=dict(dataset=dataset, batch_size=2, global_batch_size=8),
        val_data=dict(dataset=dataset, batch_size=16),
        optimizer=dict(type='SGD', lr=0.1, momentum=0.9),
        optimizer_config=dict(grad_clip=dict(max_norm=1.0)),
        total_iters=4,
        eval_iter_period=2,
        log_level='ERROR',
        dist_params=dict(timeout=120),
    )
    return toy_config(work_dir, **base | changes)
