"""What a user without the checkout relies on. tools/check_install.sh tries a real installation."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from imoe.cli import main
from imoe.config import load_config
from imoe.registry import MODELS

ROOT = Path(__file__).parents[2]
FILES = {str(path.relative_to(ROOT / 'configs'))[:-3]: path for path in (ROOT / 'configs').rglob('*.py')}


def test_every_config_is_listed_with_a_whole_sentence(imoe):
    listed = dict(line.split(maxsplit=1) for line in imoe('configs').splitlines())
    assert listed.keys() == FILES.keys()
    for name, summary in listed.items():
        assert FILES[name].read_text().startswith(f'# {summary}\n')
        assert summary.endswith('.'), name


def test_a_folder_is_listed_and_a_typo_is_named(imoe):
    names = [line.split()[0] for line in imoe('configs', 'mae').splitlines()]
    assert names == sorted(name for name in FILES if name.startswith('mae/'))
    assert "Did you mean 'mae/vit_base'?" in imoe('configs', 'mae/vitbase', status=2)


@pytest.mark.parametrize('name', ['moe_lm/quickstart', 'uni_perceiver/glue/rte', '_base_/data2vec2_glue'])
def test_a_printed_config_works_in_another_folder(imoe, name, tmp_path):
    (tmp_path / 'copy.py').write_text(imoe('configs', name))
    assert load_config(tmp_path / 'copy.py').to_dict() == load_config(FILES[name]).to_dict()


def test_training_and_testing_by_name(imoe, tiny, tmp_path, monkeypatch, last_validation):
    monkeypatch.chdir(tmp_path)
    imoe('train', 'moe_lm/quickstart', *tiny)
    work_dir = Path('work_dirs/moe_lm_quickstart')
    assert f'"loss": {last_validation(work_dir)}' in imoe('test', 'moe_lm/quickstart', work_dir, *tiny)


@pytest.mark.parametrize('option', ['--set', '--cfg-options'])
def test_an_option_that_swallows_the_checkpoint_is_named(option, capsys):
    with pytest.raises(SystemExit, match='2'):
        main(['test', 'a.yaml', option, 'a=b', 'work_dirs/a'])
    assert f'CHECKPOINT. {option} takes all the words' in capsys.readouterr().err


def test_import_brings_a_model_of_the_users(imoe, quickstart, tiny, tmp_path, monkeypatch):
    def forget():
        del MODELS.module_dict['ImportedLM'], sys.modules['imported_lm']
        sys.path[:] = path

    path = list(sys.path)
    monkeypatch.setattr(sys, 'path', list(path))
    monkeypatch.chdir(tmp_path)
    Path('imported_lm.py').write_text(
        'from imoe.models import MoELM\nfrom imoe.registry import MODELS\n'
        '@MODELS.register_module()\nclass ImportedLM(MoELM): pass\n'
    )
    own = 'model.type=ImportedLM', 'custom_imports.imports=imported_lm'
    imoe('train', quickstart, '--work-dir', 'run', *tiny, *own)
    generate = 'generate', 'run', '--max-new-tokens', 5
    expected = imoe(*generate)
    forget()
    assert '--import MODULE' in imoe(*generate, status=2)
    assert "--import: no module named 'imported'" in imoe(*generate, '--import', 'imported', status=2)
    assert '--import: there is no file a.py' in imoe(*generate, '--import', 'a.py', status=2)
    assert imoe(*generate, '--import', 'imported_lm') == expected
    forget()
    imoe('export', 'run', 'exported', '--import', tmp_path / 'imported_lm.py')
    assert Path('exported/config.json').is_file()
    forget()


def environment(**variables):
    command = [sys.executable, '-m', 'imoe.cli', 'env']
    variables = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_env_says_why_the_op_fell_back_and_keeps_secrets(tmp_path):
    output = environment(
        IMOE_CACHE_DIR=tmp_path, IMOE_OPS='auto', CXX='absent++', IMOE_TOKEN='hunter2', HF_TOKEN='hunter2'
    )
    assert f'torch build: {torch.__version__}' in output
    assert f'cache: {tmp_path}\nops: torch\n' in output
    assert "ops fell back because: the C++ compiler 'absent++' was not found" in output
    assert 'IMOE_TOKEN is set' in output
    assert 'hunter2' not in output


@pytest.mark.slow
def test_env_survives_a_torch_that_crashes(tmp_path):
    (tmp_path / 'torch.py').write_text('import os\nos.kill(os.getpid(), 9)')
    output = environment(PYTHONPATH=tmp_path)
    assert 'mmengine: 0.' in output
    assert 'ops: failed: killed by signal 9' in output
