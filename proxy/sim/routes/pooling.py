"""Embeddings, scores and rankings, which are hashes of their inputs."""

import base64
import hashlib
import struct
import time
import uuid

import msgspec

from proxy.core.aliases import Json
from proxy.sim.ask import Ask
from proxy.sim.settings import SimSettings
from proxy.sim.tokens import tokenize

DIMENSIONS = 8


def embed(body: Json, settings: SimSettings) -> Json:
    prompts = Ask(prompt=body["input"]).prompts(settings)
    vectors = [_vector(ids) for ids in prompts]
    is_packed = body.get("encoding_format") == "base64"  # the openai client's default
    data = [
        {"index": index, "object": "embedding", "embedding": _pack(each) if is_packed else each}
        for index, each in enumerate(vectors)
    ]
    return _listing("embd", data, prompts, settings)


def score(body: Json, settings: SimSettings) -> Json:
    queries = _texts(body.get("text_1") or body["queries"])
    documents = _texts(body.get("text_2") or body["documents"])
    queries *= len(documents) if len(queries) == 1 else 1
    pairs = [tokenize(one + other) for one, other in zip(queries, documents, strict=True)]
    data = [
        {"index": index, "object": "score", "score": _vector(pair)[0]}
        for index, pair in enumerate(pairs)
    ]
    return _listing("score", data, pairs, settings)


def rerank(body: Json, settings: SimSettings) -> Json:
    documents = _texts(body["documents"])
    pairs = [tokenize(body["query"] + document) for document in documents]
    ranked = sorted(enumerate(_vector(pair)[0] for pair in pairs), key=lambda each: -each[1])
    results = [
        {"index": index, "document": {"text": documents[index]}, "relevance_score": relevance}
        for index, relevance in ranked[: body.get("top_n") or None]
    ]
    head = {"id": f"rerank-{uuid.uuid4().hex}", "model": settings.model}
    return {**head, "usage": _usage(pairs), "results": results}


def _texts(value: object) -> list[str]:
    return [value] if isinstance(value, str) else msgspec.convert(value, list[str])


def _vector(ids: list[int]) -> list[float]:
    return [byte / 256 for byte in hashlib.sha256(repr(ids).encode()).digest()[:DIMENSIONS]]


def _pack(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{DIMENSIONS}f", *vector)).decode()


def _usage(prompts: list[list[int]]) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, prompts)))


def _listing(kind: str, data: list[Json], prompts: list[list[int]], settings: SimSettings) -> Json:
    head = {"id": f"{kind}-{uuid.uuid4().hex}", "object": "list", "created": int(time.time())}
    return {**head, "model": settings.model, "data": data, "usage": _usage(prompts)}
