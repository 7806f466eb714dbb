"""Whole runs against an S3 server, moto's, which the test starts on the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from imoe import storage
from imoe.builder import build_runner
from imoe.checkpoint.remote import find_remote
from imoe.config import dump_config
from tests.parallel.runs import assert_identical_run, free_port, train_all
from tests.storage.stores import image_config, text_config, until, write_images
from tests.toys import toy_config

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]

# Holds the run after update 2 until the test has stopped the server, and has it notice silence sooner.
GATE = """
from pathlib import Path
from imoe.checkpoint import uploader
from imoe.engine import Hook
from imoe.registry import HOOKS
from tests.storage.stores import until

uploader._STALL_SECONDS = 4

@HOOKS.register_module()
class Gate(Hook):
    def before_train_iter(self, runner):
        if runner.iter == 2:
            until(Path(__file__).with_name('go').exists)
"""


@pytest.fixture(scope='module')
def server(tmp_path_factory):
    """The process, and an environment in which a client knows of nothing else."""
    port, home = free_port(), tmp_path_factory.mktemp('home')
    endpoint = f'http://127.0.0.1:{port}'
    foreign = ('AWS_', 'FSSPEC_', 'BOTO', 'MOTO_', 'S3')
    environment = {k: v for k, v in os.environ.items() if not (k.startswith(foreign) or 'proxy' in k.lower())}
    impatient = dict(connect_timeout=2, read_timeout=2, retries=dict(total_max_attempts=1))
    environment |= dict(
        AWS_ACCESS_KEY_ID='dummy',
        AWS_SECRET_ACCESS_KEY='dummy-secret',
        AWS_DEFAULT_REGION='us-east-1',
        AWS_ENDPOINT_URL=endpoint,
        AWS_EC2_METADATA_DISABLED='true',
        AWS_SHARED_CREDENTIALS_FILE=str(home / 'none'),
        AWS_CONFIG_FILE=str(home / 'none'),
        BOTO_CONFIG=str(home / 'none'),
        FSSPEC_CONFIG_DIR=str(home),
        IMOE_STORE_WAIT='200',
        OMP_NUM_THREADS='1',
    )
    (home / 's3.json').write_text(json.dumps({'s3': dict(endpoint_url=endpoint, config_kwargs=impatient)}))

    def listening():
        assert process.poll() is None, (home / 'log').read_text()
        with suppress(OSError), socket.create_connection(('127.0.0.1', port)):
            return True

    command = [sys.executable, '-m', 'moto.server', '-H', '127.0.0.1', '-p', str(port)]
    with (
        (home / 'log').open('w') as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            until(listening)
            yield process, environment
        finally:
            process.kill()


def client(environment, code):
    """Runs ``code`` with ``s3`` in a process of its own, since fsspec reads its settings once."""
    code = f'import fsspec; s3 = fsspec.filesystem("s3"); {code}'
    return subprocess.run(
        [sys.executable, '-c', code], env=environment, check=True, capture_output=True, text=True
    ).stdout


def write_text(folder):
    folder.mkdir()
    for part in range(2):
        (folder / f'{part}.txt').write_text(' '.join(str(n * n + part) for n in range(200)))
    return folder


@pytest.mark.parametrize(
    ('bucket', 'write', 'configure'),
    [('images', write_images, image_config), ('text', write_text, text_config)],
)
def test_a_run_reads_mirrors_survives_an_outage_and_resumes_elsewhere(
    server, tmp_path, bucket, write, configure
):
    process, environment = server
    data = write(tmp_path / 'data')
    train_all([configure(tmp_path / 'unbroken', data)])
    client(environment, f's3.mkdir("{bucket}"); s3.put("{data}", "{bucket}/data", recursive=True)')
    (tmp_path / 'gate.py').write_text(GATE)

    def start(name, *arguments, workers=0, hooks=()):
        """On a new machine: the work directory and the cache are empty."""
        config = configure(tmp_path / name, f's3://{bucket}/data', workers, custom_hooks=list(hooks))
        config['checkpoint_config'] = dict(iter_period=1, max_num_checkpoints=2, mirror=f's3://{bucket}/run')
        config['custom_imports'] = dict(imports=['tests.storage.stores', 'gate'])
        (tmp_path / f'{name}.py').write_text(dump_config(config))
        cache = tmp_path / f'cache_{name}'
        cache.mkdir()
        (cache / 'ops').symlink_to(Path(os.environ['IMOE_CACHE_DIR'], 'ops'))
        own = dict(IMOE_CACHE_DIR=str(cache), PYTHONPATH=f'{ROOT}{os.pathsep}{tmp_path}')
        command = [sys.executable, ROOT / 'tools/train.py', tmp_path / f'{name}.py', *arguments]
        return subprocess.Popen(command, env=environment | own)

    def logged(name):
        log = tmp_path / name / 'train.log'
        return log.read_text() if log.exists() else ''

    def wait_for(run, text):
        until(lambda: text in logged('first') or run.poll() is not None)
        assert text in logged('first')

    with start('first', hooks=[dict(type='Gate'), dict(type='StopAt', iteration=4)]) as run:
        try:
            wait_for(run, 'Saved checkpoints/iter_2')
            process.send_signal(signal.SIGSTOP)
            (tmp_path / 'go').touch()
            # Images are read as they are needed, so that run has to wait. The text is in the cache by now.
            wait_for(run, 'Cannot reach s3://' if bucket == 'images' else 'Cannot upload to s3://')
            assert ('Saved checkpoints/iter_4' in logged('first')) == (bucket == 'text')
            process.send_signal(signal.SIGCONT)
            assert run.wait(200) == 0
        finally:
            process.send_signal(signal.SIGCONT)
            run.kill()
    assert f's3://{bucket}/run holds iter_4' in logged('first')

    with start('second', '--resume', workers=1) as run:
        try:
            assert run.wait(200) == 0
        finally:
            run.kill()
    assert f'Fetched s3://{bucket}/run/checkpoints/iter_4' in logged('second')
    assert_identical_run(tmp_path / 'second', tmp_path / 'unbroken')
    kept = client(environment, f'print(*s3.ls("{bucket}/run/checkpoints"))').split()
    assert (len(kept), kept[-1]) == (2, f'{bucket}/run/checkpoints/iter_6')
    assert 'dummy' not in logged('second') + (tmp_path / 'second/config.py').read_text()


def test_a_missing_bucket_is_refused_and_not_created(server, tmp_path):
    config = toy_config(tmp_path / 'run', checkpoint_config__mirror='s3://absent/run')
    code = f'from imoe.builder import build_runner; build_runner({config!r}, resume=True)'
    with pytest.raises(subprocess.CalledProcessError) as caught:
        client(server[1] | dict(PYTHONPATH=str(ROOT)), code)
    assert 'Does its bucket exist?' in caught.value.stderr
    assert 'absent' not in client(server[1], 'print(s3.ls(""))')


def _misbehave_on_s3(folder):
    """One process does it all, since each start is slow."""
    s3, _ = storage.connect('s3://rough')
    s3.mkdir('rough')

    def run(name, mirror, stop, resume=False, keep=None):
        saving = dict(iter_period=1, max_num_checkpoints=keep, mirror=f's3://rough/{mirror}')
        hooks = [dict(type='StopAt', iteration=stop)]
        changes = dict(checkpoint_config=saving, custom_hooks=hooks, val_data=None, eval_iter_period=None)
        runner = build_runner(toy_config(Path(folder, name), **changes), resume)
        start = runner.iter
        runner.train()
        return start

    def mirrored(mirror):
        return [found.iteration for found in find_remote(f's3://rough/{mirror}')]

    run('neighbour', 'exp1', stop=1)
    for key in 'exp[1]/checkpoints/iter_9/model', 'exp1/checkpoints/iter_9/model':
        s3.call_s3('create_multipart_upload', Bucket='rough', Key=key)
    run('a', 'exp[1]', stop=1)
    run('a', 'exp[1]', stop=2, resume=True, keep=1)
    assert (mirrored('exp1'), mirrored('exp[1]')) == ([1], [2])
    uploads = s3.call_s3('list_multipart_uploads', Bucket='rough')['Uploads']
    assert [upload['Key'] for upload in uploads] == ['exp1/checkpoints/iter_9/model']

    run('a', 'exp[1]', stop=4, resume=True)
    rule = dict(Effect='Deny', Principal='*', Action='s3:DeleteObject', Resource='arn:aws:s3:::rough/*')
    s3.call_s3('put_bucket_policy', Bucket='rough', Policy=json.dumps(dict(Statement=[rule])))
    run('a', 'exp[1]', stop=3, resume=Path(folder, 'a/checkpoints/iter_2'))
    assert 'Cannot delete s3://rough/exp[1]/checkpoints/iter_4' in Path(folder, 'a/train.log').read_text()
    assert run('b', 'exp[1]', stop=4, resume=True) == 3

    s3.pipe_file('rough/a.png', b'picture')
    requests, call = [], type(s3)._call_s3
    type(s3)._call_s3 = lambda self, method, *rest, **options: (
        requests.append(method) or call(self, method, *rest, **options)
    )
    assert storage.read_bytes('s3://rough/a.png') == b'picture'
    assert requests == ['get_object'], requests


def test_brackets_unfinished_uploads_denied_deletes_and_the_cost_of_an_image(server, tmp_path):
    code = f'from tests.storage.test_s3 import _misbehave_on_s3; _misbehave_on_s3({str(tmp_path)!r})'
    subprocess.run([sys.executable, '-c', code], env=server[1] | dict(PYTHONPATH=str(ROOT)), check=True)
