"""Finds token ids in an engine's JSON without parsing it.

A quote inside a JSON string is escaped, so no text of an answer can match these patterns.
"""

import re

_IDS = re.compile(rb'"token_ids": ?\[[^\]]*\]')
_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?(\[[^\]]*\])')


def prompt_ids_in(data: bytes) -> bytes:
    """As a JSON list, or empty."""
    found = _PROMPT_IDS.search(data)
    return found[1] if found else b""


def without_prompt_ids(data: bytes) -> bytes:
    return _PROMPT_IDS.sub(b'"prompt_token_ids":null', data)


def without_ids(data: bytes) -> bytes:
    return _IDS.sub(b'"token_ids":null', data)
