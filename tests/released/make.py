"""Write cases of stored/ with whichever imoe is on the path: ``python tests/released/make.py CASE...``.

A case is evidence of what a release wrote, so it is made once and never again. A new format gets a new case.
Commit 7509659 wrote the four families, cache/ and the folded export. The commit that added this file wrote
``tuned_tasks`` and ``streamed``, and the one that added ``source`` wrote ``lora`` and ``quantized``.
The commit that added ``FreezeHook`` wrote ``hooks``.
Nothing here uses dropout, whose masks differ between kinds of CPU.
"""

import dataclasses
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from imoe.builder import build_runner, load_model
from imoe.cli import main

STORED = Path(__file__).resolve().with_name('stored')
SIZES = dict(hidden_size=8, num_layers=1, num_heads=2, ffn_hidden_size=8)
MOE = dict(num_experts=3, top_k=2)
SMALL = [dict(type='Resize', size=(8, 8))]
PERCEIVER = dict(
    type='UniPerceiver',
    tokenizer='bytes',
    vocab_size=258,
    image_size=8,
    patch_size=4,
    max_frames=2,
    max_text_length=32,
    drop_path=0.0,
    random_time_offset=False,
    moe=MOE | dict(noise=None),
    tasks=dict(labels=dict(type='Classification')),
    **SIZES,
)
LM = dict(
    type='MoELM',
    vocab_size=256,
    moe=MOE | dict(aux_loss_coef=0.01),
    **SIZES | dict(hidden_size=4, num_kv_heads=1),
)


def data(**dataset):
    return dict(dataset=dataset, batch_size=4)


STRIPES = data(type='Stripes', split='train', transforms=SMALL)
PRETRAINED = dict(type='PretrainedLM', path='source')
TEXTS = [dict(type='PackedText', files=name, seq_len=16) for name in ('first.txt', 'second.txt')]
TEMPLATE = '{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}'
CASES = {
    'moe_lm': dict(model=LM, train_data=data(type='PackedText', files='first.txt', seq_len=16)),
    'uni_perceiver': dict(model=PERCEIVER, train_data=STRIPES),
    'mae': dict(
        model=dict(
            type='MAE',
            image_size=8,
            patch_size=2,
            **SIZES,
            **{f'decoder_{key}': size for key, size in SIZES.items()},
        ),
        train_data=data(**STRIPES['dataset'], labelled=False),
        custom_hooks=[dict(type='EMAHook')],
    ),
    'data2vec2': dict(
        model=dict(
            type='Data2VecText',
            vocab_size=259,
            pad_id=257,
            max_positions=32,
            dropout=0.0,
            num_masks=2,
            decoder=dict(hidden_size=8, num_layers=1, kernel_size=3, input_dropout=0.0, noise_std=0.0),
            ema=dict(decay=0.5, end_decay=0.9, anneal_iters=6),
            **SIZES,
        ),
        train_data=data(type='TextBlocks', files='first.txt', seq_len=16),
    ),
    'hooks': dict(
        model=PERCEIVER,
        train_data=STRIPES,
        custom_hooks=[
            dict(type='FreezeHook', params=['norm'], begin=1, end=6, eval_mode=True),
            dict(type='SwitchPipelineHook', transforms=[dict(type='Resize', size=(3, 3)), *SMALL], begin=2),
        ],
    ),
    'streamed': dict(
        model=LM, train_data=data(type='StreamedText', files=['first.txt', 'second.txt'], seq_len=32)
    ),
    'tuned_tasks': dict(
        model=PERCEIVER
        | dict(
            prompts=dict(deep=2),
            tasks=dict(
                labels=dict(type='Classification'), few=dict(type='Classification', label_smoothing=0.1)
            ),
        ),
        train_data=dict(tasks=dict(labels=STRIPES, few=STRIPES | dict(batch_size=2))),
        load_from='uni_perceiver/checkpoint',
        optimizer=dict(type='AdamW', lr=0.02, eps=1e-6, trainable=['prompts.*']),
        checkpoint_config=dict(iter_period=3, tuned_only=True),
    ),
    'lora': dict(
        model=PRETRAINED,
        lora=dict(rank=1, alpha=2),
        train_data=data(type='ChatText', files='sums.jsonl', seq_len=64, chat_template=TEMPLATE),
    ),
    'quantized': dict(
        model=PRETRAINED,
        trainable_experts={'0': [1]},
        frozen_dtype='int4',
        train_data=data(type='Blend', datasets=TEXTS, weights=[2, 1]),
        checkpoint_config=dict(iter_period=3, tuned_only=False),
    ),
}
COMMON = dict(
    optimizer=dict(type='AdamW', lr=0.02, eps=1e-6),
    lr_config=dict(policy='WarmupCosine', num_warmup_steps=2),
    by_iter=True,
    total_iters=8,
    checkpoint_config=dict(iter_period=3),
    log_config=dict(period=1, tensorboard=False),
    model_device='cpu',
    seed=0,
    work_dir='run',
)


def losses(work_dir):
    return [json.loads(line)['loss'] for line in Path(work_dir, 'metrics.jsonl').read_text().splitlines()]


def logits(model):
    pixels = torch.arange(192.0).sin().view(1, 3, 8, 8)
    return model(pixels=pixels).predictions['logits'][0].tolist()


def make(name):
    """Run in a copy of stored/, so that every path that is saved is relative."""
    case = STORED / name
    case.mkdir()
    runner = build_runner(COMMON | CASES[name])
    if runner.base:  # A run makes this path absolute.
        runner.base = dataclasses.replace(runner.base, path=CASES[name].get('load_from', 'source'))
    runner.train()
    shutil.copytree('run/checkpoints/iter_3', case / 'checkpoint')
    expected = dict(torch=torch.__version__.partition('+')[0], losses=losses('run'))
    if name == 'uni_perceiver':
        assert main(['export', 'run', str(case / 'folded.safetensors'), '--fold']) == 0
        expected['logits'] = logits(load_model(case / 'folded.safetensors'))
    if name in ('moe_lm', 'data2vec2'):
        unwanted = shutil.ignore_patterns('*.lock')
        shutil.copytree('cache/text', STORED / 'cache/text', ignore=unwanted, dirs_exist_ok=True)
    (case / 'run.json').write_text(json.dumps(expected | dict(config=COMMON | CASES[name]), indent=1) + '\n')


if __name__ == '__main__':
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(shutil.copytree(STORED, Path(scratch, 'stored')))
            os.environ['IMOE_CACHE_DIR'] = str(Path('cache').resolve())
            make(name)
