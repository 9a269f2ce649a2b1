"""The P/D handshakes, one in each file: `--connector some-name` is SomeName in some_name.py."""

import importlib

from proxy.connectors.base import Connector


def connector_named(name: str) -> type[Connector]:
    module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    connector: type[Connector] = getattr(module, name.title().replace("-", ""))
    return connector
