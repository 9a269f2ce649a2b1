"""KV transfer between simulated engines, with the hazards of the real one."""

import time
import uuid

import httpx
import msgspec

from proxy.address import join_host_port
from proxy.sim.ask import Json
from proxy.sim.cache import BLOCK_TOKENS
from proxy.sim.errors import EngineError
from proxy.sim.model import Kv

LEASE_SECONDS = 30
PULL_SECONDS = 5


class Transfers:
    """A decoder pulls over HTTP, from a route of the prefiller that gives each KV out once."""

    def __init__(self, client: httpx.AsyncClient) -> None:
        self.pulled_tokens = 0
        self._client = client
        self._engine_id = str(uuid.uuid4())
        self._held: dict[str, tuple[Kv, float]] = {}

    def count_held(self) -> int:
        now = time.monotonic()
        self._held = {name: held for name, held in self._held.items() if held[1] > now}
        return len(self._held)

    def hold(self, request_id: str, kv: Kv, tokens: int, cached: int, at: tuple[str, int]) -> Json:
        self.count_held()
        name = f"{request_id}-{uuid.uuid4().hex[:8]}"
        self._held[name] = (kv, time.monotonic() + LEASE_SECONDS)
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(1, tokens // BLOCK_TOKENS + 2))],
            "remote_engine_id": self._engine_id,
            "remote_request_id": name,
            "remote_host": at[0],
            "remote_port": at[1],
            "tp_size": 1,
            "dcp_size": 1,
            "pp_size": 1,
            "remote_num_tokens": tokens,
            "remote_blocks_expiry_time": None,
            "transfer_mode": "pull",
            "remote_prefill_cached_tokens": cached,
        }

    def give_out(self, name: str) -> Kv:
        """Blocks that were freed hold something else by now, and nothing says so."""
        kv, expires = self._held.pop(name, (Kv(0), 0))
        return kv if expires > time.monotonic() else Kv(uuid.uuid4().int % 2**32)

    async def pull(self, params: Json) -> Kv:
        url = f"http://{join_host_port(params['remote_host'], params['remote_port'])}/sim/kv"
        try:
            answer = await self._client.post(
                url, json=params["remote_request_id"], timeout=PULL_SECONDS
            )
            return msgspec.json.decode(answer.raise_for_status().content, type=Kv)
        except httpx.HTTPError:
            raise EngineError(500, "Internal server error") from None
