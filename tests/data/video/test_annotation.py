import json
import os

import pytest

from imoe.data import LabelledVideos
from imoe.errors import ConfigError

VIDEOS = {'a': ('training', 'air_drumming'), 'b': ('training', 'zumba'), 'c': ('validation', 'air drumming')}


@pytest.fixture
def path(tmp_path):
    database = {}
    for name, (subset, label) in VIDEOS.items():
        database[name] = {'subset': subset, 'annotations': {'label': label}}
        folder = tmp_path / 'videos' / subset / label.replace(' ', '_')
        folder.mkdir(parents=True)
        (folder / f'{name}.mp4').touch()
    database['d'] = {'subset': 'testing', 'annotations': {}}
    (tmp_path / 'annotation.json').write_text(json.dumps({'database': database}), 'utf-8-sig')
    (tmp_path / 'category_mapping.txt').write_text('air drumming\t2\nzumba\t0\nyoga\t1\n')
    return tmp_path / 'annotation.json'


def read(path, **settings):
    root = path.parent / 'videos'
    dataset = LabelledVideos(path, **dict(subset='training', root=root, extension='.mp4') | settings)
    paths = [os.path.relpath(dataset.files.path(index), root) for index in range(len(dataset))]
    return dict(zip(paths, dataset.files.labels.tolist(), strict=True)), dataset.class_names


def test_the_mapping_numbers_the_classes_of_every_subset(path):
    names = ['zumba', 'yoga', 'air drumming']
    assert read(path) == ({'training/air_drumming/a.mp4': 2, 'training/zumba/b.mp4': 0}, names)
    assert read(path, subset='validation') == ({'validation/air_drumming/c.mp4': 2}, names)


def test_without_a_mapping_the_names_are_sorted(path):
    path.with_name('category_mapping.txt').unlink()
    assert read(path)[1] == ['air drumming', 'zumba']


@pytest.mark.parametrize(
    ('names', 'labels'), [(['air drumming', 'zumba', 'yoga'], [0, 1]), (['a dance', 'yoga', 'drums'], [2, 0])]
)
def test_class_names_reorder_or_reword_the_classes(path, names, labels):
    files, found = read(path, class_names=names)
    assert (list(files.values()), found) == (labels, names)


@pytest.mark.parametrize('line', ['a', 'a.mp4\r\n', 'a  # silent', 'name\n"a",'])
def test_excluded_videos_are_left_out(path, line):
    path.with_name('exclude_list.txt').write_text(line)
    assert list(read(path)[0]) == ['training/zumba/b.mp4']


@pytest.mark.parametrize(
    ('settings', 'message'),
    [
        (dict(subset=None), 'subset: is required'),
        (dict(subset='train'), "Did you mean 'training'"),
        (dict(subset='testing'), "video 'd'"),
        (dict(extension=''), 'do not exist.*extension'),
        (dict(root=None), 'do not exist.*root'),
        (dict(class_names=['yoga', 'zumba', 'drums']), "found the label 'air_drumming'"),
    ],
)
def test_a_wrong_setting_is_explained(path, settings, message):
    with pytest.raises(ConfigError, match=message):
        read(path, **settings)


@pytest.mark.parametrize(
    ('text', 'message'),
    [('{\n"database": ', 'line 2'), ('[]', 'expected {"database"'), ('{"database": {"x": 3}}', "video 'x'")],
)
def test_a_malformed_file_is_explained(path, text, message):
    path.write_text(text)
    with pytest.raises(ConfigError, match=rf'annotation\.json.*{message}'):
        read(path)


def test_another_spelling_of_the_subset_loses_no_video(path):
    path.write_bytes(path.read_bytes().replace(b'"training"', b'"Training "', 1))
    assert len(read(path)[0]) == 2
