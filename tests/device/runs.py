"""A tiny run of each family, and what the device tests observe of it."""

from contextlib import nullcontext
from dataclasses import dataclass, field

from imoe.builder import build_runner
from imoe.engine import Hook
from imoe.registry import HOOKS
from tests.device.syncs import recording_syncs
from tests.models.data2vec2 import tiny as data2vec
from tests.models.mae import tiny as mae
from tests.parallel.runs import lm_config
from tests.toys import toy_config

PRECISIONS = dict(fp32={}, bf16=dict(bf16=True), fp16=dict(fp16=dict(init_scale=64.0)))
MOE = dict(num_experts=4, top_k=2, z_loss_coef=1e-3, bias_update_rate=1e-3)
TASKS = dict(
    classes=dict(type='Classification'),
    pairs=dict(type='Retrieval'),
    captions=dict(type='Captioning', max_steps=3),
    words=dict(type='MaskedLM', mask_prob=0.5),
    moods=dict(type='Cloze', template='{a} is {mask}', words=['bad', 'good']),
)
# The first update loads the kernels, the second is an ordinary one, and the third is evaluated and saved.
_SCHEDULE = dict(
    total_iters=4,
    eval_iter_period=3,
    checkpoint_config=dict(iter_period=3, background=True, best_metric=None),
    log_config=dict(period=50, tensorboard=False),
    optimizer=dict(type='AdamW', lr=0.01, eps=1e-2),  # A smaller eps would magnify rounding.
    optimizer_config=dict(grad_clip=dict(max_norm=0.5)),
    custom_hooks=[dict(type='EMAHook', decay=0.5), dict(type='Observer')],
    log_level='ERROR',
)


def lm(folder, **changes):
    sizes = dict(model__num_layers=2, model__hidden_size=32, model__ffn_hidden_size=16)
    own = dict(model__moe__num_shared_experts=1, train_data__batch_size=4)
    return lm_config(folder, **_SCHEDULE | sizes | own | changes)


def autoencoder(folder, labelled=False, **changes):
    own = dict(model__moe=MOE, model__ffn_hidden_size=16)
    own['val_data'] = dict(
        dataset=dict(type='Stripes', split='val', labelled=labelled, fraction=0.02), batch_size=4
    )
    return mae.run_config(folder, labelled, **_SCHEDULE | own | changes)


def vit(folder, **changes):
    return autoencoder(folder, labelled=True, val_data__metrics=[dict(type='Accuracy')], **changes)


def text_encoder(folder, **changes):
    decoder = data2vec.DECODER | dict(input_dropout=0, noise_std=0)
    own = dict(model__moe=MOE, model__ffn_hidden_size=16, model__dropout=0, model__decoder=decoder)
    # A copy that kept only padding would reach every norm with zeros, and its gradient would overflow fp16.
    own |= dict(model__mask_ratio=0.15)
    own |= dict(train_data__batch_size=4, val_data__batch_size=32)
    return data2vec.run_config(folder, data2vec.write_corpus(folder.parent), **_SCHEDULE | own | changes)


def text_classifier(folder, **changes):
    data = dict(dataset=dict(type='LabelledText', files=_write_moods(folder.parent)), batch_size=4)
    model = dict(type='Data2VecTextClassifier', num_classes=2, dropout=0, moe=MOE, **data2vec.SIZES)
    model |= dict(init_std=0.2, max_positions=24)
    return toy_config(folder, **_SCHEDULE | dict(model=model, train_data=data, val_data=data) | changes)


def generalist(folder, task, **changes):
    """Uni-Perceiver-MoE on one kind of task. The others are idle."""
    images = dict(type='Stripes', split='val', fraction=0.02, transforms=[dict(type='Resize', size=8)])
    pairs = dict(type='CaptionedClasses', dataset=images, templates=['{}'])
    datasets = dict(
        classes=images,
        pairs=pairs,
        captions=pairs,
        words=dict(type='Passages', files=data2vec.write_corpus(folder.parent), words=3),
        moods=dict(type='LabelledSentences', files=_write_moods(folder.parent)),
    )
    metrics = dict(classes=['Accuracy'], pairs=['Recall'], captions=['Cider'], words=[], moods=['Accuracy'])
    validation = dict(dataset=datasets[task], batch_size=16)
    validation['metrics'] = [dict(type=name) for name in metrics[task]]
    sizes = dict(hidden_size=16, num_layers=2, num_heads=2, ffn_hidden_size=16, image_size=8, patch_size=4)
    sizes |= dict(vocab_size=260, max_text_length=24)
    own = dict(
        model=dict(type='UniPerceiver', tasks=TASKS, moe=dict(num_experts=4, top_k=2), **sizes),
        model__temperature=0.5,
        train_data=dict(tasks={task: dict(dataset=datasets[task], batch_size=3)}, global_micro_batches=2),
        val_data=dict(tasks={task: validation}),
    )
    return toy_config(folder, **_SCHEDULE | own | changes)


def noisy_generalist(folder, **changes):
    """It draws on the device and on the host, routes by token, and has prompts."""
    noisy = dict(model__dropout=0.1, model__drop_path=0.1, model__random_time_offset=True)
    noisy |= dict(model__moe=dict(num_experts=4, top_k=2, condition='context', noise='gaussian'))
    noisy |= dict(model__prompts=dict(token_bias=True, deep=2, inputs=1))
    return generalist(folder, 'classes', **noisy | changes)


def _write_moods(folder):
    lines = ['a fine day', 'so dull', 'it rains all week', 'what fun', 'no']
    rows = [f'{line}\t{index % 2}' for index, line in enumerate(lines)]
    (folder / 'moods.tsv').write_text('\n'.join(['text\tlabel', *rows]))
    return str(folder / 'moods.tsv')


@dataclass
class Observed:
    """What one rank saw of a run.

    Attributes:
        values: Losses and gradient norms, by names such as ``'update 2 loss'``.
        syncs: The places of the host syncs, by update. Those after the last update are under ``'end'``.
    """

    values: dict = field(default_factory=dict)
    syncs: dict = field(default_factory=dict)


@HOOKS.register_module()
class Observer(Hook):
    priority = 'LOWEST'

    def __init__(self):
        self.observed, self.new_syncs = Observed(), []

    def after_train_iter(self, runner):
        for name in ('loss', 'grad_norm'):
            self.observed.values[f'update {runner.iter} {name}'] = runner.metrics[name]
        self.take_syncs(runner.iter)

    def after_val(self, runner):
        self.observed.values[f'validation {runner.iter} loss'] = runner.val_metrics['loss']

    def take_syncs(self, key):
        self.observed.syncs[key] = self.new_syncs.copy()
        self.new_syncs.clear()


def observe(config, resume=False):
    """Train, and return what was ``Observed``."""
    runner = build_runner(config, resume)
    observer = next(hook for hook in runner.hooks if isinstance(hook, Observer))
    on_device = runner.world.device.type == 'cuda'
    with recording_syncs() if on_device else nullcontext([]) as observer.new_syncs:
        runner.train()
    observer.take_syncs('end')
    return observer.observed


def observe_and_resume(config):
    """The whole run on the device, and then its last update again, from the background save."""
    config = config | dict(model_device='cuda')
    return observe(config), observe(config, resume=f'{config["work_dir"]}/checkpoints/iter_3')
