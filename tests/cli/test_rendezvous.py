"""The launchers' rendezvous, between threads on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from imoe.cli import rendezvous
from imoe.cli.rendezvous import Attempt, Rendezvous
from imoe.errors import RunError, UserError
from tests.parallel.runs import free_port
from tests.parallel.test_nodes import wait_until

NEW = Attempt(0, 'new')


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def arrive(port, monkeypatch):
    """Starts a launcher, and gives its rendezvous and the future result of its meeting."""
    monkeypatch.setattr(rendezvous, 'WAIT_SECONDS', 60)
    monkeypatch.setattr(rendezvous, '_RETRY_SECONDS', 0.01)
    with ExitStack() as stack:

        def arrive(node, nodes, attempt=NEW):
            launcher = stack.enter_context(closing(Rendezvous('127.0.0.1', port, nodes, node)))
            return launcher, stack.enter_context(ThreadPoolExecutor(1)).submit(launcher.meet, attempt)

        yield arrive


@pytest.mark.parametrize('returned', [0, 2])
def test_a_machine_that_comes_back_takes_over_the_attempt(arrive, returned):
    going = Attempt(2, 'going')
    launchers = [arrive(node, 3, NEW if node == returned else going) for node in (2, 0, 1)]
    assert [meeting.result() for _, meeting in launchers] == [going] * 3
    assert len({launcher.store for launcher, _ in launchers}) == 1


def test_the_end_of_one_launcher_reaches_all(arrive):
    launchers = [arrive(node, 3) for node in range(3)]
    assert not any(meeting.result() and launcher.has_lost_peer() for launcher, meeting in launchers)
    first, second, third = (launcher for launcher, _ in launchers)
    third.close()
    wait_until(first.has_lost_peer)
    first.close()
    wait_until(second.has_lost_peer)


@pytest.mark.parametrize('words', [b'', b'GET / HTTP/1.1\r\n\r\n', b'[]\n', b'{"nodes": 2}\n', b'\xff\n'])
def test_another_program_that_calls_is_passed_over(arrive, port, words):
    _, meeting = arrive(0, 2)
    with socket.create_connection(('127.0.0.1', port)) as caller:
        caller.sendall(words)
    assert arrive(1, 2)[1].result() == meeting.result() == NEW


def test_wrong_numbers_are_refused_and_the_others_go_on_waiting(arrive):
    first, meeting = arrive(0, 3)
    with pytest.raises(UserError, match='NNODES: found 2, but node 0 has 3'):
        arrive(1, 2)[1].result()
    _, earlier = arrive(1, 3)
    wait_until(first.own_addresses)
    arrive(1, 3)
    with pytest.raises(UserError, match='NODE_RANK: found 1, which another machine has'):
        earlier.result()
    arrive(2, 3)
    assert meeting.result() == NEW


@pytest.mark.parametrize(('node', 'message'), [(0, 'NODE_RANK 1, 2 did not join'), (1, 'MASTER_ADDR, PORT')])
def test_the_missing_machines_are_named(arrive, monkeypatch, node, message):
    monkeypatch.setattr(rendezvous, 'WAIT_SECONDS', 0.1)
    with pytest.raises(RunError, match=message):
        arrive(node, 3)[1].result()


def test_a_port_in_use_is_named(arrive, port):
    with socket.create_server(('127.0.0.1', port)), pytest.raises(UserError, match='PORT: another program'):
        arrive(0, 2)
