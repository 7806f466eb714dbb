"""A mistake exits with status 2 and a short message that names it."""

import shlex

import pytest


@pytest.fixture
def refused(imoe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'notes.txt').write_text('mine')

    def refused(*arguments):
        message = imoe(*arguments, status=2)
        assert len(message) < 1000 and 'Traceback' not in message
        assert (tmp_path / 'notes.txt').read_text() == 'mine'
        return message

    return refused


@pytest.mark.parametrize(
    ('option', 'expected'),
    [
        ('optim_wraper.optimizer.lr=5', "optim_wraper: unknown key. Did you mean 'optimizer'?"),
        ('filename=a', 'filename: unknown key'),
        ('_delete_=True', '_delete_: unknown key'),
        ('total_iters', 'expected KEY=VALUE'),
        ('total_iters=0', 'total_iters: found 0'),
        ('optimizer=None', 'optimizer: is required'),
        ('optimizer.lr=fast', "optimizer.lr: found 'fast'"),
        ('optimizer.lr=-1', 'optimizer'),
        ('optimizer.type=SGD', 'Add _delete_=True'),
        ('optimizer.paramwise_cfg.custom_keys.nowhere.lr_mult=2', 'nowhere'),
        ('lr_config.policy=CosineAnealing', "Did you mean 'CosineAnnealing'?"),
        ('model.moe.topk=1', "model.moe.topk: unknown key. Did you mean 'top_k'?"),
        ('model.moe.top_k=9', 'model.moe.top_k: found 9'),
        ('model.vocab_size=100', 'model.vocab_size: found 100'),
        ('train_data.dataset.files=absent.txt', 'absent.txt'),
        ('train_data.dataset.seqlen=8', 'train_data.dataset.seqlen: unknown key'),
        ('train_data.global_batch_size=3', 'such as 2 or 4'),
        ('train_data.drop_last=True', 'train_data.drop_last: has no effect'),
        ('val_data.shuffle=True', 'val_data.shuffle: unknown key'),
        ('val_data.metrics=[dict(type=Acuracy)]', 'val_data.metrics[0].type'),
        ('val_data=None', 'eval_iter_period: has no effect'),
        ('custom_hooks=[dict(type=EMAHook,decai=1)]', 'custom_hooks[0].decai: unknown key'),
        ('model_device=gpu', "model_device: found 'gpu'"),
        ('load_from=notes.txt', 'load_from: Cannot load weights from notes.txt'),
        ('resume_from=absent', 'no checkpoint at absent'),
        ('work_dir=notes.txt', 'work_dir: cannot write to notes.txt'),
    ],
)
def test_a_bad_option(refused, quickstart, tiny, option, expected):
    assert expected in refused('train', quickstart, *tiny, option)


@pytest.mark.parametrize(
    ('command', 'expected'),
    [
        ('train absent.py', 'absent.py: no such config file'),
        ('train notes.txt', 'notes.txt: a config is a Python file'),
        ('train RUN/config.py', 'Add --resume'),
        ('test RUN/config.py absent', 'absent: it does not exist'),
        ('test RUN/config.py RUN --cfg-options model.num_layers=2', 'layers.1'),
        ('test RUN/config.py RUN --cfg-options val_data=None eval_iter_period=None', 'val_data: is required'),
        ('generate absent', 'no checkpoint at absent'),
        ('generate notes.txt', 'notes.txt is a file'),
        ('generate RUN --top-k 0', '--top-k: found 0'),
        ('generate RUN --device gpu', "--device: found 'gpu'"),
        ('generate RUN --seed 100000000000000000000', '--seed: found'),
        ('generate RUN --tokenizer ./absent.json', "--tokenizer: found './absent.json'"),
        ('generate RUN --prompt ""', '--prompt must hold'),
        pytest.param('generate RUN --prompt \udce9', '--prompt is not UTF-8', id='Latin-1 prompt'),
        ('export absent out', 'no checkpoint at absent'),
        ('export RUN notes.txt', 'Cannot export to notes.txt'),
        ('export RUN model.pt', 'ending in .safetensors'),
        ('export RUN RUN', 'holds a checkpoint'),
        ('export RUN RUN/checkpoints/best', 'holds a checkpoint'),
        ('export RUN out --max-shard-size big', "--max-shard-size: found 'big'"),
        ('export RUN out.safetensors --max-shard-size 1GB', '--max-shard-size applies to a folder'),
    ],
)
def test_a_bad_command(refused, trained, command, expected):
    assert expected in refused(*(word.replace('RUN', str(trained)) for word in shlex.split(command)))
