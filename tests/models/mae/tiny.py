"""Small models in which every tensor matters, and runs of them."""

from pathlib import Path

import torch

from imoe.models import MAE, ViTClassifier
from tests.toys import toy_config

RECIPES = Path(__file__).parents[3] / 'configs' / 'mae'
ENCODER = dict(image_size=32, patch_size=8, hidden_size=16, num_layers=2, num_heads=2, ffn_hidden_size=24)
DECODER = dict(decoder_hidden_size=12, decoder_num_layers=2, decoder_num_heads=3, decoder_ffn_hidden_size=20)
MOE = dict(num_experts=4, top_k=2)


def randomised(model):
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            tensor.normal_(std=0.3).add_(2 if name.endswith('running_var') else 0)
    return model


def autoencoder(**options):
    return randomised(MAE(**ENCODER | DECODER | options))


def classifier(**options):
    return randomised(ViTClassifier(4, **ENCODER | options))


def inputs(rows=3, size=32, channels=3):
    generator = torch.Generator().manual_seed(1)
    pixels = torch.randn(rows, channels, size, size, generator=generator)
    return dict(pixels=pixels, noise=torch.rand(rows, (size // 8) ** 2, generator=generator))


def mean_loss(model, batch):
    """The reconstruction loss alone."""
    return model(**batch).losses['reconstruction'] / model.loss_counts(**batch)['reconstruction']


def run_config(work_dir, labelled=False, **changes):
    """Four updates of 8 pictures. SGD, since Adam would magnify rounding."""
    model = dict(type='ViTClassifier', num_classes=4) if labelled else dict(type='MAE', **DECODER)
    dataset = dict(type='Stripes', split='val', labelled=labelled)
    base = dict(
        model=model | ENCODER,
        train_data=dict(dataset=dataset, batch_size=4, global_batch_size=8),
        val_data=dict(dataset=dataset, batch_size=200),
        optimizer=dict(type='SGD', lr=0.1, momentum=0.9),
        total_iters=4,
        checkpoint_config=dict(iter_period=2),
        custom_hooks=[] if labelled else [dict(type='PictureHook', period=3, count=2)],
        log_level='ERROR',
    )
    return toy_config(work_dir, **base | changes)
