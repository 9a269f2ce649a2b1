"""The token ids in an engine's answer or event, found without parsing it."""

import re

# A quote inside a JSON string is escaped, so no text can match.
_IDS = re.compile(rb'"token_ids": ?\[[^\]]*\]')
_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?(?=\[)')
_SGLANG_IDS = re.compile(rb', ?"response_token_ids": ?\[[^\]]*\]')  # of an unstreamed chat


def split_off_prompt_ids(data: bytes) -> tuple[bytes, bytes]:
    """The data with null in their place, and the ids as a JSON list, or empty."""
    # They may be megabytes, which `find` passes over many times faster than a pattern does.
    found = _PROMPT_IDS.search(data)
    end = found and data.find(b"]", found.end()) + 1
    if not (found and end):
        return data, b""
    return b"%snull%s" % (data[: found.end()], data[end:]), data[found.end() : end]


def without_ids(data: bytes) -> bytes:
    return _IDS.sub(b'"token_ids":null', data)


def split_off_sglang_ids(reply: bytes) -> tuple[bytes, bool]:
    """The reply without them, and whether it had any."""
    bare, count = _SGLANG_IDS.subn(b"", reply)
    return bare, count > 0
