"""Addresses and sockets."""

import ipaddress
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


def _is_literal(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def resolve(address: str) -> tuple[str, int]:
    """Node 0's address, which must be one that the other nodes can reach it at."""
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    try:
        entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot find {host}: {error}") from error
    found = [ipaddress.ip_address(entry[4][0]) for entry in entries]
    best = min(found, key=lambda each: (each.is_loopback, each.version, each))
    # Debian and Ubuntu list a machine's own name as 127.0.1.1.
    if best.is_loopback and host.lower() != "localhost" and not _is_literal(host):
        raise StartupError(
            f"{host} resolves to the loopback address {best} here: "
            "give --dist-init-addr the address at which the other nodes reach node 0"
        )
    return str(best), int(port)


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


def has_message(inbox: zmq.Socket) -> bool:
    """Whether `recv` on a PULL socket would return at once. This is cheaper than `poll(0)`.

    ZMQ's descriptor is edge-triggered, so wait on it only after this has returned False.
    """
    return inbox.get(zmq.EVENTS) != 0  # a PULL socket's only event is POLLIN
