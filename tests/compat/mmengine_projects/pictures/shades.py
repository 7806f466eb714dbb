"""Image classification by epoch, on a BaseDataset with MMCV's transforms."""

import mmcv.transforms  # noqa: F401
import torch
from mmengine.dataset import BaseDataset
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, HOOKS, METRICS, MODELS, TRANSFORMS
from torch import nn


@TRANSFORMS.register_module()
class ToSample:
    def __call__(self, results):
        return {
            'inputs': torch.tensor(results['img'].transpose(2, 0, 1).copy()),
            'data_samples': results['gt_label'],
        }


@DATASETS.register_module()
class Shades(BaseDataset):
    METAINFO = {'classes': ('blue', 'green', 'red')}  # noqa: RUF012


@MODELS.register_module()
class SmallConvNet(BaseModel):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.stem = nn.Conv2d(3, width, 4, stride=4)
        self.classifier = nn.Linear(width * 4, 3)

    def forward(self, inputs, data_samples=None, mode='tensor'):
        features = self.stem(inputs).tanh().flatten(1)
        scores = self.classifier(features)
        if mode != 'loss':
            return scores.softmax(1), data_samples
        return {
            'class_loss': nn.functional.cross_entropy(scores, data_samples),
            'feature_loss': features.abs().mean() / 10,
            'confidence': scores.softmax(1).amax(1).mean(),
        }


@METRICS.register_module()
class Likelihood(BaseMetric):
    default_prefix = 'shades'

    def process(self, data_batch, data_samples):
        probabilities, labels = data_samples
        self.results += zip(probabilities.tolist(), labels.tolist(), strict=True)

    def compute_metrics(self, results):
        assert len(results[0][0]) == len(self.dataset_meta['classes'])
        return {'likelihood': sum(row[label] for row, label in results) / len(results)}


@HOOKS.register_module()
class DoubleLossHook(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        runner.message_hub.update_scalar('train/doubled', 2 * outputs['loss'].item())
