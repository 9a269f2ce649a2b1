"""A replica's copy of the fleet's membership."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from proxy.backend import Backend, Role

logger = logging.getLogger(__name__)

Record = dict[str, str]


def record_of(flat: Sequence[Any]) -> Record:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def backend_of(record: Record) -> Backend:
    nested = {field: msgspec.json.decode(record[field]) for field in ("models", "failing")}
    return msgspec.convert(record | nested, Backend, strict=False)


@dataclasses.dataclass
class Memory:
    """The records as Redis last had them, tombstones included: what `join` can put back."""

    version: int = 0
    forgotten_at: int = 0
    records: dict[str, Record] = dataclasses.field(default_factory=dict)


class View:
    def __init__(self, declared: Sequence[Backend]) -> None:
        # Until Redis has answered, the flags are all that is known.
        self.backends = {backend.address: backend for backend in declared}
        self.models: frozenset[str] = frozenset()
        self.has_unlike_engines = False
        self.overdue: frozenset[str] = frozenset()
        self.replicas: list[str] = []
        self.memory = Memory()
        # Whether the view follows Redis. Otherwise the replica is `degraded`.
        self.is_live = False

    def serving(self, role: Role, model: str | None = None) -> Iterator[Backend]:
        for backend in self.backends.values():
            is_eligible = backend.state == "serving" and backend.role == role
            if is_eligible and (model is None or model in backend.models):
                yield backend

    def update(self, changes: Sequence[Any]) -> None:
        """Applies a result of lua/lib/view.lua."""
        self.memory.version, self.memory.forgotten_at, is_complete, flat_records, replicas = changes
        self.replicas = sorted(replicas)
        if not is_complete and not flat_records:
            return
        records = {record["address"]: record for record in map(record_of, flat_records)}
        backends = {address: backend_of(record) for address, record in records.items()}
        self.memory.records = records if is_complete else self.memory.records | records
        self._replace(backends if is_complete else self.backends | backends)

    def assume_health(self, address: str, is_up: bool, models: tuple[str, ...] | None) -> None:
        """Without Redis, this replica's own probes decide. The next `join` passes them on."""
        backend = self.backends.get(address)
        if not backend or backend.state not in ("waiting", "serving", "down"):
            return
        if is_up:
            models = backend.models if models is None else models
            changed = msgspec.structs.replace(backend, state="serving", health="up", models=models)
        elif backend.state == "serving":
            changed = msgspec.structs.replace(backend, state="down", health="down")
        else:
            return
        if changed != backend:
            self._replace(self.backends | {address: changed})

    def _replace(self, backends: dict[str, Backend]) -> None:
        before = self.backends
        self.backends = {name: new for name, new in backends.items() if new.state != "removed"}
        self.models = frozenset(
            model
            for backend in self.backends.values()
            if backend.role != "prefill"
            for model in backend.models
        )
        base_models = {each.models[0] for each in self.backends.values() if each.models}
        self.has_unlike_engines = len(base_models) > 1
        self.overdue = frozenset(
            name for name, each in self.backends.items() if each.overdue and each.state != "serving"
        )
        for address, backend in (before | self.backends).items():
            state = backend.state if address in self.backends else "removed"
            if address not in before or before[address].state != state:
                level = logging.WARNING if state == "down" else logging.INFO
                logger.log(level, "%s backend %s is %s", backend.role, address, state)
