"""The confusion matrix: its counts, its file across a resume, and its part of the page."""

import json
import random
from collections import Counter

import pytest
import torch

from imoe.cli import main
from imoe.evaluation.columns import name_classes
from imoe.evaluation.confusion import confusion_matrix, read_guesses
from imoe.report.confusion import Confusion
from tests.report.runs import Page, write_run
from tests.toys import ToyData, train


def stored(work_dir):
    return json.loads((work_dir / 'confusion.json').read_text())


def test_a_run_counts_as_a_plain_loop_does(tmp_path):
    model, data = train(tmp_path, total_iters=2).model, ToyData(size=10, seed=1)
    predicted = model(data.inputs, data.labels)['logits'].argmax(1)
    counts = Counter(zip(data.labels.tolist(), predicted.tolist(), strict=True))
    matrix = dict(class_names=['0', '1', '2'], cells=[[*pair, counts[pair]] for pair in sorted(counts)])
    assert stored(tmp_path) == dict(format_version=1, iter=2, tasks={'': matrix})
    assert (
        f'10 validation samples, 3 classes, {(predicted == data.labels).sum() * 10:.1f}% right'
        in Page(tmp_path).text
    )


def test_a_resume_puts_back_the_matrix_of_its_checkpoint(tmp_path):
    options = dict(total_iters=6, eval_iter_period=2, checkpoint_config=dict(iter_period=1))
    train(tmp_path / 'short', **options | dict(total_iters=2))
    train(tmp_path / 'run', **options)
    last = stored(tmp_path / 'run')
    crash = dict(custom_hooks=[dict(type='StopAt', iteration=4, crash=True, priority='HIGH')])
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / 'run', tmp_path / 'run/checkpoints/iter_3', **options, **crash)
    assert stored(tmp_path / 'run') == stored(tmp_path / 'short') != last
    assert stored(tmp_path / 'run/checkpoints/set_aside_after_iter_3') == last
    train(tmp_path / 'run', True, **options)
    assert stored(tmp_path / 'run') == last
    train(tmp_path / 'run', tmp_path / 'run/checkpoints/iter_1', **options | dict(total_iters=1))
    assert not (tmp_path / 'run/confusion.json').exists()


def test_only_classes_are_counted():
    def matrix(logits, labels):
        return confusion_matrix([read_guesses(logits, {'labels': torch.tensor(labels)}, 2, [])], ['a', 'b'])

    assert matrix(torch.eye(2), [1, -1]) == dict(class_names=['a', 'b'], cells=[[1, 0, 1]])
    for labels in [0.0, 1.0], [0, 2], [-1, -1], [[0, 1], [1, 1]]:
        assert matrix(torch.eye(2), labels) is None
    assert matrix(torch.ones(2, 1), [0, 0]) is None


def test_whose_names_the_classes_get():
    assert (
        name_classes(2, ['0', '1'], ['a', 'b'])
        == name_classes(2, ['x'], ['a', 'b'], ['c', 'd'])
        == ['a', 'b']
    )
    assert name_classes(3, ['w', 'x', 'y', 'z'], [], ['a']) == ['a', '1', '2']


@pytest.mark.parametrize('classes', [2, 20, 21, 1000])
def test_each_row_that_is_shown_holds_all_its_samples(classes):
    draw = random.Random(classes).randrange
    counts = Counter((draw(classes), draw(classes)) for _ in range(2000)) + Counter({(1, 0): 5000})
    matrix = Confusion('', 1, [f'c{i}' for i in range(classes)], [[*pair, n] for pair, n in counts.items()])
    assert len(matrix.rows) == (classes if classes <= 20 else 12)
    assert matrix.pairs[0][:2] == ('c1', 'c0') and {'c0', 'c1'} <= set(matrix.columns)
    for name, cells in matrix.rows:
        label = int(name[1:])
        assert sum(cell.samples for cell in cells) == sum(n for (own, _), n in counts.items() if own == label)
        assert [cell.samples for cell in cells[: len(matrix.columns)]] == [
            counts[label, int(c[1:])] for c in matrix.columns
        ]


def test_the_page(tmp_path, capsys):
    write_run(tmp_path, [dict(iter=1, loss=1.0)])
    assert 'Confusion matrix' not in Page(tmp_path).text
    name = '"><script>alert(1)</script>'
    tasks = {
        name: dict(class_names=[name, 'b'], cells=[[0, 1, 3], [1, 1, 1]]),
        'perfect': dict(class_names=list(map(str, range(30))), cells=[[4, 4, 1]]),
    }
    file, content = tmp_path / 'confusion.json', json.dumps(dict(format_version=1, iter=1, tasks=tasks))
    file.write_text(content)
    page = Page(tmp_path)
    assert f'{name}|b|3|100.0%' in page.text and '25.0% right' in page.text and '100.0% right' in page.text
    assert 'script' not in dict(page.tags)
    for damaged in content[:-9], '', '[]', content.replace('[0, 1, 3]', '[0, 7, 3]'):
        file.write_text(damaged)
        assert 'Confusion matrix' not in Page(tmp_path).text
    file.write_text('{"format_version": 2}')
    assert main(['report', str(tmp_path)]) == 2 and 'has format 2' in capsys.readouterr().err
