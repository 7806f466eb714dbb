"""The hub's own client against a stand-in for the hub, on the loopback interface."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from imoe import storage
from tests.storage.hub import serving_the_hub

RESTRICTED = 'Access to model org/gated is restricted. You must have access to it and be authenticated.'


class Hub(BaseHTTPRequestHandler):
    """Everyone may see what ``org/gated`` holds, but not read it. ``org/private`` does not show at all."""

    content = b'first'

    def answer(self):
        self.rfile.read(int(self.headers.get('Content-Length', 0)))
        blob = hashlib.sha1(self.content).hexdigest()
        status, headers, body = 200, {}, self.content
        if 'org/private' in self.path:
            status, headers = 401, {'X-Error-Code': 'RepoNotFound'}
        elif '/tree/' in self.path or '/paths-info/' in self.path:
            body = json.dumps([dict(type='file', path='a.txt', size=len(self.content), oid=blob)]).encode()
        elif self.path.startswith('/api/'):
            body = json.dumps(dict(id='org/name', sha=blob)).encode()
        elif 'org/gated' in self.path:
            status, headers = 401, {'X-Error-Code': 'GatedRepo', 'X-Error-Message': RESTRICTED}
        self.send_response(status)
        for name, value in (headers | {'Content-Length': len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != 'HEAD':
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def endpoint(monkeypatch):
    with HTTPServer(('127.0.0.1', 0), Hub) as server, serving_the_hub(server, monkeypatch) as url:
        yield url


def test_a_file_that_changes_at_the_same_size_is_fetched_again(endpoint, monkeypatch):
    assert storage.fetch('hf://org/open/a.txt').read_text() == 'first'
    monkeypatch.setattr(Hub, 'content', b'later')
    assert storage.fetch('hf://org/open/a.txt').read_text() == 'later'


@pytest.mark.parametrize(('name', 'cause'), [('gated', 'gated.*is restricted'), ('private', 'it is private')])
def test_a_closed_repository_gives_its_cause_and_names_the_token(endpoint, tmp_path, caplog, name, cause):
    with pytest.raises(storage.AccessDenied, match=f'{cause}.*HF_TOKEN'):
        storage.fetch(f'hf://org/{name}/a.txt')
    assert 'Trying for up to' not in caplog.text
    with pytest.raises(Exception, match='401') as caught:
        huggingface_hub.hf_hub_download(
            f'org/{name}', 'a.txt', endpoint=endpoint, token=False, cache_dir=tmp_path
        )
    wrapped = FileNotFoundError('as the package datasets reports it')
    wrapped.__cause__ = caught.value
    for error in caught.value, wrapped:
        assert re.search(f'{cause}.*HF_TOKEN', storage.hub_reason(error))
