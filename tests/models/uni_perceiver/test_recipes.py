"""The full-size recipes, with a tiny model, on small files in the layouts that they name."""

import json
import math
import shutil
import tarfile
from pathlib import Path

import av
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from imoe.builder import build_runner, evaluate_checkpoint, load_model
from imoe.checkpoint import Checkpoint
from imoe.checkpoint.part import Weights
from imoe.cli import main
from imoe.config import load_config
from imoe.errors import ConfigError, UserError
from tests.models.uni_perceiver.tiny import RECIPES
from tests.toys import records

pytestmark = pytest.mark.slow

SIZES = dict(vocab_size=258, hidden_size=32, num_layers=1, num_heads=4, ffn_hidden_size=64, patch_size=112)
WORDS = ['cat', 'dog', 'eel', 'fox']
ENTAILS = ['not_entailment', 'entailment']
GLUE = dict(  # The folder, a row of it, and the labels in the order of the recipe's words.
    cola=('CoLA', 'gj04\t{y}\t*\t{a}', '01'),
    sst2=('SST-2', '{a}\t{y}', '01'),
    mrpc=('MRPC', '{y}\t7\t8\t{a}\t{b}', '01'),
    qqp=('QQP', '6\t7\t8\t{a}\t{b}\t{y}', '01'),
    qnli=('QNLI', '7\t{a}\t{b}\t{y}', ENTAILS),
    rte=('RTE', '7\t{a}\t{b}\t{y}', ENTAILS),
    mnli=('MNLI', 'x\t' * 8 + '{a}\t{b}\t{votes}{y}', ['contradiction', 'neutral', 'entailment']),
)


def place(name):
    (path := Path('data', name)).parent.mkdir(parents=True, exist_ok=True)
    return path


def write(name, *lines):
    place(name).write_text(''.join(f'{x if isinstance(x, str) else json.dumps(x)}\n' for x in lines))


def pictures(folder):
    for number, word in enumerate(WORDS):
        Image.new('RGB', (12, 10), (80 * number, 0, 99)).save(place(f'{folder}/{word}.jpg'))


def karpathy(name, splits, **folder):
    sentences = {word: [dict(raw=f'A {word}.'), dict(raw=f'One {word}')] for word in WORDS}
    images = [
        dict(folder, filename=f'{word}.jpg', split=split, sentences=sentences[word])
        for word, split in zip(WORDS, splits, strict=True)
    ]
    write(name, dict(images=images))


def videos(folder, classes):
    database = {}
    for subset, word in ('training', 'cat'), ('training', 'dog'), ('validation', 'dog'):
        database[f'{subset}.{word}.avi'] = dict(subset=subset, annotations=dict(label=word))
        with av.open(place(f'{folder}/{subset}/{word}/{subset}.{word}.avi'), 'w') as file:
            stream = file.add_stream('mpeg4', rate=30, width=16, height=16)
            frame = av.VideoFrame.from_image(Image.new('RGB', (16, 16), 'red' if word == 'cat' else 'blue'))
            file.mux([*stream.encode(frame), *stream.encode()])
    write(f'{folder}/annotation.json', dict(database=database))
    names = [*WORDS, *(f'c{number}' for number in range(4, classes))]
    write(f'{folder}/category_mapping.txt', *(f'{name}\t{number}' for number, name in enumerate(names)))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shrunk(name, work_dir='run', **sizes):
    config = load_config(RECIPES / f'{name}.py').to_dict()
    config['model'] |= dict(SIZES | sizes, tokenizer='bytes')
    config['lr_config']['num_warmup_steps'] = 0
    for data in filter(None, map(config.get, ['train_data', 'val_data'])):
        data['num_workers'] = 0
        for task in data.get('tasks', {'': data}).values():
            task['batch_size'] = 2
    quiet = dict(log_config=dict(period=1, tensorboard=False), model_device='cpu', seed=0)
    return config | quiet | dict(fp16=None, total_iters=2, work_dir=work_dir)


def train(config, resume=False):
    (runner := build_runner(config, resume)).train()
    losses = [line['loss'] for line in records(config['work_dir'])]
    assert losses and all(0 < loss < math.inf for loss in losses)
    return runner


def test_pretraining():
    for folder in 'imagenet22k', 'yfcc', 'cc3m', 'loose', 'visual_genome', 'coco/val2014', 'sbu':
        pictures(folder)
    write('imagenet22k/train.txt', *(f'{word}.jpg {number}' for number, word in enumerate(WORDS)))
    write('imagenet22k/class_names.txt', *WORDS)
    videos('kinetics700', 4), videos('moments', 4)
    write('bookswiki.txt', 'One line of a book.', '', 'And one more.')
    write('yfcc/train.jsonl', *(dict(image=f'{w}.jpg', caption=[w], title=w, description='') for w in WORDS))
    write('cc3m/train.jsonl', *(dict(image=f'{word}.jpg', caption=['a', word]) for word in WORDS))
    write('visual_genome/captions.json', dict(phrase={'1': ['a cat', 'fur']}, subset={'1': 'cat.jpg'}))
    write('sbu/captions.json', {f'{word}.jpg': f'my {word}' for word in WORDS})
    karpathy('coco/dataset_coco.json', ['train', 'restval', 'val', 'test'], filepath='val2014')
    write('loose/cat.txt', '<PERSON> and a cat')
    with tarfile.open(place('cc12m/0000.tar'), 'w') as shard:
        shard.add(place('loose/cat.jpg'), '0.jpg'), shard.add(place('loose/cat.txt'), '0.txt')

    config = shrunk('pretraining')
    config['train_data'] |= dict(sampling='round_robin', global_micro_batches=8)  # Each task has one turn.
    for task in config['train_data']['tasks'].values():
        del task['weight']
    train(config)
    logged = {key.removesuffix('/loss') for line in records('run') for key in line if key.endswith('/loss')}
    assert logged == set(config['model']['tasks']) and len(logged) == 16


@pytest.mark.parametrize('name', ['imagenet', 'pretraining', 'glue/sst2', 'kinetics400_prompts'])
def test_the_options_that_make_a_recipe_dense(name):
    options = ['model.moe=None', "optimizer.paramwise_cfg.custom_keys={'gate.':None}", 'model.num_layers=1']
    options += ['optimizer.frozen=[]'] * name.endswith('prompts')
    assert main(['train', str(RECIPES / f'{name}.py'), '--dry-run', '--cfg-options', *options]) == 0


def test_coco_captioning():
    pictures('coco/val2014')
    karpathy('coco/dataset_coco.json', ['train', 'restval', 'val', 'test'], filepath='val2014')
    assert train(shrunk('coco_captioning')).loader.size == 3
    assert {'bleu4', 'cider'} < records('run', 'val')[-1].keys()


def test_flickr30k_retrieval():
    pictures('flickr30k/images')
    karpathy('flickr30k/dataset_flickr30k.json', ['train', 'val', 'test', 'test'])
    assert train(shrunk('flickr30k_retrieval')).loader.size == 2
    assert records('run', 'val')[-1]['t2i_r5'] == 1


@pytest.mark.parametrize('name', GLUE)
def test_glue(name):
    folder, row, labels = GLUE[name]
    for split, votes in ('train', 1), ('dev_matched' if name == 'mnli' else 'dev', 5):
        rows = [row.format(a='"One, he said.', b='Two.', y=y, votes='neutral\t' * votes) for y in labels]
        header = '\t'.join(f'column{number}' for number in range(rows[0].count('\t') + 1))
        write(f'glue/{folder}/{split}.tsv', *[header][: name != 'cola'], *rows)
    runner = train(shrunk(f'glue/{name}'))
    texts = ['"One, he said.', 'Two.'][: 1 + ('{b}' in row)]
    for data in runner.loader.dataset, runner.evaluator.loader.dataset:
        assert [(list(s['texts']), s['labels']) for s in data] == [(texts, y) for y in range(len(labels))]
    assert records('run', 'val')[-1]['accuracy'] == pytest.approx(1 / len(labels))  # The rows read the same.


def test_evaluation_numbers_its_labels_as_training_did():
    write('glue/SST-2/train.tsv', 'text\tlabel', 'Dull.\tnegative', 'Fun.\tpositive')
    write('glue/SST-2/dev.tsv', 'text\tlabel', 'Fine.\tpositive')
    config = shrunk('glue/sst2')
    assert train(config).evaluator.loader.dataset[0]['labels'] == 1
    with pytest.raises(ConfigError, match='give it class_names'):
        evaluate_checkpoint(config, 'run')
    write('glue/SST-2/dev.tsv', 'text\tlabel', 'Poor.\t0')  # A number is clear without the others.
    assert 'accuracy' in evaluate_checkpoint(config, 'run')
    config['model']['tasks']['glue']['words'] = ['bad', 'fair', 'good']
    with pytest.raises(ConfigError, match=r"glue\.words: .* the classes \['negative', 'positive'\]"):
        build_runner(config | dict(work_dir='other'))


def test_prompts_on_weights_in_the_original_names(golden_dir, capsys):
    videos('kinetics400', 400)
    tensors = load_file(golden_dir / 'uni_perceiver_video_cls.safetensors')
    base = {key.removeprefix('weights.'): t for key, t in tensors.items() if key.startswith('weights.')}
    base['token_embed.embeddings.weight'] = torch.randn(258, 32)
    base['video_embed.embeddings.weight'] = torch.randn(32, 3, 112, 112) / 200
    torch.save(dict(model=base), 'base.pth')

    def config(work_dir, **changes):
        config = shrunk('kinetics400_prompts', work_dir, num_layers=4, max_text_length=24)
        config['model']['moe']['num_experts'] = 4
        return config | dict(load_from='base.pth') | changes

    expected = train(config('whole', checkpoint_config={})).model.state_dict()
    train(config('run', custom_hooks=[dict(type='StopAt', iteration=1)]))
    shutil.move('base.pth', 'moved.pth')
    train(config('run', load_from='moved.pth'), resume=True)
    with pytest.raises(UserError, match='pass it as model'):
        dict(Checkpoint('run').weights())
    stored = {name for name in Weights(Checkpoint('run').path) if 'prompt' not in name and 'norm' not in name}
    assert stored == {'embedding.temporal_positions'}  # It was resized.
    assert evaluate_checkpoint(config('run'), 'run')['loss'] == records('whole', 'val')[-1]['loss']

    assert main(['export', 'run', 'all.safetensors']) == 0
    for found in load_file('all.safetensors'), dict(load_model('run').named_parameters()):
        assert len(found) > 100 and all(torch.equal(found[name], expected[name]) for name in found)
    capsys.readouterr()
    for run in 'run', 'whole':
        assert main(['predict', run, 'data/kinetics400/training/cat/training.cat.avi', '--json']) == 0
    tuned, whole = capsys.readouterr().out.splitlines()
    assert tuned == whole
    names = map(str, range(400))
    assert (
        main(['predict', 'run', 'data/kinetics400/training/cat/training.cat.avi', '--classes', *names]) == 2
    )
    assert 'can score no others' in capsys.readouterr().err
