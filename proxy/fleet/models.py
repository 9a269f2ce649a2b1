"""Asks the engines for their models with a client's key, which the probes may lack."""

import asyncio
import time

from msgspec.structs import replace

from proxy.core.aliases import Headers, Json
from proxy.core.backend import Backend
from proxy.core.tasks import Tasks
from proxy.fleet.probe import Listing, Prober
from proxy.protocol.errors import Failure, Fault
from proxy.scheduler.outliers import Target
from proxy.scheduler.scheduler import Scheduler
from proxy.store.view import View

# An engine can come back with another length at the same address.
FRESH_SECONDS = 30
# After an engine's silence. The requests that queued up meanwhile do not each wait for it again.
RETRY_SECONDS = 1
# Engines are asked in rounds, each twice as large as the last, so that dead ones delay little.
ROUND_SECONDS = 0.25
# One engine may want another key. If this many refuse, it is the client's key that is wrong.
MAX_REFUSALS = 7


class Catalog:
    """The engines' own model cards, and one for each alias."""

    def __init__(self, scheduler: Scheduler, prober: Prober) -> None:
        self._view = scheduler.view
        self._passive_health = scheduler.passive_health
        self._outliers = scheduler.outliers
        self._prober = prober

    async def cards(self, headers: Headers) -> dict[str, Json]:
        """By model. Raises Failure if no engine lists any."""
        ready = [each for each in self._view.engines() if _can_answer(each)]
        listings = await self._ask_all(ready, headers)
        if all(each.cards is None for each in listings):
            others = [each for each in self._view.engines() if not _can_answer(each)]
            listings += await self._ask_all(others, headers)
        if listings and all(each.cards is None for each in listings):
            if listings[0].refusal:
                raise Failure.of_engine(listings[0].refusal)
            raise Failure(Fault.NO_BACKEND, 503, "no engine listed its models")
        cards = {name: card for each in listings for name, card in (each.cards or {}).items()}
        for alias, members in self._view.config.aliases.items():
            if served := [cards[model] for model in members if members[model] and model in cards]:
                cards[alias] = served[0] | {"id": alias}
        return cards

    async def _ask_all(self, backends: list[Backend], headers: Headers) -> list[Listing]:
        """One listing for each group of backends that serve the same models."""
        groups: dict[tuple[str, ...], list[Backend]] = {}
        for backend in sorted(backends, key=self._is_doubted):
            groups.setdefault(backend.models, []).append(backend)
        return await asyncio.gather(*(self._ask(groups[key], headers) for key in sorted(groups)))

    def _is_doubted(self, backend: Backend) -> bool:
        is_ejected = Target(backend.address) in self._outliers.ejections
        return (
            is_ejected or backend.health != "up" or backend.address in self._passive_health.avoided
        )

    async def _ask(self, backends: list[Backend], headers: Headers) -> Listing:
        refusals: list[Listing] = []
        asking: set[asyncio.Task[Listing]] = set()
        asked = 0
        async with Tasks() as tasks:
            while (asking or asked < len(backends)) and len(refusals) < MAX_REFUSALS:
                for backend in backends[asked : 2 * asked + 1]:
                    asking.add(tasks.start(self._prober.list_models(backend, headers)))
                asked = min(2 * asked + 1, len(backends))
                done, asking = await asyncio.wait(asking, timeout=ROUND_SECONDS)
                for listing in (each.result() for each in done):
                    if listing.cards is not None:
                        return listing
                    refusals += [listing] if listing.refusal else []
        return refusals[0] if refusals else Listing()


def _can_answer(backend: Backend) -> bool:
    return backend.role != "prefill" and backend.state in ("serving", "asleep")


class ContextLengths:
    """Each backend's `context`, or what its engine tells a client if it tells the probes none."""

    def __init__(self, view: View, prober: Prober) -> None:
        self._view = view
        self._prober = prober
        self._asking = asyncio.Lock()
        self._asked: list[tuple[str, str]] = []
        self._told: dict[str, Backend] = {}  # by address
        self._expires = 0.0

    async def of(self, model: str | None, headers: Headers) -> int:
        """The shortest among its engines, since any of them may get the request."""
        # Sleeping engines count too, as the request is to wait for them.
        engines = [b for b in self._view.engines() if b.role != "prefill" and b.health == "up"]
        known = {b.address: b for b in engines if b.context and not b.wants_key}
        if unknown := [each for each in engines if each.address not in known]:
            async with self._asking:
                known |= await self._ask(unknown, headers, may_refuse=not known)
        its_own = [b for b in engines if model in known.get(b.address, b).models] or engines
        contexts = [known[each.address].context for each in its_own if each.address in known]
        if not contexts:
            raise Failure(Fault.NO_BACKEND, 503, "no decode backend is available")
        if not any(contexts):
            message = "set stop_conditions.max_tokens: the engines do not list a max_model_len"
            raise Failure(Fault.REJECTED, 400, message)
        return min(filter(None, contexts))

    async def _ask(
        self, engines: list[Backend], headers: Headers, may_refuse: bool
    ) -> dict[str, Backend]:
        asked = [(each.address, each.incarnation) for each in engines]
        if asked == self._asked and time.monotonic() < self._expires:
            return self._told
        listings = await asyncio.gather(*(self._prober.list_models(b, headers) for b in engines))
        refusal = next((each.refusal for each in listings if each.refusal), None)
        if refusal and may_refuse and not any(each.cards for each in listings):
            raise Failure.of_engine(refusal)  # of this client, so it is not kept
        before, self._asked, self._told = self._told, asked, {}
        for engine, listing in zip(engines, listings, strict=True):
            if listing.cards is not None:
                told = replace(engine, models=tuple(listing.cards), context=listing.context or 0)
                self._told[engine.address] = told
            elif engine.address in before:
                self._told[engine.address] = before[engine.address]
        is_whole = len(self._told) == len(engines)
        self._expires = time.monotonic() + (FRESH_SECONDS if is_whole else RETRY_SECONDS)
        return self._told
