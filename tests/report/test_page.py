"""The page, from work directories in every condition."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from imoe.cli import main
from imoe.config import dump_config
from imoe.report.curves import compact, thin
from imoe.report.run import Run
from tests.report.runs import Page, write_run

DEAD = (27, 33, 46)


def healthy(folder, loss=1.0, **more):
    metrics = [dict(iter=i, loss=loss + 1 / i, lr=0.001) for i in (50, 100)]
    return write_run(folder, [*metrics, dict(mode='val', iter=100, loss=loss + 0.5)], **more)


def test_runs_are_overlaid_and_their_configs_compared(tmp_path):
    first = healthy(
        tmp_path / 'a/run', config="seed = 0\nwork_dir = 'a'\noptimizer = dict(type='SGD', lr=0.1)"
    )
    config = "seed = 0\nwork_dir = 'b'\noptimizer = {'type': 'SGD', 'lr': 0.3}\nbf16 = True"
    page = Page(first, healthy(tmp_path / 'b/run', 2.0, config=config), first)
    assert '|Training loss|1.01|2.01|' in page.text and '|Validation loss|1.5|2.5|' in page.text
    assert (
        '|Config differences|a/run|b/run|optimizer.lr|0.1|0.3|bf16|\N{EN DASH}|True|The config' in page.text
    )
    assert page.texts.count('Nothing is wrong') == 2
    assert page.source.count('<svg') == 3


def test_names_stay_text_and_nothing_is_fetched_or_run(tmp_path):
    name = '<img src=x onerror="a()"><script>$\\frac{$ & {{ 7*7 }} \'\N{CJK UNIFIED IDEOGRAPH-4E2D}'
    text = f'</svg></style></title>{name}'
    marker = tmp_path / 'ran'
    config = dump_config({'model': {'type': text, text: 1}}) + f'open({str(marker)!r}, "w")\n'
    metrics = [{'iter': 100, 'loss': 1, text: 2, f'{text}/loss': 3, f'{text}/{text}': 4}]
    experts = [dict(iter=100, tasks={text: {text: [900, 0]}})]
    run = write_run(tmp_path / name, metrics, (), experts, config, f'ERROR {text}')
    page = Page(run, healthy(tmp_path / 'other', config='seed = 1'))
    assert not marker.exists()
    assert {name, text, f'Task: {text}', f'Training {text}', f'model.{text}'} <= set(page.texts)
    assert f'In {text}: expert 1.' in page.text
    for tag, attributes in page.tags:
        assert tag not in ('script', 'link', 'iframe') and not any(key.startswith('on') for key in attributes)
        for key in attributes.keys() & {'src', 'href', 'xlink:href'}:
            assert attributes[key].startswith(('data:image/', '#'))


def test_each_cell_shows_its_own_layer_expert_and_task(tmp_path):
    layers = {'layers.10.moe': [0, 500, 250, 250], 'layers.2.moe': [250, 250, 0, 500]}
    tasks = dict(a=layers, b={'layers.10.moe': [1000, 0, 0, 0]})
    page = Page(write_run(tmp_path, [dict(iter=100, loss=1)], experts=[dict(iter=100, tasks=tasks)]))
    dead = {
        title: np.argwhere((np.array(page.images(f'{title}:')[0]) == DEAD).all(-1)).tolist()
        for title in ('Load by layer', 'a', 'b', 'layers.2.moe')
    }
    assert dead == {
        'Load by layer': [[0, 2]],
        'a': [[0, 2], [1, 0]],
        'b': [[1, 1], [1, 2], [1, 3]],
        'layers.2.moe': [[2, 0]],
    }
    assert '|2|10|25|25|0|50|50|25|12|12|' in page.text


def test_a_fault_that_has_passed_is_told_apart(tmp_path):
    metrics = [dict(iter=i, loss=1, dropped_share=0.3 * (i <= 150)) for i in range(50, 500, 50)]
    page = Page(write_run(tmp_path, metrics))
    assert 'Nothing is wrong now' in page.texts
    assert 'Earlier: dropped tokens|First found at iteration 100, and last at 200.' in page.text


def test_torn_null_and_foreign_lines_are_passed_over(tmp_path):
    odd = dict(
        iter=60, loss=2, grad_norm=None, note='x', big=10**400, expert_load=dict(a=[None, 1], b='x', c=[])
    )
    timing = [dict(iter=60, iter_time=None, data_time=None)]
    run = write_run(tmp_path, [dict(iter=50, loss=None), odd], timing, [dict(iter=50, tasks=None)], 'a = (')
    for name in ('metrics', 'timing', 'experts'):
        with (run / f'{name}.jsonl').open('ab') as file:
            file.write(b'\n[1]\n\x00\xff\n{"iter": null}\n{"mode": "train", "iter": 70, "loss": 0.')
    page = Page(run)
    assert '|running or killed|iteration 60|' in page.text and '|Training loss|2|' in page.text
    assert '|grad_norm|not finite|' in page.text


def test_a_run_without_records_says_so(tmp_path):
    assert 'No records yet' in Page(write_run(tmp_path, [])).texts


def test_a_folder_beside_a_run_points_to_it(tmp_path, capsys):
    (run := tmp_path / 'work_dirs/a').joinpath('checkpoints/iter_1').mkdir(parents=True)
    (run / 'train.log').touch()
    (tmp_path / 'config.py').write_text('seed = 0')
    for folder in tmp_path, run.parent, run / 'checkpoints', run / 'checkpoints/iter_1':
        assert main(['report', str(folder)]) == 2
        assert f'Did you mean {run}?' in capsys.readouterr().err


def test_a_long_wide_run_makes_a_small_page(tmp_path):
    draw = np.random.default_rng(0)
    layers = [f'layers.{i}.moe' for i in range(6)]
    counts = {i: draw.poisson(100, (6, 256)) for i in range(100, 20_001, 100)}
    experts = [
        dict(iter=i, tasks={'': dict(zip(layers, rows.tolist(), strict=True))}) for i, rows in counts.items()
    ]
    metrics = [dict(iter=i, loss=draw.random()) for i in range(2, 20_001, 2)]
    classes = dict(mode='val', iter=20_000) | {f'accuracy_{i}': i / 1000 for i in range(1000)}
    page = Page(write_run(tmp_path, [*metrics, classes], experts=experts))
    assert len(page.source) < 250_000 and '|accuracy_999|0.999|' in page.text
    history, start = Run(tmp_path, '', '').history, 0
    assert 32 < len(history) <= 64 and history[-1][0] == 20_000
    for end, totals in history:
        assert (totals[layers[3]] == sum(rows[3] for i, rows in counts.items() if start < i <= end)).all()
        start = end


def test_thinning_keeps_a_spike_and_leaves_a_short_curve_alone():
    _, mean, low, high = thin(dict.fromkeys(range(10_000), 1.0) | {777: 51.0, 9000: np.nan})
    assert (len(mean), mean.max(), mean.min(), low.min(), high.max()) == (200, 2, 1, 1, 51)
    np.testing.assert_array_equal(thin({5: 2.0, 9: np.nan, 7: 3.0})[:2], [[5, 7, 9], [2, 3, np.nan]])


def test_numbers_are_short():
    numbers = 0, 0.25, 12_500, -3e6, 3e-4, 1e30, 999.99
    assert list(map(compact, numbers)) == ['0', '0.25', '12.5k', '-3M', '3e-4', '1e+30', '1000']


def test_the_last_a_middle_and_the_first_whole_picture_are_shown(tmp_path):
    (tmp_path / 'pictures').mkdir()
    for iteration in (5, 10, 20, 100, 200, 250):
        Image.new('RGB', (64, 64), (iteration, 0, 0)).save(
            file := tmp_path / f'pictures/iter_{iteration}.png'
        )
    file.write_bytes(file.read_bytes()[:60])
    assert [image.getpixel((0, 0))[0] for image in Page(healthy(tmp_path)).images('What the')] == [200, 20, 5]


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ('absent', 'absent is no folder'),
        ('.', 'Did you mean newer run?'),
        ('newer', 'experts.jsonl has format 2'),
        ('run -o run/metrics.jsonl', 'ending in .html'),
        ('run -o run/config.py/page.html', 'Cannot write run/config.py/page.html'),
    ],
)
def test_a_mistake_is_named(arguments, message, tmp_path, monkeypatch, capsys):
    healthy(tmp_path / 'run')
    healthy(tmp_path / 'newer', experts=[dict(iter=50, format_version=2)])
    monkeypatch.chdir(tmp_path)
    assert main(['report', *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_torch_is_not_imported(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from imoe.cli import main; sys.exit(main(sys.argv[1:]))"
    output = tmp_path / 'new/page.html'
    subprocess.run([sys.executable, '-c', code, 'report', healthy(tmp_path), '-o', output], check=True)
    assert 'Nothing is wrong' in output.read_text(encoding='utf-8')
