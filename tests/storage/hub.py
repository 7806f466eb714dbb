"""Points the hub's own client at a stand-in on the loopback interface."""

import os
import socket
import threading
from contextlib import contextmanager

import fsspec
from huggingface_hub import constants


@contextmanager
def serving_the_hub(server, monkeypatch):
    """Runs ``server`` and gives its URL. Any other host fails the test before it is looked up."""

    def only_loopback(host, *rest, resolve=socket.getaddrinfo, **options):
        assert host == '127.0.0.1', 'the client has missed the stand-in'
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, 'getaddrinfo', only_loopback)
    real, url = constants.ENDPOINT, f'http://127.0.0.1:{server.server_port}'
    for name in [name for name in os.environ if 'proxy' in name.lower()]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(constants, 'ENDPOINT', url)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(real, url)
    monkeypatch.setattr(constants, 'HUGGINGFACE_CO_URL_TEMPLATE', template)
    monkeypatch.setattr(constants, 'HF_HUB_OFFLINE', False)
    monkeypatch.setattr(constants, 'HF_HUB_DISABLE_TELEMETRY', True)
    monkeypatch.setitem(fsspec.config.conf, 'hf', dict(endpoint=url, token=False))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield url
    finally:
        server.shutdown()
