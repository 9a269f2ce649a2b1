"""Request bodies, built without encoding the prompt."""

import os
from typing import NamedTuple

from tests.bench.wire import MODEL

ORDINARY_LIMIT = 512
ENDLESS = 500_000  # tokens: more than any benchmark waits for


class Request(NamedTuple):
    path: str
    body: bytes
    tokens: int
    session: str | None = None
    tenant: str | None = None


def text(size, name=None):
    """Texts differ from their first bytes, unless they have the same name."""
    start = (name or os.urandom(8).hex()).encode()
    return (start + b" the quick brown fox jumps" * (size // 26 + 1))[:size]


def chat(size, tokens=1, stream=True, name=None):
    return conversation(b'{"role":"user","content":"%b"}' % text(size, name), tokens, stream)


def conversation(messages, tokens=1, stream=True):
    return _request("/v1/chat/completions", b'"messages":[%b]' % messages, tokens, stream)


def completion(prompt_json, tokens=1, stream=True):
    return _request("/v1/completions", b'"prompt":%b' % prompt_json, tokens, stream)


def _request(path, prompt, tokens, stream):
    """The engines' model ends an answer after one token, unless it is told not to."""
    limit = b'%d,"ignore_eos":true' % tokens if tokens > 1 else b"%d" % ORDINARY_LIMIT
    fields = (MODEL.encode(), prompt, limit, b"true" if stream else b"false")
    return Request(path, b'{"model":"%b",%b,"max_tokens":%b,"stream":%b}' % fields, tokens)
