"""Addresses and sockets."""

import resource
import socket
from contextlib import suppress

import psutil
import zmq

from finback.config import StartupError


def raise_file_limit() -> None:
    """The usual 1,024 is fewer than one full batch of connections."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def resolve(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise StartupError(f"cannot find {host}: {error}") from error
    return str(min(found)[4][0]), int(port)  # IPv4 sorts first


def family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def own_address(towards: str) -> str:
    """Connecting a datagram socket sends nothing, but has the kernel choose the route."""
    with socket.socket(family(towards), socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((towards, 9))
        except OSError as error:
            raise StartupError(f"cannot reach {towards}: {error}") from error
        return probe.getsockname()[0]


def interface_of(host: str) -> str:
    having = (
        name for name, found in psutil.net_if_addrs().items() for a in found if a.address == host
    )
    return next(having, "lo")


def endpoint(host: str, port: int | str = "*") -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def connect(sock: zmq.Socket, address: str) -> None:
    sock.ipv6 = "[" in address
    sock.connect(address)


def bind(sock: zmq.Socket, address: str) -> str:
    """Returns the address, with its port filled in."""
    sock.ipv6 = "[" in address
    try:
        sock.bind(address)
    except zmq.ZMQError as error:
        raise StartupError(f"cannot listen on {address}: {error.strerror}") from error
    return sock.getsockopt_string(zmq.LAST_ENDPOINT)
