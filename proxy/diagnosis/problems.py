"""A problem, and those of a fleet's setup that can be seen without sending it a request.

The status, the log and the doctor all name them from here.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import msgspec

from proxy.config.fleet import FleetConfig
from proxy.config.settings import CONNECTORS, Settings
from proxy.connectors import connector_named
from proxy.core.backend import NO_CONNECTOR, Backend
from proxy.store.view import View

logger = logging.getLogger(__name__)

MAX_NAMED = 3
# A problem is logged once two looks have shown it, since engines come up one after another.
LOOK_SECONDS = 2

Level = Literal["warning", "critical", "fault"]


class Problem(msgspec.Struct, frozen=True, omit_defaults=True):
    """The verdict's have a headline. The doctor's have a remedy, and are warnings or faults."""

    code: str
    level: Level
    text: str
    headline: str = ""
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.text}; {self.remedy}"


def fault(code: str, text: str, remedy: str) -> Problem:
    return Problem(code, "fault", text, remedy=remedy)


def warning(code: str, text: str, remedy: str) -> Problem:
    return Problem(code, "warning", text, remedy=remedy)


def setup_problems(
    backends: Iterable[Backend], settings: Settings, config: FleetConfig
) -> list[Problem]:
    engines = [each for each in backends if each.health == "up" and each.intent != "remove"]
    split = [each for each in engines if each.role != "mixed"]
    return [
        *_of_connectors(split, settings.connector),
        *_of_roles(engines),
        *_of_models(split),
        *_of_contexts(engines),
        *_of_aliases(engines, config),
        *_of_keys(engines, settings, config),
        *_of_transfers(split),
    ]


async def log_setup_problems(view: View, settings: Settings) -> None:
    looked_at: object = None
    found: set[Problem] = set()
    logged: set[Problem] = set()
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        before = found
        if looked_at != (now := (view.backends, view.config)):
            looked_at, found = (
                now,
                set(setup_problems(view.backends.values(), settings, view.config)),
            )
        for problem in (found & before) - logged:
            logger.warning("the fleet is set up wrongly: %s", problem)
        logged = found & before


def named(names: Iterable[str]) -> str:
    listed = list(names)
    others = len(listed) - MAX_NAMED
    return ", ".join(listed[:MAX_NAMED]) + (f" and {others} more" if others > 0 else "")


def grouped(engines: Iterable[Backend], key: Callable[[Backend], str]) -> dict[str, str]:
    """Each value of `key` besides the empty one, and the engines that have it, as text."""
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for engine in engines:
        groups[key(engine)].append(engine.pod or engine.address)
    return {value: named(sorted(names)) for value, names in sorted(groups.items()) if value}


def _of_connectors(split: list[Backend], flag: str) -> Iterator[Problem]:
    def kv_connector(engine: Backend) -> str:
        return engine.kv_connector or {"sglang": "SGLang", "vllm": "vLLM"}.get(engine.owned_by, "")

    speaks = {name: set(connector_named(name).engine_connectors) for name in CONNECTORS}
    for theirs, engines in grouped(split, kv_connector).items():
        # One that nobody knows may be a shared store, which works under `nixl`.
        fitting = [name for name in reversed(CONNECTORS) if speaks[name] & set(theirs.split())]
        if theirs == NO_CONNECTOR:
            remedy = "start them with --kv-transfer-config or --disaggregation-mode, or as --mixed"
            yield fault("no-kv-moved", f"no KV connector runs on {engines}", remedy)
        elif flag not in fitting and (fitting or "SGLang" in speaks[flag]):
            text = f"{theirs} runs on {engines}, but pd-proxy has --connector {flag}"
            yield fault("wrong-connector", text, f"use --connector {[*fitting, 'nixl'][0]}")


def _of_roles(engines: list[Backend]) -> Iterator[Problem]:
    def clash(engine: Backend) -> str:
        # A mixed vLLM engine may well be a consumer of some store.
        is_bound = engine.kv_role and (engine.role != "mixed" or engine.owned_by == "sglang")
        is_wrong = is_bound and engine.kv_role != engine.role
        return f"started to {engine.kv_role}, but registered as {engine.role}" if is_wrong else ""

    for text, names in grouped(engines, clash).items():
        yield fault("wrong-role", f"{text}: {names}", "give each the role that it was started in")


def _of_models(split: list[Backend]) -> Iterator[Problem]:
    sides = {
        role: [each for each in split if each.role == role and each.models]
        for role in ("prefill", "decode")
    }
    listed = {model for each in sides["decode"] for model in each.models}
    alone = [each for each in sides["prefill"] if listed and listed.isdisjoint(each.models)]
    for model, names in grouped(alone, lambda each: each.base_model).items():
        text = f"no decoder serves `{model[:200]}`, the model of the prefiller {names}"
        remedy = "give both sides one --served-model-name, or add a decoder"
        yield fault("no-partner", text, remedy)


def _of_contexts(engines: list[Backend]) -> Iterator[Problem]:
    models: defaultdict[str, list[Backend]] = defaultdict(list)
    for engine in engines:
        models[engine.base_model].append(engine)
    for model, its_own in sorted(models.items()):
        if len(contexts := grouped(its_own, lambda each: str(each.context or ""))) > 1:
            each = "; ".join(f"{tokens} tokens on {names}" for tokens, names in contexts.items())
            text = f"`{model[:200]}` has several context lengths ({each})"
            remedy = "use one --max-model-len, or long prompts can use only some engines"
            yield fault("unlike-contexts", text, remedy)


def _of_aliases(engines: list[Backend], config: FleetConfig) -> Iterator[Problem]:
    if config.aliases and engines and all(each.models for each in engines):
        served = {model for each in engines for model in each.models}
        weighted = {name: filter(each.get, each) for name, each in config.aliases.items()}
        if lost := sorted(name for name, models in weighted.items() if served.isdisjoint(models)):
            text = f"no engine serves any model of the alias {named(lost)}"
            yield fault("unserved-alias", text, "correct its models in the config, or add engines")


def _of_keys(engines: list[Backend], settings: Settings, config: FleetConfig) -> Iterator[Problem]:
    """If all want a key and the proxy has none, it is the clients' own keys that go through."""
    closed = [each.pod or each.address for each in engines if each.wants_key]
    has_keys = settings.backend_api_key or settings.api_key or settings.require_key
    if closed and (has_keys or config.tenants_by_key or len(closed) < len(engines)):
        yield key_refused(closed)


def key_refused(names: list[str]) -> Problem:
    text = f"pd-proxy lacks the key of {named(sorted(names))}"
    return fault("key-refused", text, "give all engines one key, and that as --backend-api-key")


def _of_transfers(split: list[Backend]) -> Iterator[Problem]:
    idle = [b.pod or b.address for b in split if b.never_pulls and b.kv_connector != NO_CONNECTOR]
    if idle:
        text = f"no KV has ever come to {named(sorted(idle))}, so prompts are computed there"
        yield fault("no-kv-moved", text, "run `pd-proxy doctor`")
