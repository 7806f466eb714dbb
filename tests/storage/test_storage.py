"""Finding, reading and fetching files behind URLs."""

import glob

import fsspec
import pytest

from imoe import storage
from imoe.errors import UserError
from tests.storage.stores import outage


@pytest.fixture
def tree(tmp_path):
    for name in ('a/1.txt', 'a/2.json', 'a/b/3.txt', 'a-b/4.txt', 'a/.hidden.txt', 'x[1].txt'):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    return tmp_path


@pytest.mark.parametrize('pattern', ['a/1.txt', 'a/*.txt', '*/?.txt', '**/*.txt', 'a/[12].*', 'a/**/*.txt'])
def test_a_pattern_finds_what_glob_does(tree, pattern):
    expected = sorted(glob.glob(f'{tree}/{pattern}', recursive=True), key=lambda path: path.split('/'))
    assert [file.url for file in storage.find(f'flaky://{tree}/{pattern}')] == [
        f'flaky://{p}' for p in expected
    ]


def test_folders_and_names_with_brackets(tree):
    assert [file.size for file in storage.find(f'flaky://{tree}/a/')] == [7, 8, 9]
    assert len(storage.find(f'flaky://{tree}/x[1].txt')) == 1
    with pytest.raises(UserError, match='no file matches'):
        storage.find(f'flaky://{tree}/b/*')


def test_a_fetched_file_is_kept_until_it_changes(tree, flaky, monkeypatch):
    monkeypatch.setattr(storage.files, 'CHUNK_BYTES', 3)
    url = f'flaky://{tree}/a/1.txt'
    flaky.trouble = outage(lambda operation, _: operation == 'read', times=2)
    copy = storage.fetch(url)
    assert (copy.name, copy.read_text()) == ('1.txt', 'a/1.txt')
    flaky.trouble = outage(lambda operation, _: operation == 'read')
    assert storage.fetch(url) == copy
    flaky.trouble = None
    (tree / 'a/1.txt').write_text('another text')
    assert storage.fetch(url).read_text() == 'another text'
    assert storage.fetch(tree) == tree


@pytest.mark.parametrize('call', [storage.read_bytes, storage.is_file, storage.list_remote, storage.find])
def test_an_outage_is_not_a_missing_file(tree, flaky, monkeypatch, call):
    monkeypatch.setenv('IMOE_STORE_WAIT', '0')
    flaky.trouble = outage()
    with pytest.raises(storage.Unreachable, match='the store is away'):
        call(f'flaky://{tree}/a')


def test_a_refusal_is_not_waited_out(tree, flaky):
    def refuse(operation, path):
        raise PermissionError('Access Denied')

    flaky.trouble = refuse
    with pytest.raises(storage.Unreachable, match='Check the credentials'):
        storage.read_bytes(f'flaky://{tree}/a/1.txt')


@pytest.mark.parametrize(
    'url',
    [
        'flaky://key:SECRET@bucket/a',
        'flaky://key:SEC/RET+SECRET@bucket/a',
        'flaky://bucket/a?token=SECRET&b=c/SECRET',
    ],
)
def test_credentials_are_refused_without_being_shown(url):
    with pytest.raises(UserError, match='password or a token') as caught:
        storage.read_bytes(url)
    assert 'SEC' not in str(caught.value)


@pytest.mark.parametrize(
    'url', ['s3://b/part-?.txt', 's3://b/?/year=1/a', 'http://h:80/a@2x.png', 'abfs://c@a/b']
)
def test_what_only_resembles_credentials_is_kept(url):
    assert storage.redact(url) == url


def test_a_missing_back_end_names_its_extra(monkeypatch):
    def missing(scheme):
        raise ImportError(scheme)

    with pytest.raises(UserError, match='knows no s4://'):
        storage.connect('s4://bucket')
    monkeypatch.setattr(fsspec, 'get_filesystem_class', missing)
    for scheme in ('s3', 'gs'):
        with pytest.raises(UserError, match=rf"pip install 'imoe\[{scheme}\]'"):
            storage.connect(f'{scheme}://bucket')


class HttpError(Exception):
    """Like gcsfs's, which is no ``OSError``."""

    def __init__(self, message, code):
        super().__init__(f'{message}, {code}')
        self.code = code


@pytest.mark.parametrize(
    ('error', 'reason'),
    [
        (
            OSError('Forbidden: b/bucket/o/a\nme does not have storage.objects.get access'),
            'objects.get access',
        ),
        (HttpError('Anonymous caller does not have access', 401), 'Anonymous caller'),
    ],
)
def test_a_refusal_in_the_manner_of_gcsfs_fails_at_once_with_its_reason(tree, flaky, error, reason):
    asked = []

    def refuse(operation, path):
        asked.append(path)
        raise error

    flaky.trouble = refuse
    with pytest.raises(storage.AccessDenied, match=reason):
        storage.read_bytes(f'flaky://{tree}/a/1.txt')
    assert len(asked) == 1


def test_a_server_error_in_the_manner_of_gcsfs_is_waited_out(tree, flaky):
    errors = [HttpError('Backend Error', 503)]

    def fail_once(operation, path):
        if errors:
            raise errors.pop()

    flaky.trouble = fail_once
    assert storage.read_bytes(f'flaky://{tree}/a/1.txt') == b'a/1.txt'


@pytest.mark.parametrize('name', ['exp[1]', 'exp*', 'exp?', 'exp::1'])
def test_a_folder_that_exists_is_literal_in_a_pattern(tmp_path, name):
    for folder in name, 'exp1':
        (tmp_path / folder).mkdir()
        (tmp_path / folder / 'a.txt').write_text(folder)
    assert storage.glob_local(f'{tmp_path}/{name}/*.txt') == [f'{tmp_path}/{name}/a.txt']
    (file,) = storage.find(f'file://{tmp_path}/{name}/*.txt')
    assert storage.read_bytes(file.url) == name.encode()
    assert storage.glob_local(f'{tmp_path}/ex[p]1/*.txt') == [f'{tmp_path}/exp1/a.txt']
