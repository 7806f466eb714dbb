"""How the launchers of a job's machines find each other, before every attempt.

torchrun's own restarts need its store on node 0 to survive, and each machine counts them for itself. So a
machine that comes back could never rejoin. Here each attempt is a new torchrun with a new store.
"""

import json
import select
import socket
import time
from contextlib import suppress
from typing import Any, NamedTuple

from imoe.errors import RunError, UserError
from imoe.logs import logger

WAIT_SECONDS = 1800
PORT_IN_USE = 'PORT: another program, perhaps an earlier job, listens there. Set another.'

_QUIET_SECONDS = 30  # A longer wait is worth a line in the log.
_ANSWER_SECONDS = 10
_RETRY_SECONDS = 0.5
_LONGEST_MESSAGE = 1000


class Attempt(NamedTuple):
    """One start of a job's ranks.

    Attributes:
        restarts: How many attempts came before it.
        launch: A name that they all share, by which the run knows its own checkpoints.
    """

    restarts: int
    launch: str


class Rendezvous:
    """A launcher's connections, which stay open during an attempt. Node 0 listens at ``port``.

    Attributes:
        store: The address and port of the attempt's store, on node 0.
    """

    def __init__(self, address: str, port: int, nodes: int, node: int) -> None:
        self._master = address.strip('[]'), port
        self._nodes, self._node = nodes, node
        self._peers: dict[int, socket.socket] = {}
        self._listener = _listen(port) if nodes > 1 and node == 0 else None
        self.store = self._master

    def meet(self, own: Attempt) -> Attempt:
        """Wait for all machines. One that has come back takes over the attempt of those that stayed."""
        self._hang_up()
        if self._nodes == 1:
            self.store = self._master[0], self._master[1] or _free_port()
            return own
        deadline = time.monotonic() + WAIT_SECONDS
        return self._host(self._listener, own, deadline) if self._listener else self._join(own, deadline)

    def has_lost_peer(self) -> bool:
        """Whether another launcher has died, or has given this attempt up."""
        return any(map(_is_closed, self._peers.values()))

    def own_addresses(self) -> list[str]:
        """Those by which this machine talks to the others."""
        return [_own_address(connection) for connection in self._peers.values()]

    def close(self) -> None:
        self._hang_up()
        if self._listener:
            self._listener.close()

    def _hang_up(self) -> None:
        while self._peers:
            self._peers.popitem()[1].close()

    def _host(self, listener: socket.socket, own: Attempt, deadline: float) -> Attempt:
        attempts = {0: own}
        while missing := self._missing_nodes():
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                raise RunError(f'NODE_RANK {missing} did not join within {WAIT_SECONDS} s.')
            listener.settimeout(min(remaining, _QUIET_SECONDS))
            try:
                attempts |= self._admit(listener.accept()[0])
            except TimeoutError:
                logger.info(f'Waiting for NODE_RANK {missing}.')
        attempt = max(attempts.values())
        self.store = self.own_addresses()[0], _free_port()
        for connection in self._peers.values():
            # By address, since MASTER_ADDR may be a proxy that forwards only PORT.
            _send(connection, attempt=attempt, store=(_own_address(connection), self.store[1]))
        return attempt

    def _missing_nodes(self) -> str:
        present = {node for node, connection in self._peers.items() if not _is_closed(connection)}
        return ', '.join(str(node) for node in range(1, self._nodes) if node not in present)

    def _admit(self, connection: socket.socket) -> dict[int, Attempt]:
        """Take a caller in. Returns its attempt by its node, or nothing if it is none of this job's."""
        try:
            greeting = _receive(connection, _ANSWER_SECONDS)
            nodes, node = int(greeting['nodes']), int(greeting['node'])
            restarts, launch = greeting['attempt']
            attempt = Attempt(int(restarts), str(launch))
        except (OSError, ValueError, KeyError, TypeError):  # Such as a health check.
            connection.close()
            return {}
        if nodes != self._nodes:
            _refuse(connection, f'NNODES: found {nodes}, but node 0 has {self._nodes}.')
            return {}
        if node in self._peers:  # The later one wins, since the earlier may have lost its power.
            _refuse(self._peers[node], f'NODE_RANK: found {node}, which another machine has too.')
        self._peers[node] = _kept_alive(connection)
        return {node: attempt}

    def _join(self, own: Attempt, deadline: float) -> Attempt:
        next_line = time.monotonic() + _QUIET_SECONDS
        while True:
            try:
                self._peers[0] = _kept_alive(socket.create_connection(self._master, _ANSWER_SECONDS))
                _send(self._peers[0], nodes=self._nodes, node=self._node, attempt=own)
                answer = _receive(self._peers[0], max(deadline - time.monotonic(), _RETRY_SECONDS))
                break
            except (OSError, ValueError) as error:
                self._hang_up()
                host, port = self._master
                problem = f'Node 0 does not answer at {host}, port {port} (MASTER_ADDR, PORT): {error}.'
            if time.monotonic() > deadline:
                raise RunError(f'{problem} Gave up after {WAIT_SECONDS} s.')
            if time.monotonic() > next_line:
                logger.info(f'{problem} Still trying.')
                next_line += _QUIET_SECONDS
            time.sleep(_RETRY_SECONDS)
        if 'refusal' in answer:
            raise UserError(answer['refusal'])
        self.store = tuple(answer['store'])
        return Attempt(*answer['attempt'])


def _listen(port: int) -> socket.socket:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    try:
        return socket.create_server(('', port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
    except PermissionError:
        raise UserError(f'PORT: found {port}, at which this user may not listen.') from None
    except OSError:
        raise UserError(PORT_IN_USE) from None


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(('', 0))
        return probe.getsockname()[1]


def _kept_alive(connection: socket.socket) -> socket.socket:
    """A machine that loses its power closes nothing. On Linux this shows it within 12 minutes."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, 'TCP_KEEPIDLE'):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _QUIET_SECONDS)
    return connection


def _own_address(connection: socket.socket) -> str:
    return connection.getsockname()[0].removeprefix('::ffff:')


def _is_closed(connection: socket.socket) -> bool:
    """Nothing is sent after the greeting and its answer, so any event is the end."""
    events = select.poll()
    events.register(connection, select.POLLIN)
    return bool(events.poll(0))


def _send(connection: socket.socket, **message: Any) -> None:
    with suppress(OSError):  # The next read finds the connection closed.
        connection.sendall(json.dumps(message).encode() + b'\n')


def _refuse(connection: socket.socket, reason: str) -> None:
    _send(connection, refusal=reason)
    connection.close()


def _receive(connection: socket.socket, seconds: float) -> dict[str, Any]:
    connection.settimeout(seconds)
    with connection.makefile('rb') as file:
        line = file.readline(_LONGEST_MESSAGE)
    if not line:
        raise ConnectionError('the connection was closed')
    return json.loads(line)
