"""Exporting over what is already there."""

import os

import pytest


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_the_tokenizer_changes_in_the_same_step_as_the_weights(imoe, trained, tmp_path, monkeypatch):
    folder, seen, replace = tmp_path / 'export', [], os.replace
    imoe('export', trained, folder, '--max-shard-size', '10KB')
    (folder / 'README.md').write_text('mine')
    (folder / 'tokenizer.json').write_text('of an earlier run')
    old = contents(folder)
    monkeypatch.setattr(os, 'replace', lambda *names: seen.append(contents(folder)) or replace(*names))
    imoe('export', trained, folder, '--max-shard-size', '10KB', '--ema')
    new = contents(folder)
    changed = {name.partition('-')[0] for name in old if old[name] != new[name]}
    assert changed == {'model', 'tokenizer.json'}
    assert old in seen and new in seen
    assert all(state in (old, new) for state in seen)


def test_a_config_json_of_the_users_own_is_not_overwritten(imoe, trained, tmp_path):
    (tmp_path / 'config.json').write_text('{"theme": "dark"}')
    assert "is not a model's" in imoe('export', trained, tmp_path, status=2)
    assert contents(tmp_path) == {'config.json': b'{"theme": "dark"}'}


@pytest.mark.parametrize(
    ('command', 'flags', 'name'), [('export', [], 'w.safetensors'), ('report', ['-o'], 'r.html')]
)
def test_a_symlink_as_the_output_is_followed(imoe, trained, tmp_path, command, flags, name):
    (tmp_path / name).symlink_to('real')
    imoe(command, trained, *flags, tmp_path / name)
    assert (tmp_path / name).is_symlink()
    assert (tmp_path / 'real').stat().st_size > 1000
