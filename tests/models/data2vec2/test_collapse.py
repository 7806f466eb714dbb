"""``text_var`` tells features that depend on the text from those that depend on the position alone."""

import pytest
import torch

from imoe.builder import build_runner
from imoe.engine import Hook
from imoe.registry import HOOKS
from tests.models.data2vec2.tiny import run_config, tiny, write_corpus
from tests.toys import records


@HOOKS.register_module()
class EqualTokens(Hook):
    @torch.no_grad()
    def before_train(self, runner):
        runner.model.embedding.tokens.weight[:] = runner.model.embedding.tokens.weight[65].clone()


def test_it_compares_each_row_with_its_halves_exchanged():
    model = tiny(dropout=0.5).train()
    model.compares_texts = True
    rows = torch.tensor([[256, 1, 2, 3, 4, 5, 258], [256, 6, 7, 258, 257, 257, 257], [256, 258, *[257] * 5]])
    others = torch.tensor(
        [[256, 3, 4, 5, 1, 2, 258], [256, 7, 6, 258, 257, 257, 257], [256, 258, *[257] * 5]]
    )
    real = rows != 257
    first, second = (model.teacher(model.embedding(ids, real), real) for ids in (rows, others))
    differences = torch.cat([(first - second)[0, 1:6], (first - second)[1, 1:3]])
    found = model(rows, seed=torch.arange(3)).logs['text_var']
    assert float(found) == pytest.approx((differences.var(0) / 2).sqrt().mean().item(), rel=1e-4)


@pytest.mark.parametrize('collapsed', [False, True])
def test_a_collapse_shows_despite_dropout_and_unequal_lengths(tmp_path, caplog, collapsed):
    config = run_config(
        tmp_path / 'run',
        write_corpus(tmp_path),
        total_iters=11,
        train_data__batch_size=8,
        log_config__period=5,
        eval_iter_period=None,
        optimizer__frozen=['embedding.tokens'],
        log_level='WARNING',
        custom_hooks=[dict(type='EqualTokens')] if collapsed else [],
    )
    build_runner(config).train()
    log = records(tmp_path / 'run', 'train')
    assert [line['iter'] for line in log] == [5, 10, 11]
    assert ('Collapsed features' in caplog.text) == collapsed
    for line in log:
        assert line['target_var'] > 0.3
        assert line['text_var'] < 0.002 if collapsed else line['text_var'] > 0.3
