"""Frees the KV that a prefiller holds for a decode that will never be sent."""

import asyncio
import contextlib
import logging
import random

from proxy.connectors.base import Dialect, Params
from proxy.core.aliases import Headers
from proxy.core.tasks import Tasks
from proxy.protocol.body import Body
from proxy.protocol.failure import Failure
from proxy.relay.engines import Call, Engines
from proxy.scheduler.suspicions import Suspicions
from proxy.store.view import View

logger = logging.getLogger(__name__)

# Past these bounds the blocks are left to the prefiller's own timer.
MAX_RELEASES = 1000
MAX_DECODERS_TRIED = 3
RELEASE_SECONDS = 10


class BlockReleaser:
    def __init__(
        self, engines: Engines, dialect: Dialect, view: View, suspicions: Suspicions
    ) -> None:
        self.tasks = Tasks()
        self._engines = engines
        self._dialect = dialect
        self._view = view
        self._suspicions = suspicions

    def release(self, params: Params, model: str | None, headers: Headers) -> None:
        body = self._dialect.release_body(params)
        if body and len(self.tasks) < MAX_RELEASES:
            self.tasks.start(self._release(body, model, headers))

    async def _release(self, body: Body, model: str | None, headers: Headers) -> None:
        # Only a decoder can tell the prefiller. One that is draining does it as well as any.
        decoders = [
            backend
            for backend in self._view.backends.values()
            if backend.role == "decode" and (model is None or model in backend.models)
        ]
        avoided = self._suspicions.avoided
        decoders.sort(
            key=lambda each: (each.health != "up", each.address in avoided, random.random())
        )
        for decoder in decoders[:MAX_DECODERS_TRIED]:
            sent = asyncio.Event()
            with (
                contextlib.suppress(Failure, TimeoutError),
                Call(self._engines, decoder.url) as call,
            ):
                async with asyncio.timeout(RELEASE_SECONDS):
                    await call.post(b"/v1/completions", headers, body, sent.set)
                    await call.read()
            if sent.is_set():
                return
        logger.debug("no decoder could free a prefiller's blocks")
