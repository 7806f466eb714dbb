"""Whole runs: resuming, several ranks, pictures and rates."""

import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from imoe.builder import evaluate_checkpoint, load_model
from imoe.checkpoint import Checkpoint
from imoe.cli import main
from imoe.errors import ConfigError
from imoe.models import MAE
from tests.models.mae.tiny import MOE, run_config
from tests.parallel.runs import assert_identical_run, assert_same_run, on_ranks, train_all
from tests.toys import records, train


def picture(work_dir, iteration):
    return np.asarray(Image.open(work_dir / 'pictures' / f'iter_{iteration}.png')).astype(int)


@pytest.mark.parametrize('labelled', [False, True])
@pytest.mark.parametrize('moe', [None, MOE])
def test_resume_is_exact(tmp_path, labelled, moe):
    changes = dict(model__moe=moe, model__drop_path=0.2, optimizer=dict(type='AdamW', lr=0.01))
    if labelled:
        changes |= dict(model__batch_norm=True, train_data__dataset__mixup=dict(alpha=1.0))
    train_all([run_config(tmp_path / 'whole', labelled, **changes)])
    train_all([run_config(tmp_path / 'cut', labelled, **changes)])
    for name in ('iter_4', 'best'):
        shutil.rmtree(tmp_path / 'cut' / 'checkpoints' / name)
    train_all([run_config(tmp_path / 'cut', labelled, **changes)], resume=True)
    assert_identical_run(tmp_path / 'cut', tmp_path / 'whole')


def test_masks_do_not_depend_on_the_batch_split_or_on_the_hook(tmp_path):
    changes = dict(train_data__batch_size=8, val_data__batch_size=512, custom_hooks=[], recompute=True)
    train_all(
        [run_config(tmp_path / 'a', model__moe=MOE), run_config(tmp_path / 'b', model__moe=MOE, **changes)]
    )
    assert_same_run(tmp_path / 'a', tmp_path / 'b')


@pytest.mark.slow
def test_two_ranks_equal_one(tmp_path):
    layouts = [{}, dict(fsdp=True), dict(expert=2), dict(fsdp=True, expert=2)]
    runs = []
    for number, (labelled, moe) in enumerate([(False, None), (False, MOE), (True, None), (True, MOE)]):
        train_all([run_config(single := tmp_path / str(number), labelled, model__moe=moe)])
        for index, layout in enumerate(layouts[: 4 if moe else 2]):
            folder = tmp_path / f'{number}_{index}'
            runs.append((folder, single, run_config(folder, labelled, model__moe=moe, parallel=layout)))
    half = dict(model__moe=MOE, bf16=True, parallel=dict(fsdp=True), val_data=None, total_iters=2)
    halves = {number: run_config(tmp_path / f'half_{number}', number == 3, **half) for number in (1, 3)}
    on_ranks(2, train_all, [*(config for _, _, config in runs), *halves.values()])
    for number in halves:
        found, expected = (records(tmp_path / name)[1]['loss'] for name in (f'half_{number}', str(number)))
        assert found == pytest.approx(expected, rel=0.02)
    for folder, single, config in runs:
        assert_same_run(folder, single)
        if config['custom_hooks']:
            assert abs(picture(folder, 4) - picture(single, 4)).max() <= 1


def test_bf16_stays_near_fp32(tmp_path):
    for name, bf16 in (('full', False), ('half', True)):
        train_all([run_config(tmp_path / name, model__moe=MOE, bf16=bf16, val_data=None, total_iters=2)])
    assert records(tmp_path / 'half')[1]['loss'] == pytest.approx(
        records(tmp_path / 'full')[1]['loss'], rel=0.02
    )


def test_pictures_go_to_files_and_to_tensorboard(tmp_path):
    files = tmp_path / 'files'
    files.mkdir()
    Image.new('RGB', (32, 32), (200, 30, 90)).save(files / 'a.png')
    dataset = dict(type='LabelledImages', files=str(files), labelled=False)
    train_all([run_config(tmp_path / 'run', val_data__dataset=dataset, log_config__tensorboard=True)])
    sheet = picture(tmp_path / 'run', 3)
    assert sheet.shape == (3 * 96 + 4, 96, 3)
    assert (sheet[:96] == (200, 30, 90)).all()
    assert (sheet[98:194] == (200, 30, 90)).all(-1).mean() == 0.25
    events = EventAccumulator(str(tmp_path / 'run' / 'tensorboard')).Reload()
    assert [image.step for image in events.Images('pictures')] == [3, 4]

    before = records(tmp_path / 'run', 'val')[-1]
    (files / 'b.png').write_text('damaged')
    after = evaluate_checkpoint(run_config(tmp_path / 'run', val_data__dataset=dataset), tmp_path / 'run')
    assert after == pytest.approx(dict(loss=before['loss'], unreadable=1))


def test_a_probe_changes_only_its_head_and_keeps_the_class_names(tmp_path):
    train_all([run_config(tmp_path / 'mae', val_data=None)])
    probe = dict(model__pool='class', model__batch_norm=True, optimizer__frozen=['encoder.*'])
    train_all([run_config(tmp_path / 'probe', True, load_from=str(tmp_path / 'mae'), **probe)])
    before, model = Checkpoint(tmp_path / 'mae').weights(), load_model(tmp_path / 'probe')
    assert all(
        torch.equal(value, before[f'encoder.{name}']) for name, value in model.encoder.state_dict().items()
    )
    assert model.head.bias.any()
    assert model.class_names == ['vertical', 'rising', 'horizontal', 'falling']


@pytest.mark.parametrize(
    ('labelled', 'changes', 'message'),
    [
        (False, dict(train_data__dataset__labelled=True), 'train_data.dataset.labelled: must be False'),
        (True, dict(val_data__dataset__labelled=False), 'val_data.dataset.labelled: must be True'),
        (True, dict(custom_hooks=[dict(type='PictureHook')]), 'ViTClassifier has none'),
        (True, dict(model__batch_norm=True, train_data__batch_size=1), 'batch_norm needs two'),
        (True, dict(auto_scale_lr=dict(base_batch_size=0)), 'auto_scale_lr.base_batch_size'),
        (True, dict(auto_scale_lr=dict(base_batch_size=1), optimizer=dict(type='Adam')), 'optimizer.lr'),
        (True, dict(lr_config=dict(policy='ConstantSchedule', warmup_epochs=1)), 'has no warm-up'),
        (True, dict(lr_config=dict(policy='WarmupCosine', warmup_epochs=-1)), 'lr_config.warmup_epochs'),
        (
            True,
            dict(lr_config=dict(policy='WarmupCosine', warmup_epochs=1, num_warmup_steps=1)),
            'as well as',
        ),
    ],
)
def test_mistakes(tmp_path, labelled, changes, message):
    with pytest.raises(ConfigError, match=message):
        train_all([run_config(tmp_path, labelled, **changes)])


@pytest.mark.parametrize(('length', 'warmup'), [(dict(total_epochs=4), 6), (dict(total_iters=12), 5)])
def test_rates_follow_the_batch_size_and_the_epochs(tmp_path, length, warmup):
    """20 samples in updates of 8: an epoch is 3 updates, or 2.5 where they run across its end."""
    runner = train(
        tmp_path,
        train_data__dataset__size=20,
        gradient_accumulation_steps=2,
        optimizer=dict(type='SGD', lr=0.01, groups=dict(bias=dict(params=['bias'], type='SGD', lr=0.03))),
        auto_scale_lr=dict(base_batch_size=2),
        lr_config=dict(policy='WarmupCosine', warmup_epochs=2),
        **length,
    )
    cosine = [(1 + math.cos(math.pi * step / (12 - warmup))) / 2 for step in range(12 - warmup)]
    expected = [0.04 * factor for factor in [step / warmup for step in range(warmup)] + cosine]
    assert [line['lr'] for line in records(tmp_path, 'train')] == pytest.approx(expected)
    assert runner.optimizer.param_groups[1]['lr'] == pytest.approx(3 * expected[-1])


def test_the_export_command_averages_experts_only_when_asked(tmp_path, capsys):
    train_all([run_config(tmp_path / 'run', model__moe=MOE, val_data=None, total_iters=1)])
    command = ['export', str(tmp_path / 'run'), str(tmp_path / 'dense')]
    assert main(command) == 2
    assert '--average-experts' in capsys.readouterr().err
    assert not main([*command, '--average-experts'])
    experts = load_model(tmp_path / 'run').encoder.layers[0].feed_forward.experts
    dense = MAE.from_pretrained(tmp_path / 'dense').encoder.layers[0].feed_forward
    torch.testing.assert_close(dense.down.weight, experts.down_weight.mean(0))


def test_testing_refuses_data_whose_classes_stand_elsewhere_than_in_training(tmp_path):
    config = run_config(tmp_path, True)
    train_all([config])
    names = load_model(tmp_path).class_names
    config['val_data'] = config['val_data'] | dict(
        dataset=dict(type='LabelledImages', files=str(tmp_path / 'pictures'), class_names=names[::-1])
    )
    (tmp_path / 'pictures' / names[0]).mkdir(parents=True)
    Image.new('RGB', (8, 8)).save(tmp_path / 'pictures' / names[0] / 'one.png')
    with pytest.raises(ConfigError, match='in the model'):
        evaluate_checkpoint(config, tmp_path)
