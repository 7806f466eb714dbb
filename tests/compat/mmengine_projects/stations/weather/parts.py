import torch
from mmengine.dataset import BaseDataset
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel, BaseModule
from torch import nn

from weather.registry import DATASETS, HOOKS, METRICS, MODELS


@DATASETS.register_module()
class Readings(BaseDataset):
    def __init__(self, days, seed):
        self.days, self.seed = days, seed
        super().__init__()

    def load_data_list(self):
        rows = torch.randn(self.days, 5, generator=torch.Generator().manual_seed(self.seed))
        return [dict(readings=row.tolist(), rains=int(row[0] > row[1])) for row in rows]


def stack_days(samples, scale):
    readings = torch.tensor([sample['readings'] for sample in samples])
    return dict(readings=scale * readings, rains=torch.tensor([sample['rains'] for sample in samples]))


@MODELS.register_module()
class Trunk(BaseModule):
    def __init__(self, width, init_cfg=None):
        super().__init__(init_cfg)
        self.layers = nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 2))

    def forward(self, readings):
        return self.layers(readings)


@MODELS.register_module()
class Forecaster(BaseModel):
    def __init__(self, trunk):
        super().__init__()
        self.trunk = MODELS.build(trunk)
        self.smoothing = 0.0

    def forward(self, readings, rains, mode):
        scores = self.trunk(readings)
        if mode == 'loss':
            return dict(loss_rain=nn.functional.cross_entropy(scores, rains, label_smoothing=self.smoothing))
        return [dict(chance=float(row[1])) for row in scores.softmax(1)]


class _DailyMetric(BaseMetric):
    def process(self, data_batch, data_samples):
        days = zip(data_samples, data_batch['rains'].tolist(), strict=True)
        self.results += [abs(day['chance'] - rains) for day, rains in days]


@METRICS.register_module()
class Accuracy(_DailyMetric):
    """imoe has a metric of this name too."""

    default_prefix = 'rain'

    def compute_metrics(self, results):
        return dict(acc=100 * sum(error < 0.5 for error in results) / len(results))


@METRICS.register_module()
class Brier(_DailyMetric):
    default_prefix = 'chance'

    def compute_metrics(self, results):
        return dict(brier=sum(error**2 for error in results) / len(results))


@HOOKS.register_module()
class SmoothingHook(Hook):
    """Smooths the labels by the validation results so far, which it keeps in the checkpoint."""

    def __init__(self):
        self.total = 0.0

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        runner.model.smoothing = self.total / 2

    def after_val_epoch(self, runner, metrics=None):
        self.total += metrics['chance/brier']

    def before_save_checkpoint(self, runner, checkpoint):
        checkpoint['meta']['total'] = self.total

    def after_load_checkpoint(self, runner, checkpoint):
        self.total = checkpoint['meta'].get('total', 0.0)
