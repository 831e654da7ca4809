"""The listening socket, and its address."""

import ipaddress
import logging
import socket

from ...errors import UserError
from ..settings import TOKEN_VARIABLE, Settings

_log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise UserError(f"cannot listen on {host}, port {port}: {error.strerror}") from None


def is_loopback(host: str) -> bool:
    found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def warn_if_open(host: str, settings: Settings) -> None:
    if not (is_loopback(host) or settings.token):
        _log.warning("anyone who can reach %s can use this worker; set %s", host, TOKEN_VARIABLE)


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
