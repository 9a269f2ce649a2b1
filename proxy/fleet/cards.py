"""What one engine says in /v1/models."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

import httpx
import msgspec

from proxy.core.backend import Backend

MAX_OWNER_CHARACTERS = 64


class Card(NamedTuple):
    id: str
    max_model_len: int | None  # an adapter has none
    fields: dict[str, Any]  # all of it

    @property
    def owned_by(self) -> str:
        return str(self.fields.get("owned_by", ""))[:MAX_OWNER_CHARACTERS]


class Listing(NamedTuple):
    cards: list[Card] | None = None  # None if the engine would not say
    refusal: httpx.Response | None = None  # its 4xx, as for a missing key


class _Page(msgspec.Struct):
    data: list[dict[str, Any]]


async def read_cards(
    client: httpx.AsyncClient,
    backend: Backend,
    timeout: float,
    headers: Sequence[tuple[bytes, bytes]],
) -> Listing:
    try:
        async with asyncio.timeout(timeout):
            answer = await client.get(f"{backend.url}/v1/models", headers=headers)
        if answer.is_client_error:
            return Listing(refusal=answer)
        return Listing(list(map(_card_of, msgspec.json.decode(answer.content, type=_Page).data)))
    except (TimeoutError, httpx.HTTPError, msgspec.DecodeError):
        return Listing()


def _card_of(fields: dict[str, Any]) -> Card:
    length = fields.get("max_model_len")
    name = msgspec.convert(fields.get("id"), str)
    return Card(name, length if isinstance(length, int) and 0 < length < 2**40 else None, fields)
