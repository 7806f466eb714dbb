"""Replacing an export, killed before each of its changes to the folder."""

import errno
import itertools
import os
import shutil

import pytest

from imoe.errors import RunError
from imoe.pretrained.folders import replacing_export

SHARDS = {f'model-0000{n}-of-00002.safetensors' for n in (1, 2)} | {'model.safetensors.index.json'}
COMMON = {'config.json', 'tokenizer.json', 'extra/template.jinja'}
OWN = {'README.md': 'mine', 'model-best-of-3.safetensors': 'mine', 'extra/notes.txt': 'mine'}


def files_of(version, weights):
    return {name: f'{version} {name}' for name in weights | COMMON}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def export(folder, files):
    with replacing_export(folder) as new:
        write(new, files)


def seen_in(folder):
    paths = [*folder.glob('[!.]*'), *folder.glob('extra/*')]
    return {str(path.relative_to(folder)): path.read_text() for path in paths if path.is_file()}


@pytest.fixture
def states_during(monkeypatch, tmp_path):
    """Copies of the folder as a kill would leave it before each call that changes a name."""
    monkeypatch.setattr(os, 'fsync', lambda descriptor: None)
    numbers = itertools.count()

    def watch(folder, action):
        copies, copying = [], []

        def spy(call):
            def changed(*args, **options):
                if not copying:
                    copying.append(True)
                    copies.append(shutil.copytree(folder, tmp_path / str(next(numbers)), symlinks=True))
                    copying.clear()
                return call(*args, **options)

            return changed

        with monkeypatch.context() as patch:
            for name in 'replace', 'rename', 'unlink', 'rmdir', 'link':
                patch.setattr(os, name, spy(getattr(os, name)))
            action()
        return copies

    return watch


@pytest.mark.parametrize(
    ('before', 'after'), [(SHARDS, SHARDS), ({'model.safetensors'}, SHARDS), (SHARDS, {'model.safetensors'})]
)
def test_a_kill_at_any_step_leaves_the_old_export_or_the_new(tmp_path, states_during, before, after):
    folder, old, new = tmp_path / 'export[1]', files_of('old', before), files_of('new', after)
    write(folder, OWN | old)
    states = states_during(folder, lambda: export(folder, new))
    seen = [seen_in(state) for state in states]
    olds = seen.count(OWN | old)
    assert 0 < olds < len(seen)
    assert seen == [OWN | old] * olds + [OWN | new] * (len(seen) - olds)
    third = files_of('third', {'model.safetensors'})
    for state in [*states, folder]:
        export(state, third)
        assert seen_in(state) == OWN | third
        assert not [path for path in state.rglob('*') if path.is_symlink() or path.name.startswith('.')]


def test_without_links_no_mix_has_a_config(tmp_path, states_during, monkeypatch):
    def unsupported(*args, **options):
        raise OSError(errno.EOPNOTSUPP, 'Operation not supported')

    monkeypatch.setattr(os, 'symlink', unsupported)
    folder, old, new = tmp_path / 'export', files_of('old', SHARDS), files_of('new', SHARDS)
    write(folder, OWN | old)
    for seen in map(seen_in, states_during(folder, lambda: export(folder, new))):
        assert OWN.items() <= seen.items()
        assert 'config.json' not in seen or seen in (OWN | old, OWN | new)
    assert seen_in(folder) == OWN | new


def test_files_that_symlinks_led_to_are_untouched(tmp_path):
    write(tmp_path / 'blobs', {'a': 'blob'})
    (tmp_path / 'export').mkdir()
    (tmp_path / 'export/config.json').symlink_to('../blobs/a')
    export(tmp_path / 'export', {'config.json': 'new'})
    assert seen_in(tmp_path / 'export') == {'config.json': 'new'}
    assert seen_in(tmp_path / 'blobs') == {'a': 'blob'}


def test_a_folder_in_the_way_is_kept(tmp_path):
    write(tmp_path, {'tokenizer.json/mine': 'mine', 'config.json': 'old'})
    with pytest.raises(RunError, match=r'Is a directory.*tokenizer\.json'):
        export(tmp_path, {'config.json': 'new', 'tokenizer.json': 'new'})
    assert sorted(path.read_text() for path in tmp_path.rglob('*') if path.is_file()) == ['mine', 'old']
