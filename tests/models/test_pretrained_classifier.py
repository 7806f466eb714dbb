"""``PretrainedClassifier`` and the shipped DINOv2 config, on tiny random models, against transformers."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import imoe
from imoe.builder.evaluation import evaluate_checkpoint
from imoe.config import load_config
from imoe.errors import ConfigError, UserError
from imoe.models import PretrainedClassifier
from tests.toys import records

SIZES = dict(hidden_size=8, num_attention_heads=2, image_size=28, patch_size=14, initializer_range=0.3)


def saved(folder, model):
    model.save_pretrained(folder)
    return model.eval()


def dinov2(folder, layers=1, **options):
    config = transformers.Dinov2Config(num_hidden_layers=layers, **SIZES, **options)
    return saved(folder, transformers.Dinov2Model(config))


@pytest.mark.parametrize('swiglu', [False, True])
def test_the_shipped_config_starts_as_transformers_and_trains_tests_and_predicts(tmp_path, swiglu):
    backbone = dinov2(tmp_path / 'dinov2', layers=2, use_swiglu_ffn=swiglu)
    for name, colour in ('blue', 2), ('red', 0):
        (tmp_path / 'images' / name).mkdir(parents=True)
        pixels = np.zeros((30, 40, 3), np.uint8)
        pixels[..., colour] = 255
        Image.fromarray(pixels).save(tmp_path / 'images' / name / 'one.png')
    options = {
        'model.path': str(tmp_path / 'dinov2'),
        'model.num_classes': 2,
        'upcycle.targets': ['mlp'],
        'train_data.dataset.files': str(tmp_path / 'images'),
        'val_data.dataset.files': str(tmp_path / 'images'),
        'log_config': dict(period=1, tensorboard=False),
        'total_epochs': 2,
        'model_device': 'cpu',
        'work_dir': str(tmp_path / 'run'),
    }
    config = load_config('finetune/dinov2_experts', options)
    runner = imoe.build_runner(config)
    pixels = torch.randn(2, 3, 42, 42)
    found = runner.model.network.dinov2(pixels).last_hidden_state
    torch.testing.assert_close(found, backbone(pixels).last_hidden_state, atol=1e-5, rtol=1e-5)
    trained = [parameter for parameter in runner.model.parameters() if parameter.requires_grad]
    logits = runner.model(pixels).predictions['logits']
    torch.autograd.grad(logits.sum(), trained)  # It raises if one is unused, as DDP would.

    runner.train()
    assert len(records(tmp_path / 'run', 'train')[0]['expert_load']) == 2
    shutil.rmtree(tmp_path / 'dinov2')  # The checkpoint has all that it needs.
    scores = evaluate_checkpoint(config, tmp_path / 'run')
    assert scores['loss'] == pytest.approx(records(tmp_path / 'run', 'val')[-1]['loss'])
    assert imoe.load_model(tmp_path / 'run').class_names == ['blue', 'red']
    assert len(imoe.Predictor(tmp_path / 'run').predict(tmp_path / 'images')) == 2
    with pytest.raises(UserError, match='No Hugging Face format holds the experts'):
        runner.model.save_pretrained(tmp_path / 'export')


def test_a_classifier_keeps_or_replaces_its_head_and_exports(tmp_path):
    config = transformers.ViTConfig(
        num_hidden_layers=1, intermediate_size=8, id2label={0: 'cat', 1: 'dog'}, **SIZES
    )
    reference = saved(tmp_path / 'vit', transformers.ViTForImageClassification(config))
    pixels = torch.randn(2, 3, 28, 28)
    model = PretrainedClassifier(tmp_path / 'vit')
    assert model.class_names == ['cat', 'dog']
    torch.testing.assert_close(model(pixels).predictions['logits'], reference(pixels).logits)

    model = PretrainedClassifier(tmp_path / 'vit', num_classes=2)
    assert not torch.equal(model.network.classifier.weight, reference.classifier.weight)
    model.save_pretrained(tmp_path / 'export')
    exported = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / 'export')
    torch.testing.assert_close(model(pixels).predictions['logits'], exported(pixels).logits)


def test_mistakes(tmp_path):
    dinov2(tmp_path)
    with pytest.raises(ConfigError, match=r'num_classes: is required, since .* has no classification head'):
        PretrainedClassifier(tmp_path)
    transformers.Dinov2Config(num_hidden_layers=2, **SIZES).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r'tensor dinov2\.encoder\.layer\.1\..* is missing'):
        PretrainedClassifier(tmp_path, 2)
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(
        ConfigError, match=r"path: .*config.json: found model_type='gpt2'.*no image classifier"
    ):
        PretrainedClassifier(tmp_path, 2)
