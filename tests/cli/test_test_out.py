"""``imoe test --out``, against plain loops over the datasets."""

import json

import pytest
import torch
from PIL import Image

from imoe import load_model
from imoe.builder import build_runner, evaluate_checkpoint
from imoe.data import LabelledImages
from imoe.errors import UserError
from imoe.evaluation.columns import class_names_of
from imoe.evaluation.predictions import read_predictions, records
from imoe.registry import DATASETS
from tests.models.uni_perceiver.tiny import model_section
from tests.parallel.runs import on_ranks
from tests.toys import ToyData, toy_config, train


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def trained_with(config):
    build_runner(config).train()
    return config


def predictions_of(config, out):
    evaluate_checkpoint(config, config['work_dir'], out)
    return lines_of(out)


def test_a_model_of_the_users(imoe, tmp_path):
    train(tmp_path)
    out = tmp_path / 'new' / 'out.jsonl'
    command = 'test', tmp_path / 'config.py', tmp_path
    assert imoe(*command, '--out', out).splitlines()[-1] == imoe(*command).splitlines()[-1]
    data = ToyData(size=10, seed=1)
    scores, classes = load_model(tmp_path)(data.inputs, data.labels)['logits'].softmax(1).max(1)
    assert lines_of(out) == [
        dict(index=i, label=data.labels[i], prediction=classes[i], score=pytest.approx(scores[i].item()))
        for i in range(10)
    ]
    for message, path in {
        'is a folder': out.parent,
        'is no folder': out / 'a',
        'an input': command[1],
        'it writes JSON lines': tmp_path / 'out.CSV',
    }.items():
        assert message in imoe(*command, '--out', path, status=2)


def test_a_dataset_like_torchvisions_names_its_files_and_classes(tmp_path):
    class Folder(list):
        classes = ('cat', 'dog')
        class_to_idx = property(lambda self: dict(cat=0, dog=1))
        samples = property(lambda self: [(tmp_path / 'a.jpg', 1)])

    batch = read_predictions(torch.tensor([[1.0, 0]]), (torch.zeros(1), torch.tensor([1])), 1, [])
    (line,) = records([batch], Folder([None]), class_names_of(Folder()))
    assert (line['file'], line['label'], line['prediction']) == (str(tmp_path / 'a.jpg'), 'dog', 'cat')


def test_a_language_model_has_none_and_the_file_stays(imoe, trained, tmp_path):
    out = tmp_path / 'out.jsonl'
    out.write_text('earlier')
    assert 'no predictions to write: MoELM' in imoe(
        'test', trained / 'config.py', trained, '--out', out, status=2
    )
    assert out.read_text() == 'earlier' and list(tmp_path.iterdir()) == [out]


def test_a_blend_names_its_corpora(tmp_path):
    corpora = [dict(type='ToyData', size=3), dict(type='ToyData', size=2)]
    blend = dict(type='Blend', datasets=corpora, names=['b', 'a'], weights=[1, 9])
    config = trained_with(toy_config(tmp_path, total_iters=1, val_data__dataset=blend))
    found = [(line['corpus'], line['index']) for line in predictions_of(config, tmp_path / 'out')]
    assert found == [('b', 0), ('b', 1), ('b', 2), ('a', 0), ('a', 1)]


@pytest.fixture(scope='module')
def tasks(tmp_path_factory):
    """A run with a task of each kind. The second of its five pictures is damaged."""
    folder = tmp_path_factory.mktemp('tasks')
    names = ['blue/0.png', 'blue/1.png', 'blue/2.png', 'red/3.png', 'red/4.png']
    for index, name in enumerate(names):
        (folder / 'data' / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new('RGB', (8, 8), (60 * index, 0, 255 - 60 * index)).save(folder / 'data' / name)
    (folder / 'data' / names[1]).write_text('damaged')
    captions = [dict(file=f'data/{name}', caption=[f'shade {name}', name[::-1]]) for name in names]
    (folder / 'captions.jsonl').write_text(''.join(json.dumps(line) + '\n' for line in captions))
    (folder / 'pairs.tsv').write_text(
        'a\tb\tlabel\nOne.\tÉin.\tsame\nTwo.\tDrei.\tother\nSix.\tSechs.\tsame\n', 'utf-8'
    )
    captioned = dict(type='CaptionedImages', files=str(folder / 'captions.jsonl'))
    datasets = dict(
        labels=dict(type='LabelledImages', files=str(folder / 'data')),
        write=captioned,
        find=captioned,
        pairs=dict(type='LabelledSentences', files=str(folder / 'pairs.tsv'), text_key=['a', 'b']),
        words=dict(type='Passages', files=str(folder / 'pairs.tsv')),
    )
    kinds = dict(
        labels=dict(type='Classification'),
        write=dict(type='Captioning', max_length=4),
        find=dict(type='Retrieval'),
        pairs=dict(type='Cloze', template='{a} {mask} {b}', words=['no', 'yes']),
        words=dict(type='MaskedLM'),
    )
    data = dict(tasks={task: dict(dataset=dataset, batch_size=2) for task, dataset in datasets.items()})
    model = model_section(tasks=kinds, num_layers=1, moe=None)
    return trained_with(
        toy_config(folder / 'run', model=model, train_data=data, val_data=data, total_iters=1)
    )


def test_each_kind_of_task(tasks, tmp_path, caplog):
    lines = predictions_of(tasks, tmp_path / 'out')
    assert 'predict nothing for each sample: words' in caplog.text
    sizes = dict(labels=5, write=5, find=5, pairs=3)
    assert [(line['task'], line['index']) for line in lines] == [
        (t, i) for t in sizes for i in range(sizes[t])
    ]
    labels, written, found, pairs = ([line for line in lines if line['task'] == task] for task in sizes)
    for part in labels, written, found:
        assert [line['file'][-5:] for line in part] == [f'{index}.png' for index in range(5)]
        assert part.pop(1).keys() == {'task', 'index', 'file', 'unreadable'}

    model = load_model(tasks['work_dir'])
    pixels = torch.stack([LabelledImages(None).prepare(line['file']) for line in labels])
    scores, classes = model(pixels=pixels, task='labels').predictions['logits'].softmax(1).max(1)
    assert [line['label'] for line in labels] == ['blue', 'blue', 'red', 'red']
    assert [line['prediction'] for line in labels] == [['blue', 'red'][index] for index in classes]
    assert [line['score'] for line in labels] == pytest.approx(scores.tolist(), abs=1e-5)
    assert [line['prediction'] for line in written] == model.caption(pixels, 'write')
    assert written[0]['label'] == found[0]['label'] == ['shade blue/0.png', 'gnp.0/eulb']
    texts = [text for line in found for text in line['label']]
    assert [line['prediction'] for line in found] == [
        texts[i] for i in model.rank(pixels, texts, 'find').argmax(1)
    ]
    assert (pairs[0]['text'], pairs[0]['label']) == (['One.', 'Éin.'], 'same')
    assert {line['prediction'] for line in pairs} <= {'same', 'other'}


@pytest.mark.slow
def test_three_ranks_write_the_same_file_and_matrix(tasks, tmp_path):
    """Five samples in batches of two leave a rank with one sample, and three leave one with none."""
    on_ranks(3, _test_and_train, tasks, tmp_path)
    _test_and_train(tasks, tmp_path / 'one')
    for line, expected in zip(lines_of(tmp_path / 'out'), lines_of(tmp_path / 'one/out'), strict=True):
        assert line.pop('score', 0) == pytest.approx(expected.pop('score', 0), abs=1e-5)
        assert line == expected
    assert lines_of(tmp_path / 'run/confusion.json') == lines_of(tmp_path / 'one/run/confusion.json')


def _test_and_train(config, folder):
    evaluate_checkpoint(config, config['work_dir'], folder / 'out')
    train(folder / 'run', train_data__batch_size=2, train_data__global_batch_size=6, total_iters=3)


def test_the_text_of_a_regression(tmp_path):
    (tmp_path / 'a.tsv').write_text('text\tlabel\nGood.\t4.5\nBad.\t0.5\n')
    dataset = DATASETS.build(dict(type='LabelledText', files=str(tmp_path / 'a.tsv'), regression=True), '')
    batch = read_predictions({'logits': torch.tensor([[4.0], [1.0]])}, dataset.collate(list(dataset)), 2, [])
    assert list(records([batch], dataset)) == [
        dict(index=0, text='Good.', label=4.5, prediction=4.0),
        dict(index=1, text='Bad.', label=0.5, prediction=1.0),
    ]


class DataSample:
    def __init__(self, **fields):
        self.to_dict = lambda: fields


LOGITS, LABELS = torch.tensor([[0.25, 0.75], [0.5, 0.5]]).log(), torch.tensor([0, -1])
FIRST = dict(index=0, label='cat', prediction='dog', score=pytest.approx(0.75))


@pytest.mark.parametrize(
    ('predictions', 'batch', 'expected'),
    [
        (LOGITS, [torch.ones(2, 3), LABELS], FIRST),
        ((LOGITS, LABELS), dict(inputs=torch.ones(2), data_samples=LABELS), FIRST),
        (
            dict(logits=LOGITS.bfloat16()),
            dict(kind=LABELS, labels=LABELS + 1),
            FIRST | dict(score=pytest.approx(0.75, abs=0.01)),
        ),
        (
            [DataSample(pred_score=row.exp()) for row in LOGITS],
            dict(data_samples=[DataSample(gt_label=label[None], img_path='a.png') for label in LABELS]),
            FIRST | dict(file='a.png'),
        ),
        (LOGITS * torch.nan, dict(y=LABELS), FIRST | dict(prediction=None, score=None)),
        (LOGITS, dict(texts=['a', 'b']), dict(index=0, text='a', prediction='dog', score=FIRST['score'])),
        (
            LOGITS.exp(),
            dict(labels=torch.eye(2)),
            dict(index=0, label=[1, 0], prediction=pytest.approx([0.25, 0.75])),
        ),
        (dict(loss=torch.ones(()), age=torch.ones(2), word=['a', 'b']), {}, dict(index=0, age=1, word='a')),
    ],
)
def test_forms_of_predictions(predictions, batch, expected):
    first, second = records([read_predictions(predictions, batch, 2, ['kind'])], [], ['cat', 'dog'])
    assert first == expected
    assert second['index'] == 1 and 'unreadable' not in second


@pytest.mark.parametrize(
    'predictions',
    [
        None,
        torch.ones(()),
        torch.ones(2, 5, 7),
        dict(logits=torch.ones(10, 7)),
        dict(logits=LOGITS, labels=LABELS),
    ],
)
def test_what_is_no_prediction_for_each_sample(predictions):
    assert read_predictions(predictions, dict(texts=['a', 'b']), 2, []) is None


def test_a_url_is_refused_before_the_evaluation(tmp_path):
    with pytest.raises(UserError, match='local file'):
        evaluate_checkpoint(toy_config(tmp_path), tmp_path, 'memory://out.jsonl')
