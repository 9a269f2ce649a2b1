"""An engine's bytes, cut anywhere and damaged, through each way of reading them."""

import asyncio
import socket

import httpx
import uvloop
from hypothesis import given
from hypothesis import strategies as st

from proxy.upstream.connection import MAX_UNREAD_BYTES, Connection
from tests.support.fuzz import cut_up, damaged, fuzzed

PARTS = st.lists(st.sampled_from([b"a", b"0\r\n\r\n", b"x" * (MAX_UNREAD_BYTES + 1)]), max_size=3)
# None is `read`. Otherwise `pump`, whose sink has had enough at these turns.
READERS = st.none() | st.sets(st.integers(1, 5))


@st.composite
def answers(draw):
    """Its bytes, its body, and whether it ends before the connection does."""
    parts = draw(PARTS)
    body = b"".join(parts)
    head = draw(st.sampled_from([b"", b"HTTP/1.1 100 Continue\r\n\r\n"])) + b"HTTP/1.1 200 OK\r\n"
    framing = draw(st.sampled_from(["length", "chunks", "close"]))
    if framing == "close":
        return head + b"\r\n" + body, body, False
    if framing == "length":
        return head + b"Content-Length: %d\r\n\r\n%s" % (len(body), body), body, True
    note, trailer = draw(st.sampled_from([(b"", b""), (b";a=b", b"x: y\r\n")]))
    chunks = b"".join(b"%X%s\r\n%s\r\n" % (len(part), note, part) for part in parts)
    return head + b"Transfer-Encoding: chunked\r\n\r\n%s0\r\n%s\r\n" % (chunks, trailer), body, True


async def read_body(connection, pauses):
    parts = []

    def sink(data):
        parts.append(data)
        return len(parts) not in pauses

    await connection.read_head()
    if pauses is None:
        while data := await connection.read():
            parts.append(data)
    else:
        while await connection.pump(sink):
            await asyncio.sleep(0)
    return b"".join(parts)


def receive(pieces, pauses):
    """The body, or None after an error. The engine hangs up after its last piece."""

    async def write(engine):
        for piece in pieces:
            await asyncio.get_running_loop().sock_sendall(engine, piece)
            await asyncio.sleep(0)
        engine.shutdown(socket.SHUT_WR)

    async def exchange():
        ours, engine = socket.socketpair()
        engine.setblocking(False)
        _, connection = await asyncio.get_running_loop().create_connection(Connection, sock=ours)
        connection.send([b"GET / HTTP/1.1\r\n\r\n"])
        writing = asyncio.ensure_future(write(engine))
        try:
            return await asyncio.wait_for(read_body(connection, pauses), 30)
        except httpx.TransportError:
            return None
        finally:
            connection.close()
            await asyncio.gather(writing, return_exceptions=True)
            engine.close()

    return uvloop.run(exchange())


@fuzzed
@given(answers(), READERS, st.data())
def test_a_body_arrives_whole_and_half_a_one_is_an_error(answer, pauses, data):
    wire, body, has_an_end = answer
    assert receive(data.draw(cut_up(wire)), pauses) == body
    if has_an_end:
        part = wire[: -data.draw(st.integers(1, len(wire)))]
        assert receive(data.draw(cut_up(part)), pauses) is None


@fuzzed
@given(answers(), READERS, st.data())
def test_a_damaged_answer_has_one_outcome_however_it_is_cut_and_read(answer, pauses, data):
    wire = answer[0]
    wire = data.draw(damaged(wire[:120], b"\r\n", b"\n", b"1", b"f" * 17, b" ")) + wire[120:]
    assert receive(data.draw(cut_up(wire)), pauses) == receive([wire], None)


def test_a_status_that_no_client_could_be_given_is_an_error():
    assert receive([b"HTTP/1.1 599 Odd\r\n\r\nbody"], None) == b"body"
    assert receive([b"HTTP/1.1 600 Odd\r\n\r\nbody"], None) is None
