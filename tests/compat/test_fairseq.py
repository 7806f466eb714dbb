"""fairseq's configs for data2vec 2.0."""

import logging
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from imoe.arguments import parameters_of
from imoe.builder import check_config
from imoe.cli import main
from imoe.compat import translate_file
from imoe.compat.fairseq.table import TABLE
from imoe.data.text.fairseq_file import Dictionary
from imoe.errors import UserError
from imoe.models.data2vec2 import Data2VecText
from imoe.models.data2vec2.decoder import ConvDecoder
from imoe.models.data2vec2.encoder import Dropouts
from imoe.models.data2vec2.teacher import Averaging, Guards
from imoe.registry import MODELS
from imoe.solver import build_optimizer
from tests.compat.checks import assert_every_mapped_key_matters
from tests.compat.twin_runs import assert_resumes_and_converts, rates_of
from tests.data.text.test_blocks import binarise

SMALL = """
task: {_name: masked_lm, data: corpus, tokens_per_sample: 64, skip_masking: true, d2v2_multi: true}
dataset: {batch_size: 3}
criterion: {_name: model}
optimization: {max_update: 50, lr: [5e-4], update_freq: [2]}
optimizer: {_name: adam, adam_betas: '(0.9,0.98)'}
lr_scheduler: {_name: cosine, warmup_updates: 10}
model:
  _name: data2vec_multi
  supported_modality: TEXT
  modalities:
    text: {mask_length: 1, prenet_depth: 0}
"""
TEXT = 'model.modalities.text'
WORLD = 'distributed_training.distributed_world_size'


def group(name, rate):
    sections = 'optimizer: {_name: adam}, lr_scheduler: {_name: cosine, warmup_updates: 3}'
    return f'optimizer.groups.{name}={{lr_float: {rate}, {sections}}}'


COMPOSITE = ['optimizer._name=composite', 'lr_scheduler._name=pass_through', group('default', 0.1)]


@pytest.fixture
def small(tmp_path):
    (tmp_path / 'small.yaml').write_text(SMALL)
    return tmp_path / 'small.yaml'


@pytest.fixture
def original(shared):
    return shared / 'upstream-configs/fairseq/large_text_only_task.yaml'


def test_the_originals_defaults_are_in_force(small):
    config, report, name = translate_file(small, world_size=4)
    assert name == 'fairseq'
    assert '50,265' in report.assumptions[0]

    def data(split):
        dataset = dict(type='TextBlocks', files=f'corpus/{split}', seq_len=64)
        return dict(dataset=dataset, batch_size=3, num_workers=1)

    assert config == dict(
        model=dict(
            type='Data2VecText',
            vocab_size=50265,
            num_layers=8,
            norm_eps=1e-6,
            num_masks=1,
            mask_ratio=0.7,
            loss_scale=None,
            decoder=dict(hidden_size=384, kernel_size=5, groups=16, residual=True, projection_layers=1),
            ema=dict(decay=0.999, end_decay=0.9999, anneal_iters=50),
            targets=dict(layer_norms=[]),
        ),
        train_data=data('train') | dict(global_batch_size=24),
        val_data=data('valid'),
        eval_iter_period=5000,
        by_iter=True,
        total_iters=50,
        optimizer=dict(type='FairseqAdam', lr=5e-4, betas=(0.9, 0.98), eps=1e-8),
        lr_config=dict(policy='FairseqCosine', warmup_updates=10),
        checkpoint_config=dict(iter_period=5000),
        log_config=dict(period=100, tensorboard=False),
        seed=1,
    )
    check_config(config)


MODEL_KEYS = {key: rule for key, rule in TABLE.items() if rule.is_copied and key.startswith('model.')}


def test_the_defaults_that_are_left_out_are_the_models():
    owners = {
        '': Data2VecText,
        'dropout': Dropouts,
        'decoder': ConvDecoder,
        'ema': Averaging,
        'guards': Guards,
    }
    assert len(MODEL_KEYS) == 29
    for key, rule in MODEL_KEYS.items():
        section, _, name = rule.detail.removeprefix('model.').rpartition('.')
        assert parameters_of(owners[section])[0][name].default == rule.omit, key


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16'])
@pytest.mark.parametrize(
    'text', ['a 3\nb 2\n', 'a 3\r\n\r\né\x85x 2', '<mask> 0\na 1\na 0 #fairseq:overwrite\n']
)
def test_the_vocabulary_is_the_dictionarys(small, tmp_path, text, encoding):
    (tmp_path / 'dict.txt').write_bytes(text.encode(encoding))
    config, report, _ = translate_file(small, [f'task.data={tmp_path}:other'])
    assert config['model']['vocab_size'] == Dictionary(tmp_path / 'dict.txt').vocab_size == 7
    assert config['train_data']['dataset']['files'] == [f'{tmp_path}/train', 'other/train']
    assert not report.assumptions


def test_an_assumed_vocabulary_that_is_too_large_does_not_pass_in_silence(small, caplog):
    with torch.device('meta'):
        model = MODELS.build(translate_file(small).config['model'], 'model')
    with caplog.at_level(logging.WARNING):
        model.bind_datasets(SimpleNamespace(vocab_size=41), None)
    assert 'is 50265, but train_data has only 41' in caplog.text


def test_a_vocabulary_that_is_given_is_not_assumed(small, capsys):
    assert not main(['train', str(small), '--dry-run', '--cfg-options', 'model.vocab_size=99'])
    assert '50,265' not in capsys.readouterr().out


def test_the_files_batch_is_kept_on_fewer_processes(small):
    config, report, _ = translate_file(small, [f'{WORLD}=8', 'common.fp16=true'], world_size=2)
    assert config['train_data']['global_batch_size'] == 48
    assert config['fp16'] == dict(init_scale=128, growth_interval=1024, min_scale=1e-4)
    assert any('each accumulates 8' in line for line in report.differences)
    with pytest.raises(UserError, match=f'{WORLD}.*divisor of 16'):
        translate_file(small, [f'{WORLD}=8'], world_size=3)


def test_the_settings_of_a_cluster_change_nothing(small):
    sets = [f'distributed_training.{key}=8' for key in ('distributed_port', 'nprocs_per_node')]
    sets += ['common.log_file=a.log', 'dataset.data_buffer_size=10']
    config = translate_file(small, [*sets, 'distributed_training.find_unused_parameters=true']).config
    assert config == translate_file(small).config | dict(find_unused_parameters=True)
    check_config(config)


def test_the_decoder_as_a_group(small):
    sets = [*COMPOSITE, group('decoder', 0.5)]
    assert 'groups' not in translate_file(small, sets).config['optimizer']
    config = translate_file(small, [*sets, 'model.decoder_group=true', 'model.depth=1']).config
    check_config(config)
    with torch.device('meta'):
        model = MODELS.build(config['model'], 'model')
    for found in build_optimizer(model, config['optimizer']).param_groups:
        assert {0.5 if name.startswith('decoder.') else 0.1 for name in found['param_names']} == {found['lr']}


@pytest.mark.parametrize(
    'sets',
    [
        ['model.supported_modality=AUDIO'],
        ['model.supported_modality=IMAGE'],
        ['model._name=data2vec_text_classification'],
        ['model._name=data2vec_audio'],
        ['task._name=sentence_prediction'],
        ['task.skip_masking=false'],
        ['task.tokens_per_sample=513'],
        ['model.layer_norm_first=true'],
        [f'{TEXT}.mask_length=5'],
        ['optimization.update_freq=[1, 2]'],
        ['optimization.update_freq=[]'],
        ['optimizer.adam_betas=(0.9)'],
        ['optimizer._name=sgd'],
        ['lr_scheduler._name=polynomial_decay'],
        ['dataset.valid_subset=a,b'],
        [*COMPOSITE, 'lr_scheduler._name=cosine'],
    ],
    ids=lambda sets: sets[-1],
)
def test_refused_by_name(small, sets):
    with pytest.raises(UserError, match=sets[-1].partition('=')[0]):
        translate_file(small, sets)


def test_a_default_that_imoe_lacks_is_refused(small):
    small.write_text(SMALL.replace(', prenet_depth: 0', ''))
    with pytest.raises(UserError, match='prenet_depth: 4 is not supported'):
        translate_file(small)


def test_every_mapped_key_of_a_sibling_matters(small):
    sets = [f'{key}={rule.default}' for key, rule in MODEL_KEYS.items() if rule.default is not None]
    sets += ['model.mlp_ratio=2', 'dataset.validate_interval_updates=5', 'dataset.batch_size_valid=2']
    sets += ['checkpoint.save_dir=a', 'checkpoint.finetune_from_model=b.pt', 'lr_scheduler.min_lr=1e-6']
    fractions = {key: 0.3 for key, rule in MODEL_KEYS.items() if rule.default == 0}
    assert_every_mapped_key_matters(small, sets, fractions | {'optimizer.adam_betas': '(0.9, 0.99)'})


def test_every_mapped_key_of_the_original_matters(original):
    alternatives = {'common.tensorboard_logdir': None, 'task.sample_break_mode': 'complete'}
    assert_every_mapped_key_matters(original, alternatives=alternatives)


def test_the_original(original, capsys):
    config = translate_file(original).config
    assert config['train_data']['global_batch_size'] == 64
    assert config['fp16'] == dict(init_scale=128, growth_interval=512, min_scale=1e-6)
    assert config['model']['targets'] == dict(layer_norms=['layer'], final_norms=['instance'])
    assert config['optimizer'] == dict(
        type='FairseqAdam', lr=1e-4, betas=(0.9, 0.98), eps=1e-6, weight_decay=0.01
    )
    expected = {0: 0, 1: 2.5e-8, 3999: 9.9975e-5, 4000: 1e-4, 100_000: 9.373382449e-5, 302_000: 5e-5}
    expected |= {500_000: 6.786849133e-6, 600_000: 1e-5}
    assert rates_of(config, expected, config['total_iters']) == pytest.approx([*expected.values()], rel=1e-9)
    assert not main(['train', str(original), '--dry-run'])
    assert '385,379,584' in capsys.readouterr().out


def test_the_base_size(original):
    sets = ['model.depth=12', 'model.num_heads=12', 'model.embed_dim=768', 'model.average_top_k_layers=12']
    with torch.device('meta'):
        model = MODELS.build(translate_file(original, sets).config['model'], 'model')
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == 152_961_792


def binarise_wikitext(source, folder):
    """As fairseq's binariser does, with the test split for training."""
    splits = dict(train='test.txt', valid='valid.txt')
    lines = {split: (source / name).read_text('utf-8').splitlines() for split, name in splits.items()}
    counts = Counter(word for line in lines['train'] for word in line.split() if word != '<unk>')
    entries = sorted(counts.items(), key=lambda entry: (-entry[1], entry[0]))
    entries += [(f'madeupword{n:04}', 0) for n in range(-(len(entries) + 4) % 8)]
    folder.mkdir()
    (folder / 'dict.txt').write_text(''.join(f'{word} {count}\n' for word, count in entries), 'utf-8')
    ids = {word: index for index, (word, _) in enumerate(entries, 4)}
    for split, texts in dict(lines, valid=lines['valid'][:10]).items():
        binarise(folder / split, [[*(ids.get(word, 3) for word in line.split()), 2] for line in texts])


@pytest.mark.slow
def test_the_original_trains_evaluates_resumes_and_converts(original, shared, tmp_path):
    binarise_wikitext(shared / 'data/wikitext-2', tmp_path / 'corpus')
    sets = [f'task.data={tmp_path}/corpus', 'task.tokens_per_sample=32', f'{WORLD}=2', 'common.fp16=false']
    sets += ['model.depth=2', 'model.num_heads=2', 'model.embed_dim=16', f'{TEXT}.decoder.decoder_dim=8']
    sets += ['optimization.max_update=4', 'checkpoint.save_interval_updates=2', 'common.log_interval=1']
    sets += ['dataset.disable_validation=false', 'dataset.num_workers=0']
    log = assert_resumes_and_converts(original, sets, ['log_level=INFO'], tmp_path, middle=2)
    assert [line['iter'] for line in log if line['mode'] == 'val'] == [2, 4]
    rates = [line['lr'] for line in log if line['mode'] == 'train']
    assert rates == pytest.approx([0, 2.5e-8, 5e-8, 7.5e-8])
