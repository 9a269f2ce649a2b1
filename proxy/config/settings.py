"""The settings of one process. docs/configuration.md lists the same flags."""

import dataclasses
import difflib
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from proxy.config.flags import (
    Parser,
    flag,
    flags_of,
    matching,
    number,
    one_of,
    read_flags,
    seconds,
    secret_key,
    size,
    whole_number,
)
from proxy.config.fleet import FleetConfig
from proxy.core.address import Address, join_host_port, parse_address
from proxy.core.backend import Backend, Role
from proxy.core.errors import UsageError

# Each file in that folder is one. They are not imported here, since they import the settings.
_CONNECTOR_FILES = pkgutil.iter_modules([str(Path(__file__).parents[1] / "connectors")])
CONNECTORS = tuple(each.name.replace("_", "-") for each in _CONNECTOR_FILES if each.name != "base")
MIN_WEIGHT, MAX_WEIGHT = 0.001, 1000
MAX_GROUP_CHARACTERS = 200

port_number = whole_number(1, 65535)
_prefix = matching(r"[\w.:-]{1,64}", "1 to 64 letters, digits or any of _ . : -")
_header = matching(r"[\w-]+", "a header's name, such as X-Tenant")
_label = matching(r"(?!-)[a-z0-9-]{1,63}(?<!-)", "a Kubernetes name: up to 63 of a-z, 0-9 and -")
# An empty one would select every pod of the namespace.
_selector = matching(r"[\w!][\w ./=!(),<>-]*", "a label selector, such as app=decode,tier=gpu")


def _key_prefix(text: str) -> str:
    return _prefix(text).removesuffix(":")


def _header_name(text: str) -> str:
    return _header(text).lower()


def _origin(text: str) -> str:
    """As a browser spells it, since the two are compared as text."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z-]+://[\w.:\[\]-]+", origin, re.ASCII):
        raise ValueError(f"{text!r} is neither * nor an origin, such as https://chat.example.com")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _bootstrap_port(text: str) -> tuple[str, int]:
    prefiller, _, port = text.rpartition("=")
    return parse_address(prefiller).name if prefiller else "", port_number(port)


def _callback_host(text: str) -> tuple[str, int | None]:
    has_port = "://" in text or (text.count(":") == 1 or "]:" in text)
    address = parse_address(text if has_port else join_host_port(text, 1))
    host, _, port = address.name.rpartition(":")
    return host, int(port) if has_port else None


def _assignment(text: str) -> tuple[str, str]:
    backend, is_given, value = text.partition("=")
    if not is_given:
        raise ValueError(f"{text!r} is not HOST:PORT=VALUE")
    return parse_address(backend).name, value


def _group(text: str) -> tuple[str, str]:
    backend, group = _assignment(text)
    if len(group) > MAX_GROUP_CHARACTERS:
        raise ValueError(f"a group has at most {MAX_GROUP_CHARACTERS} characters")
    return backend, group


def _weight(text: str) -> tuple[str, float]:
    backend, weight = _assignment(text)
    if not MIN_WEIGHT <= number(weight) <= MAX_WEIGHT:
        raise ValueError(f"{weight!r} is not from {MIN_WEIGHT} to {MAX_WEIGHT}")
    return backend, number(weight)


def _pod_flag(help: str, parse: Callable[[str], Any] = _label) -> Any:
    """A flag that turns discovery on, so its default is applied later."""
    return dataclasses.field(default=None, metadata={**flag(None, help, parse).metadata, "pods": 1})


@dataclasses.dataclass(frozen=True)
class Settings:
    """`fleet` is what these flags propose. What is in force is `View.config`."""

    host: str = flag("127.0.0.1", "address to listen on")
    port: int = flag(8000, "port to listen on", port_number)
    workers: int = flag(1, "processes on this port, each a replica", whole_number(1, 256))
    log_level: str = flag(
        "INFO",
        "DEBUG, INFO, WARNING, ERROR or CRITICAL",
        one_of("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL", warn="WARNING", fatal="CRITICAL"),
    )
    log_format: str = flag("text", "text or json", one_of("text", "json"))
    metrics_timeout: float = flag(2, "seconds for an engine to give its metrics", seconds())

    prefill: tuple[Address, ...] = flag((), "prefill engines: host:port or URLs", parse_address)
    decode: tuple[Address, ...] = flag((), "decode engines", parse_address)
    mixed: tuple[Address, ...] = flag((), "engines that do both phases", parse_address)
    prefiller_hosts: tuple[str, ...] = flag((), "hosts of prefillers", alias="--prefiller-host")
    prefiller_ports: tuple[int, ...] = flag(
        (), "their ports, in the same order", port_number, alias="--prefiller-port"
    )
    decoder_hosts: tuple[str, ...] = flag((), "hosts of decoders", alias="--decoder-host")
    decoder_ports: tuple[int, ...] = flag(
        (), "their ports, in the same order", port_number, alias="--decoder-port"
    )
    group: tuple[tuple[str, str], ...] = flag((), "HOST:PORT=GROUP for any of those", _group)
    weight: tuple[tuple[str, float], ...] = flag((), "HOST:PORT=WEIGHT (default: 1)", _weight)

    kubernetes: bool = flag(False, "discover pods; implied by the flags up to --mixed-port-name")
    kubeconfig: str | None = _pod_flag("default: KUBECONFIG, the pod's own, ~/.kube/config", str)
    namespace: str | None = _pod_flag("of the engines (default: the pod's own, or the context's)")
    discovery_interval: float | None = _pod_flag("between full lists (default: 10)", seconds(0.1))
    prefiller_labels: str | None = _pod_flag("label selector (default: app=prefill)", _selector)
    decoder_labels: str | None = _pod_flag("label selector (default: app=decode)", _selector)
    mixed_labels: str | None = _pod_flag("label selector (default: app=mixed)", _selector)
    prefiller_container: str | None = _pod_flag("the engine's container (default: prefill-engine)")
    decoder_container: str | None = _pod_flag("the engine's container (default: decode-engine)")
    mixed_container: str | None = _pod_flag("the engine's container (default: mixed-engine)")
    prefiller_port_name: str | None = _pod_flag("its port (default: prefill-port)")
    decoder_port_name: str | None = _pod_flag("its port (default: decode-port)")
    mixed_port_name: str | None = _pod_flag("its port (default: mixed-port)")

    redis_url: str | None = flag(
        None,
        "redis://, rediss://, unix://, redis+cluster:// or redis+sentinel:// (default: private)",
        secret=True,
    )
    redis_prefix: str = flag("pd", "start of every Redis key", _key_prefix)
    redis_timeout: float = flag(0.5, "seconds before going on without Redis", seconds(0.05))
    replica_ttl: float = flag(3, "seconds that a silent replica keeps its load", seconds(0.5))

    config: str | None = flag(None, "a YAML file of fleet-wide settings and tenants; it is watched")
    fleet: FleetConfig = dataclasses.field(default_factory=FleetConfig)

    connector: str = flag("nixl", ", ".join(CONNECTORS), one_of(*CONNECTORS))
    bootstrap_port: tuple[tuple[str, int], ...] = flag(
        (),
        "for mooncake and sglang: PORT, or PREFILLER=PORT for one (default: 8998)",
        _bootstrap_port,
    )
    callback_host: tuple[str, int | None] | None = flag(
        None,
        "for ascend-layerwise: where decoders call back; this machine's HOST, or a balancer's "
        "HOST:PORT (default: the address from which they are reached)",
        _callback_host,
    )

    connect_timeout: float = flag(2, "seconds to open a connection to an engine", seconds())
    send_timeout: float = flag(
        30, "seconds that a client may take nothing of its answer", seconds()
    )
    max_body_size: int = flag(64 * 1024**2, "bytes in a request body", size)
    body_timeout: float = flag(30, "seconds that an upload may stall", seconds())
    body_memory: int = flag(512 * 1024**2, "bytes for all that open requests hold", size)

    shutdown_delay: float = flag(2, "seconds of accepting requests after SIGTERM", seconds(0))
    shutdown_grace: float = flag(120, "seconds for open requests to finish then", seconds(0))

    api_key: tuple[str, ...] = flag((), "bearer keys for inference", secret_key, secret=True)
    require_key: bool = flag(False, "refuse callers without a known key, even if none is known")
    tenant_header: str | None = flag(
        None, "header that names the tenant, behind a gateway that sets it", _header_name
    )
    admin_key: str | None = flag(None, "bearer key for admin routes", secret_key, secret=True)
    status_key: str | None = flag(
        None, "bearer key that may only read /metrics, /status and /ui", secret_key, secret=True
    )
    backend_api_key: str | None = flag(
        None,
        "bearer key sent to engines (default: OPENAI_API_KEY)",
        secret_key,
        secret=True,
        other_variable="OPENAI_API_KEY",
    )
    allowed_origins: tuple[str, ...] = flag(
        (), "web pages that may call the inference routes", _origin
    )
    untrusted_clients: bool = flag(False, "ignore priorities and pins, and name no backend")
    admin_open: bool = flag(False, "without --admin-key, let any caller use admin routes")
    status_open: bool = flag(False, "let any caller read /status, /requests and /ui")

    @property
    def discovers_pods(self) -> bool:
        implying = (each.name for each in dataclasses.fields(self) if "pods" in each.metadata)
        return self.kubernetes or any(getattr(self, name) for name in implying)

    def bootstrap_of(self, prefiller: str) -> tuple[str, int]:
        ports = dict(self.bootstrap_port)
        return prefiller.rpartition(":")[0], ports.get(prefiller) or ports.get("", 8998)

    def declared_backends(self) -> list[Backend]:
        roles: dict[Role, Sequence[Address]] = {
            "prefill": [
                *self.prefill,
                *_pair("prefiller", self.prefiller_hosts, self.prefiller_ports, 8001),
            ],
            "decode": [
                *self.decode,
                *_pair("decoder", self.decoder_hosts, self.decoder_ports, 8002),
            ],
            "mixed": self.mixed,
        }
        backends: dict[str, Backend] = {}
        groups, weights = dict(self.group), dict(self.weight)
        for role, addresses in roles.items():
            for name, url in addresses:
                group, weight = groups.get(name, ""), weights.get(name, 1)
                backend = Backend(name, url, role, group=group, weight=weight, by_flags=True)
                if (first := backends.setdefault(name, backend)).role != role:
                    raise UsageError(
                        f"{name} is given as both {first.role} and {role}; "
                        "name an engine that does both only with --mixed"
                    )
        if strangers := (groups.keys() | weights.keys()) - backends.keys():
            raise UsageError(f"--group or --weight names {min(strangers)}, which has no role")
        return list(backends.values())


def _pair(side: str, hosts: Sequence[str], ports: Sequence[int], usual_port: int) -> list[Address]:
    hosts = hosts or ["localhost"] * len(ports)
    ports = ports or [usual_port] * len(hosts)
    if len(hosts) != len(ports):
        raise UsageError(
            f"--{side}-hosts has {len(hosts)} entries but --{side}-ports has {len(ports)}"
        )
    try:
        return [parse_address(join_host_port(*pair)) for pair in zip(hosts, ports, strict=True)]
    except ValueError as problem:
        raise UsageError(f"--{side}-hosts: {problem}") from None


def misspelt_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Name -> the one that was probably meant. A misspelt key would leave the proxy open."""
    known = ["URL", *(field.name.upper() for field in flags_of(Settings))]
    given = (name.removeprefix("PD_PROXY_") for name in environ if name.startswith("PD_PROXY_"))
    return {
        f"PD_PROXY_{name}": f"PD_PROXY_{meant}"
        for name in given
        for meant in difflib.get_close_matches(name.upper(), known, 1, cutoff=0.85)
        if meant != name
    }


def read_settings(
    argv: Sequence[str], environ: Mapping[str, str], epilog: str | None = None
) -> Settings:
    parser = Parser(
        "pd-proxy [serve]",
        "Runs a replica. Each flag has a variable: --redis-url is PD_PROXY_REDIS_URL.",
        epilog,
    )
    parser.add_flags(Settings)
    settings = read_flags(Settings, parser.parse(argv), environ)
    settings.declared_backends()  # so that a mistake in the lists stops the command here
    if settings.callback_host and settings.callback_host[1] and not settings.admin_key:
        raise UsageError("--callback-host with a port needs --admin-key, which signs the callbacks")
    return settings
