"""Streams, against the `openai` package's reader and the JSON parser."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai._streaming import SSEDecoder

from proxy.protocol import sse
from proxy.protocol.errors import Failure
from proxy.protocol.token_ids import split_off_prompt_ids, without_ids
from proxy.relay.continuation.chunk import Chunk
from proxy.relay.continuation.transcript import Transcript
from tests.support.fuzz import cut_up, damaged, fuzzed, made_of

LINES = st.sampled_from([b"data: 1", b"data:2", b'data: "data:"', b": ping", b"event: e", b""])
TEXTS = made_of(
    *'"\\\né😀\u2028\0}]',
    '"token_ids":[1]',
    '"prompt_token_ids":[1]',
    '"},"logprobs":null,"finish_reason":null}]',
    most=4,
)
IDS = st.none() | st.lists(st.integers(0, 200_000), max_size=3)


@fuzzed
@given(st.lists(st.tuples(LINES, st.sampled_from([b"\n", b"\r\n"]))), st.data())
def test_events_are_those_that_a_client_reads_wherever_the_stream_is_cut(lines, data):
    stream, framer = b"".join(map(b"".join, lines)), sse.Framer()
    events = [
        event
        for piece in data.draw(cut_up(stream))
        for event in sse.split_events(framer.feed(piece))
    ]
    wanted = [event.data.encode() for event in SSEDecoder().iter_bytes(iter([stream]))]
    assert list(filter(None, map(sse.data_of, events))) == list(filter(None, wanted))


@st.composite
def chunks(draw, is_chat):
    """In vLLM's order of fields, and mostly just text, so that many can be scanned."""
    rarely = lambda usual, *others: draw(st.sampled_from([usual] * 8 + list(others)))  # noqa: E731
    text = draw(TEXTS)
    delta = {draw(st.sampled_from(["content", "reasoning", "reasoning_content"])): text}
    delta |= rarely({}, {"tool_calls": [{"index": 0}]}, {"content": "x"})
    logprobs = {"text_offset": [draw(st.integers(0, 9))], "tokens": [text]}
    choice = {
        "index": 0,
        **({"delta": delta} if is_chat else {"text": text}),
        "logprobs": draw(st.sampled_from([None, logprobs])),
        "finish_reason": rarely(None, "stop"),
        **rarely({}, {"stop_reason": None}),
        "token_ids": draw(IDS),
    }
    return {"id": draw(TEXTS), "choices": [choice], **rarely({}, {"usage": {"total_tokens": 1}})}


def event_of(chunk, separators=(",", ":"), ensure_ascii=False):
    text = json.dumps(chunk, separators=separators, ensure_ascii=ensure_ascii)
    return b"data: %s\n\n" % text.encode()


def contents(transcript):
    names = "parts ids field has_all_ids has_reasoning is_just_text reasoning_tokens ends_cleanly"
    names += " text"
    return {name: getattr(transcript, name) for name in names.split()}


@fuzzed
@given(st.booleans(), st.booleans(), st.data())
def test_scanning_records_what_parsing_does(is_chat, is_ascii, data):
    scanned, parsed = Transcript(is_chat), Transcript(is_chat)
    for read in data.draw(st.lists(st.lists(chunks(is_chat), min_size=1, max_size=2), max_size=4)):
        events = b"".join(event_of(chunk, ensure_ascii=is_ascii) for chunk in read)
        for transcript in [parsed] if scanned.scan(events) else [parsed, scanned]:
            for chunk in read:
                transcript.add(Chunk(chunk))
        assert contents(scanned) == contents(parsed)


@fuzzed
@given(st.booleans(), st.data())
def test_events_that_differ_in_little_are_scanned_as_each_would_be_alone(is_chat, data):
    usual = {"delta": {"content": "word"}} if is_chat else {"text": "word"}
    usual |= {"logprobs": None, "finish_reason": None, "token_ids": [7]}
    usual = event_of({"id": "a", "choices": [{"index": 0, **usual}]})
    edits = st.one_of(
        st.tuples(st.just(b"word"), TEXTS.map(lambda text: json.dumps(text)[1:-1].encode())),
        st.tuples(st.just(b"word"), st.sampled_from([b"x", b"x\\", b"x\n", b'x","more":"y'])),
        st.tuples(st.just(b"7"), st.sampled_from([b"", b"8", b"8,9", b"-1"])),
        st.sampled_from(
            [(b"content", b"reasoning"), (b'n":null', b'n":"stop"'), (b"]}]}", b"]]]]")]
        ),
    )
    together, alone = Transcript(is_chat), Transcript(is_chat)
    for old, new in data.draw(st.lists(edits, max_size=6)):
        event, alone._template = usual.replace(old, new), None
        scanned = together.scan(event)
        assert scanned == alone.scan(event)
        assert scanned in (b"", without_ids(event))
        assert contents(together) == contents(alone)


@fuzzed
@given(st.booleans(), st.data())
def test_a_damaged_event_is_the_engines_failure_and_no_crash(is_chat, data):
    event = event_of(data.draw(chunks(is_chat)))
    event = data.draw(damaged(event, b",", b"0", b"\\", b"\\ud83d", b'"', b"[", b"\n"))
    transcript = Transcript(is_chat)
    with contextlib.suppress(Failure):
        if not transcript.scan(event):
            transcript.add(Chunk.parse(sse.data_of(event)))
        assert transcript.count_ids() == len(transcript.ids)
        assert transcript.text_offset >= 0
        assert isinstance(transcript.text, str)


@fuzzed
@given(chunks(True), IDS, st.sampled_from([(",", ":"), (", ", ": ")]))
def test_ids_are_found_and_hidden_as_the_parser_would(chunk, prompt_ids, separators):
    event = sse.data_of(event_of(chunk | {"prompt_token_ids": prompt_ids}, separators))
    assert json.loads(split_off_prompt_ids(event)[1] or "null") == prompt_ids
    chunk["prompt_token_ids"] = chunk["choices"][0]["token_ids"] = None
    assert json.loads(without_ids(split_off_prompt_ids(event)[0])) == chunk


@pytest.mark.parametrize(
    ("good", "bad", "part"),
    [
        (b"Hi", b"\\ud83d", "text"),
        (b"Hi", b"\xff", "text"),
        (b"[7]", b"[7,,8]", "ids"),
        (b'"tokens"', b'"other"', "text_offset"),
    ],
)
def test_what_was_scanned_and_cannot_be_read_is_the_engines_failure(good, bad, part):
    logprobs = {"text_offset": [0], "tokens": ["a"]}
    choice = {"index": 0, "text": "Hi", "logprobs": logprobs, "finish_reason": None}
    transcript = Transcript(is_chat=False)
    assert transcript.scan(event_of({"choices": [choice | {"token_ids": [7]}]}).replace(good, bad))
    with pytest.raises(Failure, match="malformed"):
        getattr(transcript, part)
