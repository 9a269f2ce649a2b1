import asyncio
import socket

import pytest

from proxy.protocol.shortcut import BatchedTransport


@pytest.fixture
async def connect():
    """Gives a transport, and the reader of its other end."""
    ends = []

    async def connect():
        ours, theirs = socket.socketpair()
        loop = asyncio.get_running_loop()
        transport, _ = await loop.create_connection(asyncio.Protocol, sock=ours)
        reader, writer = await asyncio.open_connection(sock=theirs)
        ends.extend((transport, writer))
        return BatchedTransport(transport), reader

    yield connect
    for end in ends:
        end.close()


async def test_the_writes_of_a_turn_count_as_unsent_and_arrive_together(connect):
    transport, reader = await connect()
    for turn in (b"1", b"2"):
        transport.write(b"head")
        transport.write(turn)
        assert transport.get_write_buffer_size() == 5
        assert await reader.read(100) == b"head" + turn
        assert transport.get_write_buffer_size() == 0


async def test_closing_loses_no_write(connect):
    transport, reader = await connect()
    transport.write(b"last words")
    transport.close()
    assert await reader.read() == b"last words"


async def test_a_connection_that_breaks_within_the_turn_costs_no_other_its_write(connect):
    (broken, _), (other, reader) = await connect(), await connect()
    broken.write(b"lost")
    other.write(b"kept")
    broken.abort()
    assert await reader.read(100) == b"kept"
