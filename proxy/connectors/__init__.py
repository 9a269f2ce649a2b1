"""The P/D handshakes, one in each file: `--connector some-name` is SomeName in some_name.py."""

import importlib

from proxy.connectors.base import Dialect


def connector_named(name: str) -> type[Dialect]:
    module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    connector: type[Dialect] = getattr(module, name.title().replace("-", ""))
    return connector
