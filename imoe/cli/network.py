"""Choose gloo's network interface where its own choice cannot work."""

import fcntl
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

from imoe.logs import logger

_SIOCGIFADDR = 0x8915  # Linux's request for the IPv4 address of an interface.
_IFREQ = struct.Struct('16s4x4s16x')  # Its name, and the address within a sockaddr_in.


def choose_gloo_interface(addresses: Iterable[str]) -> None:
    """Point gloo at the interface that has one of ``addresses``, by which other machines reach this one.

    gloo listens where the host name resolves to, which on Debian, Ubuntu and in many containers is loopback.
    """
    if os.environ.get('GLOO_SOCKET_IFNAME') or sys.platform != 'linux':
        return
    outward = [address for address in addresses if not _is_loopback(address)]
    if outward and _host_name_is_loopback() and (name := _interface_of(outward[0])):
        os.environ['GLOO_SOCKET_IFNAME'] = name
        logger.info(f'Using GLOO_SOCKET_IFNAME={name}, since the host name does not resolve to a network.')


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _host_name_is_loopback() -> bool:
    try:
        *_, address = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0]
    except OSError:
        return True  # gloo then falls back on loopback.
    return _is_loopback(str(address[0]))


def _interface_of(address: str) -> str | None:
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no IPv4 address.
                _, found = _IFREQ.unpack(fcntl.ioctl(probe, _SIOCGIFADDR, _IFREQ.pack(name.encode(), b'')))
                if socket.inet_ntoa(found) == address:
                    return name
    return None
