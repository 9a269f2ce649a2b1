import socket

from proxy.core.address import join_host_port
from proxy.core.errors import CommandError

BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    host = host.strip("[]")
    try:
        return socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            backlog=BACKLOG,
            dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6(),
        )
    except (OSError, TypeError) as problem:
        reason = str(getattr(problem, "strerror", problem)).partition(" (while")[0]
        raise CommandError(f"cannot listen on {join_host_port(host, port)}: {reason}") from None
