"""Write cases of stored/ with whichever imoe is on the path: ``python tests/released/make.py CASE...``.

A case is evidence of what a release wrote, so it is made once and never again. A new format gets a new case.
Commit 7509659 wrote the four families, cache/ and the folded export. The commit that added this file wrote
``tuned_tasks`` and ``streamed``, and the one that added ``source`` wrote ``lora`` and ``quantized``.
The commit that added ``FreezeHook`` wrote ``hooks``, and that of ``StoredNet`` wrote ``own_model``.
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
from torch import nn

from imoe.builder import build_runner, load_model
from imoe.cli import main
from imoe.engine import Hook
from imoe.registry import HOOKS, MODELS, OPTIMIZERS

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


@MODELS.register_module()
class StoredNet(nn.Module):
    """Has both kinds of target for ``upcycle``: a module, and a layer of torch's."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(48, 4)
        self.mlp = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4))
        self.layer = nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0, activation='gelu', bias=False)
        self.head = nn.Linear(4, 4)

    def forward(self, pixels, labels):
        tokens = self.mlp(self.embed(pixels.view(-1, 4, 48)))
        logits = self.head(self.layer(tokens.transpose(0, 1)).mean(0))
        return dict(loss=nn.functional.cross_entropy(logits, labels), logits=logits)


@OPTIMIZERS.register_module()
class StoredWrapper(torch.optim.Optimizer):
    """All its state is that of the optimizer that it holds."""

    def __init__(self, params, lr: float):
        super().__init__(params, dict(lr=lr))
        self.base = torch.optim.SGD(self.param_groups, lr, momentum=0.9)
        self.param_groups = self.base.param_groups

    def step(self, closure=None):
        return self.base.step(closure)


@HOOKS.register_module()
class StoredMedia(Hook):
    def after_train_iter(self, runner):
        if runner.iter in (2, 4):
            runner.log('eye', image=torch.eye(2))
            runner.log('values', histogram=[0, runner.iter])
            runner.log('rows', table=[dict(iter=runner.iter)])
            runner.log('note', text='text')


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
    'own_model': dict(
        model=dict(type='StoredNet'),
        upcycle=dict(targets=['mlp', 'layer'], **MOE),
        train_data=STRIPES,
        val_data=data(type='Stripes', split='val', fraction=1 / 32, transforms=SMALL)
        | dict(batch_size=16, metrics=[dict(type='Accuracy')]),
        eval_iter_period=1,
        optimizer=dict(type='StoredWrapper', lr=0.1),
        lr_config=dict(
            policy='ParamSchedulers',
            schedulers=[
                dict(type='LinearLR', by_epoch=False, end=6),
                # No result beats the first by so much, so every second one halves the learning rate.
                dict(type='ReduceOnPlateauLR', monitor='loss', factor=0.5, patience=1, threshold=0.9),
            ],
        ),
        custom_hooks=[dict(type='StoredMedia')],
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
    records = map(json.loads, Path(work_dir, 'metrics.jsonl').read_text().splitlines())
    return [record['loss'] for record in records if record['mode'] == 'train']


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
    if name == 'own_model':
        shutil.copytree('run/pictures', case / 'logs/pictures')
        for file in 'confusion.json', 'media.jsonl':
            shutil.copy(f'run/{file}', case / 'logs')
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
