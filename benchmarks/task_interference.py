"""Do conditional experts keep tasks from interfering? Uni-Perceiver with and without experts.

Both train on the same mix for the same updates, with each seed. A seed gives both the same samples and masks.

    python -m benchmarks.task_interference TRAIN.txt TEST.txt      # Two splits of WikiText-2.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.report import table

CONFIG = Path(__file__).parents[1] / 'configs' / 'uni_perceiver' / 'fashion_wikitext.py'
MODELS = {'dense': ['model.moe=None'], 'routed': []}
RESULTS = ('images/accuracy', 'images/loss', 'captions/cider', 'captions/loss', 'words/loss')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument('texts', nargs=2, type=Path, metavar='TEXT', help='to train on, and to evaluate on')
    parser.add_argument('--seeds', type=int, default=3, help='two or more (3)')
    parser.add_argument('--work-dir', type=Path, default=Path('work_dirs/task_interference'))
    parser.add_argument('--cfg-options', nargs='+', default=[], metavar='KEY=VALUE', help='for both models')
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error('A spread needs two or more --seeds.')

    args.work_dir.mkdir(parents=True, exist_ok=True)
    options = list(args.cfg_options)
    for key, source in zip(('train_data', 'val_data'), args.texts, strict=True):
        # A passage starts at a line, and WikiText's lines are paragraphs far longer than the model reads.
        sentences = args.work_dir / f'{key}.txt'
        sentences.write_text(source.read_text('utf-8').replace(' . ', ' .\n'), 'utf-8')
        options.append(f'{key}.tasks.words.dataset.files={sentences}')

    def run(name: str, seed: int) -> dict[str, float]:
        folder = args.work_dir / f'{name}_{seed}'
        command = ['train', str(CONFIG), '--work-dir', str(folder), '--seed', str(seed), '--resume']
        command += ['--cfg-options', 'log_level=WARNING', *options, *MODELS[name]]
        environment = os.environ | {'OMP_NUM_THREADS': '1'}
        subprocess.run([sys.executable, '-m', 'imoe.cli', *command], check=True, env=environment)
        return json.loads((folder / 'metrics.jsonl').read_text().splitlines()[-1])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = [{name: pool.submit(run, name, seed) for name in MODELS} for seed in range(args.seeds)]
    rows = []
    for result in RESULTS:
        values = {name: [pair[name].result()[result] for pair in runs] for name in MODELS}
        values['routed - dense'] = [b - a for a, b in zip(values['dense'], values['routed'], strict=True)]
        spreads = {
            name: f'{statistics.mean(v):.4f} ± {statistics.stdev(v):.4f}' for name, v in values.items()
        }
        rows.append({'Result': f'`{result}`', **spreads})
    print(f'Mean ± standard deviation over {args.seeds} seeds.\n')
    print(table(list(rows[0]), [list(row.values()) for row in rows]))


if __name__ == '__main__':
    main()
