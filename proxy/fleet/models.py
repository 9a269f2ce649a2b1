"""Asks the engines for their models with a client's key, which the probes may lack."""

import asyncio
import time

from msgspec.structs import replace

from proxy.core.aliases import Headers
from proxy.core.backend import Backend
from proxy.fleet.probe import Prober
from proxy.protocol.errors import Failure, Fault
from proxy.store.view import View

# An engine can come back with another length at the same address.
FRESH_SECONDS = 30
# After an engine's silence. The requests that queued up meanwhile do not each wait for it again.
RETRY_SECONDS = 1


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
