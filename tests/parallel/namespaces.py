"""Machines for a test: network namespaces, each with a veth link to a bridge in one more namespace.

Nothing is made in the namespace of the tests themselves, and the machines have no route out of their subnet.
"""

import os
import secrets
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import pytest

IP = shutil.which('ip', path=f'{os.environ["PATH"]}:/usr/sbin:/sbin')
INTERFACE = 'eth7'


def ip(*arguments):
    return subprocess.run([IP, *arguments], check=True, capture_output=True, text=True).stdout


class Machine:
    """One namespace, and its port of the bridge."""

    def __init__(self, name, switch, number):
        self.name, self.address = name, f'10.77.0.{number + 1}'
        self._switch, self._port = switch, f'port{number}'
        ip('-n', switch, 'link', 'add', self._port, 'type', 'veth', 'peer', 'name', INTERFACE, 'netns', name)
        ip('-n', switch, 'link', 'set', self._port, 'master', 'bridge0', 'up')
        ip('-n', name, 'address', 'add', f'{self.address}/24', 'dev', INTERFACE)
        for interface in ('lo', INTERFACE):
            ip('-n', name, 'link', 'set', interface, 'up')

    def command(self, *words):
        return [IP, 'netns', 'exec', self.name, *map(str, words)]

    def cut_link(self):
        """Packets are lost, and neither side is told."""
        ip('-n', self._switch, 'link', 'set', self._port, 'nomaster')

    def mend_link(self):
        ip('-n', self._switch, 'link', 'set', self._port, 'master', 'bridge0')

    def kill(self):
        """Freeze all its processes first, so that none reacts to another's death."""
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in ip('netns', 'pids', self.name).split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), number)


@contextmanager
def network_of(count) -> Iterator[list[Machine]]:
    """Skips the test where they cannot be made. Deleting a namespace deletes its interfaces."""
    if IP is None:
        pytest.skip("network namespaces need Linux and iproute2's ip")
    prefix = f'imoe-test-{secrets.token_hex(4)}'
    with ExitStack() as stack:

        def namespace(name):
            ip('netns', 'add', f'{prefix}-{name}')
            stack.callback(ip, 'netns', 'delete', f'{prefix}-{name}')
            return f'{prefix}-{name}'

        try:
            switch = namespace('switch')
            ip('-n', switch, 'link', 'add', 'bridge0', 'up', 'type', 'bridge')
            machines = [Machine(namespace(number), switch, number) for number in range(count)]
        except subprocess.CalledProcessError as error:
            pytest.skip(f'cannot make network namespaces, which needs root: {error.stderr.strip()}')
        for machine in machines:
            stack.callback(machine.kill)
        yield machines
