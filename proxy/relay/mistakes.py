"""What people take for JSON. The parser calls all of it an invalid character."""

import re

_POSITION = re.compile(r"\(byte (\d+)\)$")
_MISTAKES = (
    ((b"NaN", b"Infinity"), "JSON has no NaN or Infinity"),
    ((b"//", b"/*", b"#"), "JSON has no comments"),
    ((b"'", "“".encode()), "JSON's strings are in plain double quotes"),
    ((b"```",), "leave the code fence out"),
    ((b"\xff\xfe", b"\xfe\xff"), "send UTF-8, not UTF-16"),
)


def explain(error: Exception, text: bytes | bytearray | memoryview) -> str:
    """Quotes none of the text, since the result is logged."""
    if found := _POSITION.search(str(error)):
        there = bytes(text[int(found[1]) : int(found[1]) + 8])
        for starts, advice in _MISTAKES:
            if there.startswith(starts):
                return f"{advice} {found[0]}"
    return str(error)
