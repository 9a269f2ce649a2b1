"""Recorded streams, cut into reads at arbitrary bytes."""

import itertools

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from proxy.relay import sse
from proxy.relay.client import Client
from proxy.relay.failure import Failure, Fault
from proxy.relay.stream import EventStream
from proxy.relay.watchdog import Watchdog
from tests.support.basics import capture

WHOLE = [
    "decode_chat_stream_include_usage",
    "decode_chat_n2_stream",
    "decode_chat_tool_named_stream",
    "decode_completions_stream_multibyte",
    "midstream_abort_by_pause",
]


def recorded(name):
    return capture(name)["response"]["body"].encode()


async def relay(data, cuts=()):
    """Returns what the client was written, and the Failure if there was one."""
    written = []

    async def reads():
        bounds = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
        for start, end in itertools.pairwise(bounds):
            yield data[start:end]

    async def send(message):
        written.append(message["body"])

    stream = EventStream(reads(), Watchdog(()).watch("a:1", 1, ""), can_be_evicted=True)
    try:
        await stream.wait_for_output()
        await stream.relay_to(Client(None, send), 1)
    except Failure as failure:
        return written, failure
    return written, None


arbitrary_cuts = st.lists(st.integers(0, 9999), max_size=40)


@seed(1)
@settings(deadline=None, database=None)
@given(st.sampled_from(WHOLE), arbitrary_cuts, st.sampled_from([b"\n", b"\r\n"]))
async def test_any_framing_gives_the_same_whole_events(name, cuts, line_end):
    data = recorded(name).replace(b"\n", line_end)
    written, failure = await relay(data, cuts)
    assert (b"".join(written), failure) == (data, None)
    assert all(part.endswith(line_end * 2) for part in written)


@seed(1)
@settings(deadline=None, database=None)
@given(st.sampled_from(WHOLE), arbitrary_cuts, st.integers(0, 9999))
async def test_a_stream_that_stops_anywhere_is_a_failure_after_whole_events(name, cuts, stop):
    data = recorded(name)
    written, failure = await relay(data[: stop % len(data)], cuts)
    assert failure.fault is Fault.DISCONNECTED
    assert data.startswith(b"".join(written))
    assert all(part.endswith(b"\n\n") for part in written)


@pytest.mark.parametrize("cuts", [(), range(9999)], ids=["one read", "byte by byte"])
@pytest.mark.parametrize(
    "name", ["error_prefiller_dead_stream", "error_prefiller_dead_completions_stream"]
)
async def test_a_role_or_a_comment_is_no_first_token(name, cuts):
    written, failure = await relay(b": keep-alive\n\n" + recorded(name), cuts)
    assert (written, failure.reply.status) == ([], 500)


@pytest.mark.parametrize("name", ["error_midstream_engine_dead", "midstream_sigkill"])
async def test_the_tokens_before_a_failure_arrive(name):
    written, failure = await relay(recorded(name))
    assert b"".join(written) == recorded(name).partition(b'data: {"error"')[0]
    assert failure


async def test_an_answer_may_talk_about_errors_and_ends():
    texts = [b"error", b"[DONE]", b"recomputed", rb"\n\ndata: {\"error\": 1}\n\n"]
    data = b"".join(b'data: {"choices":[{"text":"%s"}]}\n\n' % text for text in texts)
    written, failure = await relay(data + sse.DONE_EVENT)
    assert (b"".join(written), failure) == (data + sse.DONE_EVENT, None)


async def test_an_endless_event_is_bounded():
    _, failure = await relay(b"data: " + bytes(sse.MAX_EVENT_BYTES))
    assert "too large" in failure.cause
