import csv
import gc
import io
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imoe.data.vision.files import LabelledFiles, read_labelled
from imoe.errors import UserError

EXTENSIONS = ('.jpg', '.png')
ROWS = [('a/one.jpg', 'sea lion'), ('b c/two, é.PNG', 'cat'), ('3.jpg', 'sea lion')]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def rows_of(found):
    return [
        (found.path(i).removeprefix(f'{found.root}/'), found.class_names[found.labels[i]])
        for i in range(len(found))
    ]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / 'list.txt').write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_labelled(tmp_path / 'list.txt', EXTENSIONS, **options)

    touch(tmp_path, *(path for path, _ in ROWS))
    return read


@pytest.mark.parametrize(
    'text',
    [
        'a/one.jpg sea lion\nb c/two, é.PNG cat\n3.jpg sea lion',
        '\n# made today\n a/one.jpg\tsea_lion \n\n"b c/two, é.PNG"   cat\n3.jpg sea_lion\n\n',
        'path,label\na/one.jpg,sea lion\n"b c/two, é.PNG",cat\n,\n3.jpg, "sea lion"\n',
        'sep=;\nMy pictures;;\nfile;animal;\na\\one.jpg;sea lion;\nb c\\two, é.PNG;cat;\n3.jpg;sea lion;\n',
        'sea lion\ta/one.jpg\ncat\tb c/two, é.PNG\nsea lion\t3.jpg\n',
        '|Label|file|size\n0|sea lion|a/one.jpg|7\n1|cat|b c/two, é.PNG|\n2|sea lion|3.jpg|9\n',
    ],
)
@pytest.mark.parametrize(('encoding', 'newline'), [('utf-8', '\r'), ('utf-8-sig', '\r\n'), ('utf-16', '\n')])
def test_lists_read_the_same_however_they_were_saved(read, text, encoding, newline):
    found = read(text.replace('\n', newline).encode(encoding))
    assert rows_of(found) == ROWS
    assert found.class_names == ['cat', 'sea lion']
    assert found.fingerprint == LabelledFiles((path, label, 0) for path, label in ROWS).fingerprint


WORDS = st.text('ab é,;"', min_size=0, max_size=5).map(lambda middle: f'x{middle}y')


@given(st.lists(st.tuples(WORDS, st.integers(0, 20)), min_size=1), st.sampled_from(',;\t'), st.booleans())
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter, header):
    folder, text = tmp_path_factory.mktemp('csv'), io.StringIO()
    rows = [(f'{name}.jpg', str(label)) for name, label in rows]
    csv.writer(text, delimiter=delimiter).writerows([('path', 'label')] * header + rows)
    touch(folder, rows[0][0])
    (folder / 'list.csv').write_bytes(text.getvalue().encode())
    assert rows_of(read_labelled(folder / 'list.csv', EXTENSIONS)) == rows


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('3.jpg 0\n\n3.jpg\n', 'line 3.*a path and a label'),
        ('3.jpg,0\n3.jpg;1\n', "line 2.*with ','"),
        ('3.jpg,0\n3.jpg,1,2\n', 'line 2.*2 columns'),
        ('3.jpg,0,1\n', "line 1.*calls one column 'label'"),
        ('3.jpg 300 1\n', "line 1.*'300 1'"),
        ('3.jpg 0\n3.jpg -1\n', "line 2.*'-1'"),
        ('3.jpg 0\n3.jpg 1.5\n', "line 2.*'1.5'"),
        ('3.jpg 0\n3.jpg 99999999999\n', 'line 2.*whole number'),
        ('3.jpg 0\n3.jpg N/A\n3.jpg 1\n', "line 2.*'N/A'"),
        ('3.jpg cat\n3.jpg Cat\n', "line 2.*spelling 'cat'"),
        (b'3.jpg 0\ncaf\xe9.jpg 1\n', r'not UTF-8: .*caf\\xe9\.jpg'),
        ('', 'no line names a file'),
        ('elsewhere.jpg 0\n', 'Set root'),
    ],
)
def test_a_mistake_names_its_line(read, text, message):
    with pytest.raises(UserError, match=f'list.txt.*{message}'):
        read(text)


def test_given_class_names_decide_the_order(read):
    names = ['Sea Lion', 'dog', 'cat']
    assert read('3.jpg cat\n3.jpg sea_lion', class_names=names).labels.tolist() == [2, 0]
    assert read('3.jpg 2.0\n3.jpg 0', class_names=names).labels.tolist() == [2, 0]
    with pytest.raises(UserError, match=r"line 2.*Did you mean 'dog'"):
        read('3.jpg cat\n3.jpg dgo', class_names=names)
    with pytest.raises(UserError, match='from 0 to 2'):
        read('3.jpg 3', class_names=names)


def test_a_list_may_have_no_labels(read):
    found = read('b c/two, é.PNG\n3.jpg 4\n', labelled=False)
    assert [found.path(0), found.path(1)] == [f'{found.root}/b c/two, é.PNG', f'{found.root}/3.jpg']
    assert found.labels is None


def test_a_folder_per_class_leaves_out_stray_files(tmp_path):
    wanted = [('cat/B.JPG', 'cat'), ('cat/more/a.png', 'cat'), ('sea_lion/a.jpg', 'sea lion')]
    stray = ['.DS_Store', 'notes.txt', 'cat/._B.JPG', 'cat/Thumbs.db', '.cache/a.jpg', '__MACOSX/cat/a.jpg']
    touch(tmp_path, *stray, *(path for path, _ in wanted))
    (tmp_path / 'cat/loop').symlink_to(tmp_path)
    assert rows_of(read_labelled(tmp_path, EXTENSIONS)) == wanted
    touch(tmp_path, 'loose.jpg')
    assert len(read_labelled(tmp_path, EXTENSIONS, labelled=False)) == 4
    with pytest.raises(UserError, match=r'loose\.jpg lies in no class folder'):
        read_labelled(tmp_path, EXTENSIONS)


def test_the_fingerprint_follows_paths_and_labels_but_not_the_root():
    def of(root, *rows):
        return LabelledFiles(((path, label, 0) for path, label in rows), root).fingerprint

    first = of('/a', ('x', 'p'), ('y', 'q'))
    assert first == of('/b', ('x', 'p'), ('y', 'q'))
    assert first not in (of('/a', ('x', 'q'), ('y', 'p')), of('/a', ('x', 'p'), ('z', 'q')))


def test_no_python_object_is_kept_per_sample(read):
    text = '3.jpg 0\n' + ''.join(f'{i}.jpg {i % 10}\n' for i in range(20_000))
    before = sys.getallocatedblocks()
    found = read(text)
    gc.collect(0)
    assert sys.getallocatedblocks() - before < 2000 < len(found)


def test_a_single_sample_and_a_folder_that_cannot_be_listed_are_named(tmp_path):
    touch(tmp_path, 'cat/a.JPG')
    with pytest.raises(UserError, match=r'a\.JPG is a single sample'):
        read_labelled(tmp_path / 'cat/a.JPG', EXTENSIONS)
    (tmp_path / 'knot').symlink_to('knot')
    with pytest.raises(UserError, match=r'Cannot read .*knot'):
        read_labelled(tmp_path, EXTENSIONS)


def test_the_short_list_of_imagenet_22k(tmp_path):
    (tmp_path / 'n01440764').mkdir()
    (tmp_path / 'n01440764/n01440764_18.JPEG').touch()
    (tmp_path / 'list.txt').write_text('n01440764 18 1\nn00004475 7 0\n')
    files = read_labelled(tmp_path / 'list.txt', ['.jpeg'])
    assert [files.path(0), files.path(1)] == [
        f'{tmp_path}/n01440764/n01440764_18.JPEG',
        f'{tmp_path}/n00004475/n00004475_7.JPEG',
    ]
    assert files.labels.tolist() == [1, 0]
