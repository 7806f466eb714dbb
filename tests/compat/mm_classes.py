"""Classes that know only MMEngine, and a config of them in each of the two forms."""

from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.dataset import BaseDataset
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.logging import MessageHub
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, HOOKS, METRICS, MODELS, TRANSFORMS
from mmengine.structures import BaseDataElement
from torch import nn


@TRANSFORMS.register_module()
class DrawBlot:
    def __init__(self, brightness=1.0):
        self.brightness = brightness

    def __call__(self, results):
        seed = results['seed'] if 'seed' in results else len(results['img_path'])
        pixels = np.random.default_rng(seed).integers(0, 100, (3, 4, 4))
        pixels[results['gt_label']] += 100
        sample = BaseDataElement(gt_label=torch.tensor([results['gt_label']]))
        return dict(inputs=torch.tensor(pixels * self.brightness).byte(), data_samples=sample)


@DATASETS.register_module()
class Blots(BaseDataset):
    METAINFO: ClassVar = dict(classes=('blue', 'green', 'red'))

    def __init__(self, size: str = 0, **kwargs):  # Nothing checks such a wrong annotation in MMEngine.
        self.size = size
        super().__init__(**kwargs)

    def load_data_list(self):
        return [dict(seed=i + self.size, gt_label=i % 3, img_path=f'{i}.png') for i in range(self.size)]


@MODELS.register_module()
class BlotModel(BaseModel):
    temperature = 1

    def __init__(self, data_preprocessor=None, init_cfg=None):
        super().__init__(data_preprocessor, init_cfg)
        self.backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.Flatten())
        self.head = nn.Linear(16, 3)
        generator = torch.Generator().manual_seed(0)
        for parameter in self.backbone.parameters():
            parameter.data.normal_(std=0.3, generator=generator)

    def forward(self, inputs, data_samples=None, mode='tensor'):
        logits = self.head(self.backbone(inputs)) / self.temperature
        if mode == 'tensor':
            return logits
        labels = torch.cat([sample.gt_label for sample in data_samples])
        if mode == 'loss':
            weight = 0.01 * (1 + MessageHub.get_current_instance().get_info('epoch'))
            return dict(
                loss_cls=F.cross_entropy(logits, labels, reduction='none'),
                reg_loss=[weight * logits.square(), weight * logits.abs()],
                accuracy=(logits.argmax(1) == labels).float(),
            )
        for sample, scores in zip(data_samples, logits.softmax(1), strict=True):
            sample.pred_score = scores
        return data_samples


@MODELS.register_module()
class BlotModelWithMLP(BlotModel):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.backbone.add_module('mlp', nn.Sequential(nn.Linear(16, 8), nn.GELU(), nn.Linear(8, 16)))


@METRICS.register_module()
class BlotScore(BaseMetric):
    default_prefix = 'blot'

    def process(self, data_batch, data_samples):
        self.results += [sample['pred_score'][sample['gt_label']].item() for sample in data_samples]

    def compute_metrics(self, results):
        in_order = np.average(results, weights=range(1, len(results) + 1))
        return {'score': in_order, 'classes': len(self.dataset_meta['classes'])}


@HOOKS.register_module()
class Witness(Hook):
    """Writes down each call, with all that it can see."""

    def __init__(self):
        self.calls = []
        self.total = 0.0

    def note(self, runner, stage, *seen):
        self.calls.append((stage, runner.epoch, runner.iter, runner.max_epochs, runner.max_iters, *seen))

    def before_run(self, runner):
        self.calls.append(('before_run',))

    def before_train(self, runner):
        loader = runner.train_dataloader
        self.note(runner, 'before_train', len(loader), len(loader.dataset), loader.batch_size)

    def _before_epoch(self, runner, mode='train'):
        self.note(runner, f'before_{mode}_epoch')

    def _before_iter(self, runner, batch_idx, data_batch=None, mode='train'):
        self.note(runner, f'before_{mode}_iter', batch_idx, len(data_batch['inputs']))

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.note(runner, 'after_train_iter', batch_idx, *outputs, *(v.item() for v in outputs.values()))
        self.total += outputs['loss'].item()
        runner.message_hub.update_scalar('train/total', self.total)
        if self.every_n_train_iters(runner, 3):
            runner.visualizer.add_scalar('train/loss', outputs['loss'])
        runner.visualizer.add_scalar('recent', runner.message_hub.get_scalar('train/loss').mean(3))

    def after_val_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.note(runner, 'after_val_iter', batch_idx, outputs[0].pred_score[0].item())

    def after_train_epoch(self, runner):
        self.note(runner, 'after_train_epoch', runner.optim_wrapper.get_lr()['lr'][0])

    def after_val_epoch(self, runner, metrics=None):
        self.note(runner, 'after_val_epoch', *metrics, *metrics.values())

    def before_val(self, runner):
        self.note(runner, 'before_val')

    def after_val(self, runner):
        self.note(runner, 'after_val')

    def after_train(self, runner):
        self.note(runner, 'after_train')

    def after_run(self, runner):
        self.note(runner, 'after_run')

    def before_save_checkpoint(self, runner, checkpoint):
        checkpoint['meta']['total'] = self.total

    def after_load_checkpoint(self, runner, checkpoint):
        self.total = checkpoint['meta']['total']


@HOOKS.register_module()
class ChangesThings(Hook):
    """Written as for MMEngine, with no thought of workers or of resuming."""

    def __init__(self):
        self.is_switched = False

    def before_train_epoch(self, runner):
        runner.model.backbone.requires_grad_(runner.epoch != 1)
        runner.train_dataloader.dataset.pipeline.transforms[0].brightness -= 0.1

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter >= 3 and not self.is_switched:
            runner.train_dataloader.dataset.pipeline.transforms[0].brightness *= 0.9
            self.is_switched = True

    def after_val_epoch(self, runner, metrics=None):
        runner.train_dataloader.dataset.pipeline.transforms.append(Invert())


class Invert:
    def __call__(self, results):
        return results | dict(inputs=250 - results['inputs'].flip(0))


@HOOKS.register_module()
class SetsTemperature(Hook):
    def before_train_epoch(self, runner):
        runner.model.temperature = 1 + runner.epoch


MODEL = dict(
    type='BlotModel',
    init_cfg=dict(type='Constant', layer='Linear', val=0),
    data_preprocessor=dict(type='ImgDataPreprocessor', mean=[80, 90, 100], std=[50, 60, 70], bgr_to_rgb=True),
)
OPTIMIZER = dict(type='SGD', lr=0.1, momentum=0.9, weight_decay=0.1)
PARAMWISE = dict(norm_decay_mult=0, bias_lr_mult=2, custom_keys={'head.w': dict(decay_mult=3), 'absent': {}})


def blots(size):
    return dict(type='Blots', size=size, pipeline=[dict(type='DrawBlot')], lazy_init=True)


def native_config(work_dir, **changes):
    loading = dict(batch_size=4, collate_fn=dict(type='pseudo_collate'))
    config = dict(
        custom_imports=dict(imports=[__name__]),
        model=MODEL,
        train_data=dict(dataset=blots(14), shuffle=False, **loading),
        val_data=dict(dataset=blots(9), metrics=[dict(type='BlotScore')], **loading),
        optimizer=dict(OPTIMIZER, constructor='DefaultOptimWrapperConstructor', paramwise_cfg=PARAMWISE),
        custom_hooks=[dict(type='mmengine.EMAHook', momentum=0.3), dict(type='Witness')],
        total_epochs=2,
        log_config=dict(period=1, tensorboard=False),
        work_dir=str(work_dir),
        seed=0,
    )
    return config | changes


def mmengine_config(work_dir, accumulation=1, size=14, **changes):
    loading = dict(batch_size=4, sampler=dict(type='DefaultSampler', shuffle=False))
    config = dict(
        model=MODEL,
        train_dataloader=dict(dataset=blots(size), **loading),
        val_dataloader=dict(dataset=blots(9), **loading),
        val_evaluator=dict(type='BlotScore'),
        optim_wrapper=dict(optimizer=OPTIMIZER, paramwise_cfg=PARAMWISE, accumulative_counts=accumulation),
        custom_hooks=[dict(type='EMAHook', momentum=0.3), dict(type='Witness')],
        train_cfg=dict(by_epoch=True, max_epochs=2),
        val_cfg={},
        default_hooks=dict(checkpoint=None, logger=None),
        work_dir=str(work_dir),
        log_level='ERROR',
    )
    return config | changes
