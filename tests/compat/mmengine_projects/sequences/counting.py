"""Regression by iteration, on a plain torch Dataset whose samples differ in length."""

import torch
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, METRICS, MODELS
from mmengine.structures import BaseDataElement
from torch import nn


@DATASETS.register_module()
class Digits(torch.utils.data.Dataset):
    def __init__(self, size, seed):
        generator = torch.Generator().manual_seed(seed)
        self.rows = [torch.randint(10, (2 + index % 5,), generator=generator) for index in range(size)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return dict(digits=row, data_samples=BaseDataElement(target=row.float().mean() / 10))


@MODELS.register_module()
class Averager(BaseModel):
    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(10, width)
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.head = nn.Linear(width, 1)

    def forward(self, digits, data_samples, mode):
        pooled = torch.stack([self.embedding(row).mean(0) for row in digits])
        guesses = self.head(pooled + self.mlp(self.norm(pooled)))[:, 0]
        if mode == 'loss':
            targets = torch.stack([sample.target for sample in data_samples])
            return dict(loss=(guesses - targets).square().mean())
        for sample, guess in zip(data_samples, guesses, strict=True):
            sample.guess = guess
        return data_samples


@METRICS.register_module()
class AbsoluteError(BaseMetric):
    def process(self, data_batch, data_samples):
        self.results += [abs(float(sample['guess'] - sample['target'])) for sample in data_samples]

    def compute_metrics(self, results):
        return dict(mean=sum(results) / len(results), worst=max(results))
