"""A tiny Uni-Perceiver, and whole runs of it on random clips."""

from pathlib import Path

import torch

from imoe.models.uni_perceiver import Classification
from imoe.registry import DATASETS, MODELS
from tests.toys import toy_config

RECIPES = Path(__file__).parents[3] / 'configs' / 'uni_perceiver'
NAMES = ['ant', 'bumble bee', 'cat', 'dog', 'émeu']
MOE = dict(num_experts=4, top_k=2)


def model_section(**changes):
    sizes = dict(vocab_size=258, hidden_size=16, num_layers=2, num_heads=2, ffn_hidden_size=24)
    inputs = dict(image_size=8, patch_size=4, max_frames=3, max_text_length=24)
    tasks = dict(clips=dict(type='Classification'))
    return dict(type='UniPerceiver', moe=MOE, tasks=tasks, **sizes, **inputs) | changes


def tiny(seed=0, **changes):
    """In evaluation mode. No weight keeps a first value, such as 0, that would hide its part."""
    torch.manual_seed(seed)
    model = MODELS.build(model_section(**changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    for task in model.tasks.values():
        if isinstance(task, Classification):
            task.set_classes(model, NAMES)
    return model.eval()


def clips(frames=2, size=8):
    return torch.randn(3, frames, 3, size, size, generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def logits(model, pixels=None, **options):
    return model(clips() if pixels is None else pixels, **options).predictions['logits']


@DATASETS.register_module()
class RandomClips:
    def __init__(self, size=21, class_names=tuple(NAMES)):
        self.size, self.class_names = size, list(class_names)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        pixels = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(index))
        return dict(pixels=pixels, labels=index % len(self.class_names))


def run_config(work_dir, model=None, **changes):
    """Four updates with every kind of randomness. SGD, since Adam would magnify rounding."""
    noisy = dict(moe=MOE | dict(noise='gaussian'), drop_path=0.2, random_time_offset=True, layer_scale=0.5)
    base = dict(
        custom_imports=dict(imports=['tests.models.uni_perceiver.tiny']),
        model=model_section(**noisy | (model or {})),
        train_data=dict(dataset=dict(type='RandomClips'), batch_size=2, global_batch_size=8),
        val_data=dict(
            dataset=dict(type='RandomClips', size=5), batch_size=2, metrics=[dict(type='Accuracy')]
        ),
        optimizer=dict(type='SGD', lr=0.05, momentum=0.9, weight_decay=0.01),
        optimizer_config=dict(grad_clip=dict(max_norm=1.0)),
        custom_hooks=[dict(type='EMAHook', decay=0.5)],
        total_iters=4,
        eval_iter_period=2,
        checkpoint_config=dict(iter_period=2),
        log_level='ERROR',
        dist_params=dict(timeout=120),
    )
    return toy_config(work_dir, **base | changes)
