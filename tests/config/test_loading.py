import sys
from pathlib import Path

import pytest
from mmengine.config import Config

from imoe.builder import check_config
from imoe.config import dump_config, load_config
from imoe.config.settings import KEYS
from imoe.errors import UserError

ROOT = Path(__file__).parents[2]
QUICKSTART = ROOT / 'configs/moe_lm/quickstart.py'
INHERIT = f'_base_ = {str(QUICKSTART)!r}'


def test_inheritance_agrees_with_mmengine(write, monkeypatch):
    monkeypatch.setenv('IMOE_TEST_SEED', '7')
    write('bases/a.py', 'model = dict(a=1, b=dict(c=2, d=[3, 4]), e=dict(f=5))', 'total_iters = 8')
    write('bases/b.py', "optimizer = dict(type='SGD', lr=0.1)")
    path = write(
        'child.py',
        "_base_ = ['bases/a.py', 'bases/b.py']",
        'model = dict(b=dict(d=[9]), e=dict(_delete_=True, g={{_base_.optimizer.lr}}))',
        '_base_.optimizer.momentum = 0.9',
        'eval_iter_period = _base_.total_iters // 2',
        "work_dir = 'runs/{{fileBasenameNoExtension}}'",
        'seed = {{$IMOE_TEST_SEED:1}}',
    )
    config = load_config(path)
    assert config.to_dict() == Config.fromfile(path, lazy_import=False).to_dict()
    assert config.model == dict(a=1, b=dict(c=2, d=[9]), e=dict(g=0.1))
    assert (config.eval_iter_period, config.work_dir, config.seed) == (4, 'runs/child', 7)


def test_a_dict_replaces_none_and_a_new_section_drops_its_delete(write):
    write('base.py', 'fp16 = None')
    path = write('a.py', "_base_ = 'base.py'", 'fp16 = dict(a=1)', 'extra = dict(b=dict(_delete_=True, c=2))')
    assert load_config(path).to_dict() == dict(fp16=dict(a=1), extra=dict(b=dict(c=2)))


def test_a_file_saved_on_windows_reads_the_same(write):
    write('base.py', '\ufeffseed = 1\r')
    path = write('a.v2.py', "\ufeff_base_ = 'base.py'\r", "work_dir = 'größe'\r")
    assert load_config(path).to_dict() == dict(seed=1, work_dir='größe')


def test_helpers_are_left_out(write):
    write('base.py', 'unused_here = 3', '_sizes = [i for i in range(2)]')
    path = write(
        'a.py',
        "_base_ = 'base.py'",
        'from math import pi',
        'class Note: pass',
        "text, filename, widths = 'a', 'b', []",
        'for i in range(2):',
        '    widths.append(_base_.unused_here)',
        'def double(n):',
        '    return 2 * n',
        'extra = dict(name=text + filename, widths=[double(n) for n in widths])',
    )
    assert load_config(path).to_dict() == dict(extra=dict(name='ab', widths=[6, 6]))


@pytest.mark.parametrize(
    ('lines', 'message'),
    [
        (['resum = True'], "resum: unknown key. Did you mean 'resume_from'"),
        (["_bases_ = 'a.py'"], "_bases_: unknown key in .*bad.py. Did you mean '_base_'"),
        (['optimzer = dict()', "optimzer['lr'] = 1"], "optimzer: unknown key. Did you mean 'optimizer'"),
        (['optimzer = dict()', 'optimzer.update(lr=1)'], 'optimzer: unknown key'),
        (['_base_.totl_iters = 5'], "totl_iters: unknown key. Did you mean 'total_iters'"),
        (['lr = 1', 'extra = dict(a=[lr for lr in (1, 2)])'], 'lr: unknown key'),
        (["text = 'a'"], 'text: unknown key'),
        (['seed: 3'], "bad.py, line 2: 'seed: 3' sets nothing"),
        (['seed = ('], 'bad.py, line 2: '),
        (['seed = 1 / 0'], 'bad.py, line 2: ZeroDivisionError'),
        (['optimizer.lr = 5'], 'line 2: NameError.*_base_.optimizer'),
        (['with read_base():', '    from .a import *'], 'line 2: instead of read_base'),
        (["_base_ = 'a.py'"], 'set _base_ once'),
        (['extra = dict(f=lambda: 1)'], 'extra.f: .* cannot be saved'),
        (['checkpoint_config = dict(max_keep_ckpt=1)'], "max_keep_ckpt: .* 'max_num_checkpoints'"),
        (
            ['optimizer = dict(paramwise_cfg=dict(custom_key={}))'],
            "paramwise_cfg.custom_key: .* 'custom_keys'",
        ),
        (["optimizer = dict(type='SGD')"], "optimizer: .* betas, inherited from 'AdamW'. Add _delete_=True"),
        (['train_data = dict(samples_per_gpu=2)'], 'train_data.samples_per_gpu: .* Use batch_size'),
        (['fp16 = dict()', 'bf16 = True'], 'bf16: cannot be combined'),
        (['max_iter = 5'], 'max_iter: is another name'),
        (['by_iter = False'], 'total_epochs: is required'),
    ],
)
def test_a_mistake_in_a_file_is_named(write, lines, message):
    with pytest.raises(UserError, match=message):
        check_config(load_config(write('bad.py', INHERIT, *lines)))


def test_a_changed_type_names_all_stray_keys_and_delete_cures_it(write):
    write('base.py', INHERIT, 'optimizer = dict(eps=1e-6)')
    with pytest.raises(UserError, match='does not take betas, eps, inherited'):
        check_config(load_config(write('a.py', "_base_ = 'base.py'", "optimizer = dict(type='SGD')")))
    cured = write('b.py', "_base_ = 'base.py'", "optimizer = dict(_delete_=True, type='SGD', lr=0.1)")
    assert check_config(load_config(cured)).optimizer == dict(type='SGD', lr=0.1)


def test_overriding_a_helper_that_is_already_used_is_refused(write):
    base = write('base.py', 'lr = 0.1', 'optimizer = dict(lr=lr)')
    children = [write(f'{i}.py', "_base_ = 'base.py'", s) for i, s in enumerate(['lr = 5', '_base_.lr = 5'])]
    for arguments in [(base, {'lr': 5}), *((child,) for child in children)]:
        with pytest.raises(UserError, match=r'lr: setting it in .* has no effect: .*base\.py'):
            load_config(*arguments)


def test_overriding_a_key_that_is_already_used_warns(write, caplog):
    path = write('a.py', 'total_iters = 8', 'eval_iter_period = total_iters // 2')
    assert load_config(path, {'total_iters': 2}).to_dict() == dict(total_iters=2, eval_iter_period=4)
    assert '--cfg-options sets total_iters, but' in caplog.text


def test_bad_bases_are_named(write):
    write('b.py', "_base_ = 'a.py'")
    write('seed.py', 'seed = 1')
    write('seed.yaml', 'seed: 1')
    for line, message in [
        ("_base_ = 'b.py'", r'cycle: \S*a\.py -> \S*b\.py -> \S*a\.py'),
        ("_base_ = 'sed.py'", r"sed\.py \(named in _base_ of .*a\.py\): no such .* 'seed\.py'"),
        ("_base_ = 'seed.yaml'", 'a config is a Python file'),
        ("_base_ = ['seed.py', 'seed.py']", "Duplicate keys: {'seed'}"),
        ("if True: _base_ = 'seed.py'", 'at the top level'),
    ]:
        with pytest.raises(UserError, match=message):
            load_config(write('a.py', line))


def test_custom_imports_beside_the_config_are_found_from_its_dump_too(write):
    module = write('project/own_module.py')
    config = load_config(write('project/a.py', INHERIT, "custom_imports = dict(imports=['own_module'])"))
    check_config(load_config(write('work/config.py', dump_config(config))))
    assert sys.modules['own_module'].__file__ == str(module)


@pytest.mark.parametrize(
    ('name', 'message'),
    [
        ('absent_module', "no module named 'absent_module'"),
        ('.broken', 'expected a full name'),
        ('broken', r'broken\.py, line 1: ModuleNotFoundError'),
    ],
)
def test_a_failed_custom_import_is_explained(write, name, message):
    write('broken.py', 'import absent_dependency')
    with pytest.raises(UserError, match=f'custom_imports.imports: .*{message}'):
        check_config(load_config(write('a.py', INHERIT, f'custom_imports = dict(imports={name!r})')))


def test_a_failed_import_can_be_allowed(caplog):
    section = dict(imports='absent_module', allow_failed_imports=True)
    check_config(load_config(QUICKSTART, {'custom_imports': section}))
    assert "no module named 'absent_module'" in caplog.text


def test_every_key_is_documented():
    page = (ROOT / 'docs/config.md').read_text(encoding='utf-8')
    assert [key for key in KEYS if f'`{key}`' not in page] == []
