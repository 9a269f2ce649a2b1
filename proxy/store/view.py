"""A replica's copy of the fleet's membership and config."""

import dataclasses
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal

import msgspec
import xxhash

from proxy.config.applied import Applied, values_of
from proxy.config.settings import Settings
from proxy.core.aliases import Json
from proxy.core.backend import Backend, Role

logger = logging.getLogger(__name__)

Record = dict[str, str]

# How long, and how many, the models of backends that have left are still known.
DEPARTED_SECONDS = 3600
MAX_DEPARTED_MODELS = 10_000


def record_of(flat: Sequence[Any]) -> Record:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def backend_of(record: Record) -> Backend:
    in_json = record.keys() & {"models", "failing", "ejected"}
    nested = {field: msgspec.json.decode(record[field]) for field in in_json}
    return msgspec.convert(record | nested, Backend, strict=False)


def tag_of(backend: Backend, salt: bytes = b"") -> bytes:
    """Eight characters by which every replica, but no client, can tell the backend."""
    name = f"{backend.address} {backend.incarnation}".encode()
    return xxhash.xxh32_hexdigest(salt + name).encode()


Sleep = Literal["awake", "falling_asleep", "asleep"]
SleepMode = Literal["wait", "abort", "keep"]  # what becomes of the running requests


class Gate(msgspec.Struct, frozen=True):
    state: Sleep = "awake"
    mode: SleepMode = "wait"
    stamp: int = 0

    @property
    def is_aborting(self) -> bool:
        return self.state != "awake" and self.mode == "abort"

    @property
    def lets_admitted_in(self) -> bool:
        return self.state == "awake" or (self.state, self.mode) == ("falling_asleep", "wait")


@dataclasses.dataclass
class Memory:
    """The records as Redis last had them, tombstones included: what `join` can put back."""

    version: int = 0
    forgotten_at: int = 0
    records: dict[str, Record] = dataclasses.field(default_factory=dict)
    gate: Gate = dataclasses.field(default_factory=Gate)


class View:
    def __init__(self, settings: Settings) -> None:
        # Until Redis has answered, the flags are all that is known.
        self.config = self._of_flags = settings.fleet
        self.applied = Applied()
        # Once set it stays, so that taking the last key away shuts everybody out.
        self.requires_key = settings.require_key or bool(settings.api_key)
        self._applied_values: Json = {}
        self.declared = settings.declared_backends()
        self.pod_reports: Callable[[], Sequence[object]] = list  # replaced by fleet/pods.py
        # Replaced with each change, so whoever derives something from it can tell by `is`.
        self.backends = {backend.address: backend for backend in self.declared}
        self._stored_config = ""
        self.models: frozenset[str] = frozenset()
        self.serving_models: frozenset[str] = frozenset()
        self.adapters: frozenset[str] = frozenset()
        self._departed: dict[str, float] = {}  # model -> when a backend that had it left
        self._prefill_models: frozenset[str] = frozenset()
        self.base_models: dict[str | None, str] = {}  # by the model that a request names
        self.common_adapters: dict[
            str | None, str
        ] = {}  # to the base model whose backends all have it
        self.has_unlike_contexts = False
        self.has_unlike_engines = False
        self.has_several_models = False  # adapters aside
        self.has_unlisted_models = False
        self.tags: dict[str, bytes] = {}
        self.tagged: dict[bytes, str] = {}
        self.overdue: frozenset[str] = frozenset()
        self._ignoring_salt: dict[str, frozenset[str]] = {}
        self.replicas: list[str] = []
        self.memory = Memory()
        # Whether the view follows Redis. Otherwise the replica is `degraded`.
        self.is_live = self.has_joined = False

    @property
    def gate(self) -> Gate:
        return self.memory.gate

    @property
    def predicts(self) -> bool:
        """Whether the `latency` policy is in force, and not only asked for."""
        return self.is_live and self.config.policy == "latency"

    @property
    def applied_names(self) -> Collection[str]:
        return self._applied_values.keys()

    @property
    def flags_in_force(self) -> Json:
        return self._of_flags.stored

    def serving(self, role: Role, model: str | None = None) -> Iterator[Backend]:
        for backend in self.backends.values():
            is_eligible = backend.state == "serving" and backend.role == role
            if is_eligible and (model is None or model in backend.models):
                yield backend

    def ignoring_salt(self, path: str) -> frozenset[str]:
        """The backends that cannot keep tenants' caches apart on a route."""
        if path not in self._ignoring_salt:
            found = (address for address, each in self.backends.items() if each.ignores_salt(path))
            self._ignoring_salt[path] = frozenset(found)
        return self._ignoring_salt[path]

    def may_return(self, model: str) -> bool:
        """For a model that no decoder lists: whether its decoders have merely left."""
        has_left = time.monotonic() < self._departed.get(model, -math.inf) + DEPARTED_SECONDS
        return has_left or model in self._prefill_models

    def engines(self) -> list[Backend]:
        """Those that a command concerns. One that has never been up has served nothing of ours."""
        return [each for each in self.backends.values() if each.health != "unknown"]

    def update(self, changes: Sequence[Any]) -> None:
        """Applies a result of lua/lib/fleet/view.lua."""
        version, forgotten_at, is_complete, changed, replicas, gate, config, applied = changes
        if config and config != self._stored_config:
            self._of_flags, self._stored_config = self._of_flags.with_stored(config), config
            self.config = dataclasses.replace(self._of_flags, **self._applied_values)
        if applied:
            self.apply(msgspec.convert(record_of(applied), Applied, strict=False))
        self.memory.version, self.memory.forgotten_at = version, forgotten_at
        self.replicas = sorted(replicas)
        if gate[0] != self.gate.state:
            logger.info("the fleet is %s", gate[0].replace("_", " "))
        self.memory.gate = Gate(*gate)
        if not is_complete and not changed:
            return
        records = {record["address"]: record for record in changed}
        for record in changed:
            del record["load"]  # no part of what is stored, and so of what `join` puts back
        self.memory.records = records if is_complete else self.memory.records | records
        self.follow(changed, is_complete)

    def apply(self, applied: Applied) -> None:
        """Never an older one, which a Redis that has lost writes may have."""
        if applied.version >= self.applied.version:
            self.applied, self._applied_values = applied, values_of(applied.document)
            self.config = dataclasses.replace(self._of_flags, **self._applied_values)
            self.requires_key |= applied.is_closed or bool(self.config.tenants_by_key)

    def follow(self, records: list[Record], is_complete: bool) -> None:
        """Those of Redis or, while that is away, of the fallback."""
        changed = {record["address"]: backend_of(record) for record in records}
        backends = changed if is_complete else self.backends | changed
        before = self.backends
        self.backends = {name: new for name, new in backends.items() if new.state != "removed"}
        for address in before.keys() - self.backends.keys():
            self._note_departure(before[address])
        members, self._ignoring_salt = self.backends.values(), {}
        # Most backends list the same models, of which there may be hundreds.
        prefilled = {each.models for each in members if each.role == "prefill"}
        decoded = {each.models for each in members if each.role != "prefill"}
        answered = {e.models for e in members if e.state == "serving" and e.role != "prefill"}
        listings = sorted((prefilled | decoded) - {()})
        self.models, self._prefill_models = (
            frozenset().union(*decoded),
            frozenset().union(*prefilled),
        )
        self.serving_models = frozenset().union(*answered)
        self.adapters = frozenset().union(*(listing[1:] for listing in listings))
        self.has_several_models = len({listing[0] for listing in decoded if listing}) > 1
        base_models = {listing[0] for listing in listings}
        self.has_unlike_engines = len(base_models) > 1
        self.base_models = {model: listing[0] for listing in listings for model in listing}
        self.base_models[None] = min(base_models, default="")
        self.common_adapters = _common_adapters(listings)
        self.has_unlike_contexts = len({each.context for each in members} - {0}) > 1
        self.has_unlisted_models = any(
            each.health != "unknown" and not each.models for each in self.backends.values()
        )
        self.tags = {address: tag_of(each) for address, each in self.backends.items()}
        self.tagged = {tag: address for address, tag in self.tags.items()}
        self.overdue = frozenset(
            name for name, each in self.backends.items() if each.overdue and each.state != "serving"
        )
        for address, backend in (before | self.backends).items():
            state = backend.state if address in self.backends else "removed"
            if address not in before or before[address].state != state:
                level = logging.WARNING if state == "down" else logging.INFO
                logger.log(level, "%s backend %s is %s", backend.role, address, state)

    def _note_departure(self, backend: Backend) -> None:
        for model in backend.models:
            self._departed.pop(model, None)
            self._departed[model] = time.monotonic()
        surplus = max(0, len(self._departed) - MAX_DEPARTED_MODELS)
        for model in list(itertools.islice(self._departed, surplus)):
            del self._departed[model]


def _common_adapters(listings: list[tuple[str, ...]]) -> dict[str | None, str]:
    by_base = Counter(listing[0] for listing in listings)
    by_model = Counter(model for listing in listings for model in listing)
    pairs = Counter((model, listing[0]) for listing in listings for model in listing[1:])
    return {
        adapter: base
        for (adapter, base), count in pairs.items()
        if count == by_base[base] == by_model[adapter]
    }
