"""The one spelling of a backend's address, however it was typed."""

import ipaddress
import re
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx

_DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST_NAME = re.compile(r"(?!-)(?=.{1,253}$)([a-z0-9_-]{1,63}(\.|$))+(?<!-)")
# urlsplit drops whatever stands beside the brackets.
_IPV6_AND_PORT = re.compile(r"\[[0-9a-fA-F:.]+(%[\w.-]+)?\](:.*)?", re.ASCII)


class Address(NamedTuple):
    name: str  # host:port or [v6]:port; the backend's identity in Redis
    url: str


def join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and "[" not in host else f"{host}:{port}"


def split_list(text: str) -> list[str]:
    return text.replace(",", " ").split()


def parse_address(text: str) -> Address:
    """Accepts host:port, [v6]:port and http(s) URLs, with or without a trailing / or /v1."""
    text = text.strip()
    if "@" in text:
        # Not quoted, because it holds a password.
        raise ValueError("an address cannot hold credentials; use --backend-api-key")
    try:
        return _parse(text)
    except ValueError as problem:
        raise ValueError(f"{text[:300]!r} is not an address: {problem}") from None


def _parse(text: str) -> Address:
    is_url = "://" in text
    if not text.isprintable():
        raise ValueError("it holds a control character")
    if not is_url and text.count(":") > 1 and "[" not in text:
        raise ValueError("write host:port, or [host]:port for IPv6")
    parts = urlsplit(text if is_url else f"http://{text}")
    if parts.scheme not in _DEFAULT_PORTS:
        raise ValueError("the scheme must be http or https")
    if "[" in parts.netloc and not _IPV6_AND_PORT.fullmatch(parts.netloc):
        raise ValueError("brackets hold an IPv6 address, and only :port follows them")
    if parts.path.rstrip("/") not in ("", "/v1") or parts.query or parts.fragment:
        raise ValueError("only / or /v1 may follow the port")
    try:
        port = parts.port
    except ValueError:
        port = 0
    if port is None and is_url:
        port = _DEFAULT_PORTS[parts.scheme]
    if not port:
        raise ValueError("it needs a port from 1 to 65535, as in host:8000")
    host = _canonical_host(parts.hostname or "")
    name = join_host_port("127.0.0.1" if host == "localhost" else host, port)
    # A certificate names the host as it was typed.
    authority = join_host_port(host, port) if parts.scheme == "https" else name
    return Address(name, f"{parts.scheme}://{authority}")


def _canonical_host(host: str) -> str:
    if ":" in host or host.replace(".", "").isdigit():
        return str(ipaddress.ip_address(host))
    # httpx raises a ValueError for bad punycode, which is better here than at each request.
    if not (_HOST_NAME.fullmatch(host) and httpx.URL(f"http://{host}").host):
        raise ValueError("the host is not a valid name")
    return host
