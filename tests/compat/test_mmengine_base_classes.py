"""Subclasses of MMEngine's classes that are written to imoe's conventions stay plain modules and datasets."""

import pytest
import torch
from mmengine.dataset import BaseDataset
from mmengine.model import BaseModel, BaseModule

from imoe.builder import build_runner
from imoe.registry import DATASETS, MODELS
from tests.toys import ToyData, ToyModel, records, toy_config


class _Pairs:
    def __len__(self):
        return len(self.toy)

    def __getitem__(self, index):
        return self.toy.inputs[index], self.toy.labels[index]


@DATASETS.register_module()
class PlainPairs(_Pairs):
    def __init__(self):
        self.toy = ToyData()


@DATASETS.register_module()
class PairsWithoutAnnotations(_Pairs, BaseDataset):
    def __init__(self):
        super().__init__(lazy_init=True)
        self.toy = ToyData()


@DATASETS.register_module()
class AnnotatedPairs(BaseDataset):
    def __init__(self):
        super().__init__(pipeline=[lambda sample: (sample['x'], sample['y'])], lazy_init=True)

    def load_data_list(self):
        toy = ToyData()
        return [dict(x=x.clone(), y=y.clone()) for x, y in zip(toy.inputs, toy.labels, strict=True)]


def model_class(base):
    class Model(base):
        def __init__(self):
            super().__init__()
            self.toy = ToyModel()
            self.init_weights()

        def init_weights(self):
            torch.nn.init.normal_(self.toy.head.weight)

        def forward(self, x, y):
            return self.toy(x, y)

    name = f'Written{base.__name__}'
    MODELS.register_module(name, module=Model, force=True)
    return name


@pytest.mark.parametrize(
    ('base', 'dataset'), [(BaseModel, 'AnnotatedPairs'), (BaseModule, 'PairsWithoutAnnotations')]
)
def test_they_train_as_the_same_classes_without_that_base(tmp_path, base, dataset):
    for name, model, data in ('plain', torch.nn.Module, 'PlainPairs'), ('derived', base, dataset):
        config = toy_config(tmp_path / name, total_epochs=1)
        config['model'] = dict(type=model_class(model))
        config['train_data']['dataset'] = dict(type=data)
        config['val_data'] = dict(dataset=dict(type=data), batch_size=8)
        build_runner(config).train()
    assert records(tmp_path / 'derived') == records(tmp_path / 'plain') != []
