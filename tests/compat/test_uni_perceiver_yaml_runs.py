"""Uni-Perceiver's own files train a tiny model, on data in the original's layouts."""

import json
import math
import pickle
import shutil

import pytest
import torch

from imoe.cli import main
from imoe.compat import translate_file
from imoe.data import load_tokenizer
from tests.compat.test_uni_perceiver_yaml import KINETICS, SHIPPED, SIXTEEN
from tests.parallel.runs import assert_identical_run
from tests.toys import records

pytestmark = pytest.mark.slow

MERGES = 'bpe_simple_vocab_16e6.txt.gz'
TINY = [
    *(
        f'MODEL.{key}=8'
        for key in ('ENCODER_DIM', 'TOKEN_EMBED.DIM', 'VIDEO_EMBED.OUT_DIM', 'BERT.HIDDEN_SIZE')
    ),
    *('MODEL.BERT.NUM_HIDDEN_LAYERS=1', 'MODEL.BERT.NUM_ATTENTION_HEADS=1', 'MODEL.BERT.INTERMEDIATE_SIZE=8'),
    *('MODEL.IMG_INPUT_SIZE=32', 'SOLVER.AMP_FP16=False', 'SOLVER.WRITE_PERIOD=1', 'LR_SCHEDULER.WARMUP=1'),
    *('DATALOADER.NUM_WORKERS=0', 'SEED=0'),
]
CAPTIONS = ['a fish in a net', 'a red bird', 'a blue bird on a twig', 'a hawk']


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def lines(items):
    return ''.join(f'{item if isinstance(item, str) else json.dumps(item)}\n' for item in items)


def write_candidates(root, shared, classes):
    tokenizer = load_tokenizer(shared / 'data/clip-bpe' / MERGES)
    words = ['cat', 'sea lion', 'hawk', 'fish', 'dog']
    sets = dict.fromkeys(['imagenet', 'imagenet_22k'], words) | dict.fromkeys(
        ['k400', 'k700', 'MiT'], classes
    )
    (root / 'GLUE_classnames').mkdir(parents=True)
    for stem, names in (sets | {'GLUE_classnames/SST-2': ['awful', 'great']}).items():
        data = [torch.tensor([*tokenizer.encode(name), tokenizer.eos_id]) for name in names]
        file = root / f'{stem}_class_name_CLIP_with_endoftext.pkl'
        file.write_bytes(pickle.dumps(dict(data=data, modality='text')))


def write_videos(root, shared, classes):
    labels = [name.replace(' ', '_') for name in classes]
    clips = {'part_0.mp4': 'training', 'test.avi': 'training', 'demo.mp4': 'validation'}
    for folder in (root / 'K400_official', root / 'K700', root / 'MomentsInTime'):
        database = {}
        for label, (name, subset) in zip(labels, clips.items(), strict=False):
            link(folder / subset / label / name, shared / 'data/video' / name)
            database[name] = dict(subset=subset, annotations=dict(label=label))
        write(folder / 'annotation.json', dict(database=database))
        write(folder / 'category_mapping.txt', lines(f'{name}\t{i}' for i, name in enumerate(classes)))


def write_pictures(root, shared):
    flickr = 'flickr30k_images/flickr30k_images/flickr30k_images'
    folders = ['imagenet/train', 'imagenet/val', 'mscoco_dataset/coco_origin/val2014', flickr]
    folders += ['yfcc', 'c12m', 'cc3m', 'visual_genome/images', 'sbucaption']
    pairs = {f'{i}.jpg': caption for i, caption in enumerate(CAPTIONS)}
    for i, picture in enumerate(sorted((shared / 'data/imagenet-sample').iterdir())[:4]):
        for path in (
            *(f'{folder}/{i}.jpg' for folder in folders),
            f'imagenet22k/n0144076{i}/n0144076{i}_5.JPEG',
        ):
            link(root / path, picture)
    write(root / 'imagenet_22k_filelist_short.txt', lines(f'n0144076{i} 5 {i}' for i in range(4)))
    for split in ('train', 'val'):
        write(root / f'imagenet/meta/{split}.txt', lines(f'{i}.jpg {i}' for i in range(4)))
    coco = dict(
        images=[dict(id=i, file_path='val2014', file_name=name) for i, name in enumerate(pairs)],
        annotations=[dict(id=i, image_id=i, caption=caption) for i, caption in enumerate(CAPTIONS)],
    )
    for split in ('train113k', 'val5k', 'test5k'):
        write(root / f'mscoco_dataset/new_annotations/captions_{split}.json', coco)
    for split in ('train', 'val_set0', 'test_set0'):
        rows = [dict(id=i, img_path=f'{i}.jpg', sentences=[text]) for i, text in enumerate(CAPTIONS)]
        write(root / f'flickr30k/all_data_final_{split}_2014.jsonline', lines(rows))
    for name in ('yfcc/yfcc100m_subset_available_untokenized', 'c12m/train_available', 'cc3m/train_spacy'):
        write(
            root / f'{name}.json',
            lines(dict(image=path, caption=text.split()) for path, text in pairs.items()),
        )
    write(root / 'sbucaption/annotations/subcaption.json', pairs)
    regions = dict(phrase={str(i): [text] for i, text in enumerate(CAPTIONS)}, subset=dict(enumerate(pairs)))
    write(root / 'visual_genome/annotations/vg_captions_128filter.json', regions)


@pytest.fixture(scope='module')
def data(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp('data')
    root, classes = (
        folder / 'open_source_dataset',
        (shared / 'data/video/label_map_k400.txt').read_text().splitlines(),
    )
    link(folder / MERGES, shared / 'data/clip-bpe' / MERGES)
    write_candidates(root, shared, classes)
    write_videos(root, shared, classes)
    write_pictures(root, shared)
    write(root / 'text_corpus/bookswiki_v2.txt', lines(CAPTIONS * 20))
    for split in ('train', 'dev'):
        rows = (f'{text}\t{i % 2}' for i, text in enumerate(CAPTIONS))
        write(root / f'bert_pretrain_data/glue_data/SST-2/processed/{split}.tsv', lines(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv('DATA_PATH', str(folder))
        yield shared / 'upstream-configs/uni-perceiver'


def small(path):
    tasks = range(16 if path.name == SIXTEEN else 1)
    sizes = ('TRAIN_BATCH_SIZE=2', 'TEST_BATCH_SIZE=2', 'NUM_WORKERS=0')
    return [*TINY, *(f'TASKS.{index}.DATALOADER.{size}' for index in tasks for size in sizes)]


def test_kinetics_trains_evaluates_resumes_and_converts(data, tmp_path):
    whole, resumed, converted = (tmp_path / name for name in ('whole', 'resumed', 'converted'))
    length = ['SOLVER.MAX_ITER=3', 'SOLVER.CHECKPOINT_PERIOD=2', 'SOLVER.EVAL_PERIOD=2']
    file = [str(data / KINETICS), '--set', *small(data / KINETICS), *length]
    assert main(['train', *file, '--work-dir', str(whole)]) == 0
    assert [line['lr'] for line in records(whole, 'train')] == pytest.approx([0, 5e-6, 2.5e-6])
    assert [line['iter'] for line in records(whole, 'val') if 'accuracy' in line] == [2, 3]

    shutil.copytree(whole, resumed, symlinks=True)
    start = resumed / 'checkpoints/iter_2'
    assert main(['train', *file, '--work-dir', str(resumed), '--resume', str(start)]) == 0
    assert_identical_run(resumed, whole)

    assert main(['convert-config', *file, '--output', str(tmp_path / 'native.py')]) == 0
    assert main(['train', str(tmp_path / 'native.py'), '--work-dir', str(converted)]) == 0
    assert_identical_run(converted, whole)


@pytest.mark.parametrize(
    ('name', 'metric'),
    list(zip(SHIPPED[1:], ['accuracy_top5', 'cider', 'rmean', 'accuracy', 'accuracy', None], strict=True)),
)
def test_the_other_files_train(data, tmp_path, name, metric):
    sets = [*small(data / name), 'SOLVER.MAX_ITER=1']
    if name == SIXTEEN:  # So that the one update has every task.
        sets += ['DATALOADER.STRATEGY=uniformv2', 'SOLVER.ACCUM_ITER=16']
    assert main(['train', str(data / name), '--set', *sets, '--work-dir', str(tmp_path)]) == 0
    (update,) = records(tmp_path, 'train')
    assert math.isfinite(update['loss']) and update['grad_norm'] > 0
    if metric:
        assert metric in records(tmp_path, 'val')[0]
    else:
        assert sum(key.endswith('/loss') for key in update) == 16


def test_label_words_come_from_the_candidate_file(data):
    assert translate_file(data / SHIPPED[4]).config['model']['tasks']['SST_2']['words'] == ['awful', 'great']


def test_a_dense_sibling_with_lamb_mixup_and_a_moving_average(data, tmp_path):
    sets = [*small(data / SHIPPED[1]), 'SOLVER.MAX_ITER=2', 'MOE.MOE=False', 'SOLVER.NAME=LAMB']
    sets += ['MODEL.MODEL_EMA=True', 'TASKS.0.LOSSES.NAMES=[SoftTargetCrossEntropy, Accuracy]']
    sets += ['TASKS.0.DATALOADER.MIXUP=0.8', 'TASKS.0.DATALOADER.CUTMIX=1.0']
    assert main(['train', str(data / SHIPPED[1]), '--set', *sets, '--work-dir', str(tmp_path)]) == 0
    assert [math.isfinite(line['loss']) for line in records(tmp_path)] == [True] * 3
