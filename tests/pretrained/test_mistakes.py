"""Subclasses, tied weights and faulty adapters lose nothing without a word."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import imoe
from imoe.checkpoint import load_weights
from imoe.cli import main
from imoe.errors import UserError
from imoe.models import MoELM
from imoe.pretrained import WeightAdapter, load_pretrained, save_pretrained
from imoe.pretrained.folders import write_safetensors
from imoe.registry import ADAPTERS, MODELS
from tests.parallel.runs import train_all
from tests.pretrained.test_adapters import FAMILIES, VISION, mixtral_config
from tests.released.make import STRIPES
from tests.toys import toy_config


class Tied(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.width = width
        self.embedding = nn.Embedding(5, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.head = nn.Linear(width, 5, bias=False)
        self.head.weight = self.embedding.weight


@pytest.fixture
def register(monkeypatch):
    def register(**members):
        ADAPTERS.import_from_location()
        monkeypatch.setitem(ADAPTERS.module_dict, 'tied', type('Mine', (WeightAdapter,), members))

    return register


@pytest.mark.parametrize('stored', ['twice', 'once', 'different'])
def test_tied_weights_stay_tied_unless_the_stored_ones_differ(tmp_path, register, stored):
    register(model_class=Tied)
    model = Tied()
    save_pretrained(model, tmp_path)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    expected['head.weight'] += stored == 'different'
    kept = {name: tensor for name, tensor in expected.items() if stored != 'once' or name != 'head.weight'}
    save_file(kept, tmp_path / 'model.safetensors')
    loaded = load_pretrained(tmp_path)
    assert_close(dict(loaded.state_dict()), expected, rtol=0, atol=0)
    assert (loaded.head.weight is loaded.embedding.weight) == (stored != 'different')
    assert all(parameter.requires_grad for parameter in loaded.parameters())


@pytest.mark.parametrize(
    ('members', 'message'),
    [
        (dict(model_class=Tied, names={'embedding': 'a', 'head': 'a'}), r'head\.weight as a\.weight, which'),
        (dict(model_class=Tied, names={'layers.{}': 'block'}), r'layers\.1\.weight as block\.weight, which'),
        (dict(model_class=Tied, config_keys={'widht': 'n_embd'}), r"Mine\.config_keys .*'widht'"),
        ({}, 'Mine has no model_class'),
    ],
)
def test_a_faulty_adapter_writes_nothing(tmp_path, register, members, message):
    register(**members)
    with pytest.raises(UserError, match=message):
        save_pretrained(Tied(), tmp_path / 'export')
    assert not (tmp_path / 'export').exists()


def test_what_a_subclass_adds_is_left_out_of_mixtrals_folder_with_a_warning(tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr('imoe.logs.logger.warning', lambda message, *arguments: logged.append(message))
    model = FAMILIES['mixtral']()
    expected = dict(model.state_dict())
    model.value = nn.Linear(16, 1)
    model.save_pretrained(tmp_path)
    (warning,) = logged
    assert "2 of the model's tensors, such as value.weight" in warning
    assert_close(dict(MoELM.from_pretrained(tmp_path).state_dict()), expected, rtol=0, atol=0)
    assert load_weights(model, tmp_path).missing == ['value.weight', 'value.bias']

    model.head = nn.Sequential(model.head)
    with pytest.raises(UserError, match=r'has no head\.weight, which its format needs'):
        model.save_pretrained(tmp_path)


def test_a_models_own_save_pretrained_is_given_no_overflowed_weight(tmp_path, monkeypatch, capsys):
    class Large(MoELM):
        def reset_parameters(self):
            super().reset_parameters()
            self.embedding.weight.data[0, 0] = 1e5

        def save_pretrained(self, folder, max_shard_size, **config):
            super().save_pretrained(folder, max_shard_size)

    monkeypatch.setitem(MODELS.module_dict, 'MoELM', Large)
    train_all([mixtral_config(tmp_path / 'run', total_iters=1)])
    command = ['export', str(tmp_path / 'run'), str(tmp_path / 'export'), '--dtype']
    assert main([*command, 'fp16'])
    assert 'embedding.weight has values that are too large' in capsys.readouterr().err
    assert not main([*command, 'bf16'])
    assert {t.dtype for t in load_file(tmp_path / 'export/model.safetensors').values()} == {torch.bfloat16}


def test_a_folder_of_the_wrong_kind_is_named_as_such(tmp_path):
    model = FAMILIES['mixtral']()
    model.save_pretrained(tmp_path)
    with pytest.raises(UserError, match='it is an exported model'):
        imoe.load_model(tmp_path)
    (tmp_path / 'config.json').write_text(json.dumps({'model_type': 'other'}))
    with pytest.raises(UserError, match="model_type='other', which MoELM cannot read"):
        load_weights(model, tmp_path)
    with pytest.raises(UserError, match=r"model_type='other'.*'mixtral'.*--import MODULE"):
        load_pretrained(tmp_path)


def test_a_single_element_with_any_stride_is_written(tmp_path):
    tensors = {'one': torch.arange(1.0, 9)[::3][1:2], 'none': torch.zeros(0, 2), 'scalar': torch.tensor(3)}
    write_safetensors(tensors, tmp_path / 'file')
    assert_close(load_file(tmp_path / 'file'), tensors, rtol=0, atol=0)


@pytest.mark.filterwarnings('error:.*non-meta parameter')
def test_batch_norm_is_exported_without_a_warning(tmp_path):
    model = dict(type='ViTClassifier', num_classes=4, pool='class', batch_norm=True, **VISION)
    train_all([toy_config(tmp_path, model=model, train_data=STRIPES, val_data=None, total_iters=1)])
    assert not main(['export', str(tmp_path), str(tmp_path / 'export')])
    pixels = torch.rand(2, 3, 8, 8)
    expected = imoe.load_model(tmp_path)(pixels).predictions['logits']
    assert_close(load_pretrained(tmp_path / 'export')(pixels).predictions['logits'], expected)
