"""Our transport and httpx's own meet the same servers, and must do the same."""

import asyncio
import contextlib
import re
import ssl

import httpx
import pytest
import trustme

from proxy.upstream.transport import Transport
from tests.support.basics import free_port, until

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"content-length: 5\r\n\r\nhello"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n"


class Scripted:
    """Gives every request the same bytes."""

    def __init__(self, answer, hang_up, piecemeal):
        self.answer, self.hang_up, self.piecemeal = answer, hang_up, piecemeal
        self.requests, self.writers, self.closed = [], [], 0

    async def handle(self, reader, writer):
        self.writers.append(writer)
        with contextlib.suppress(asyncio.IncompleteReadError, OSError), contextlib.closing(writer):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"(?i)content-length: (\d+)", head)
                self.requests.append(
                    (head, await reader.readexactly(int(length[1]) if length else 0))
                )
                step = 1 if self.piecemeal else 1 << 16
                for start in range(0, len(self.answer), step):
                    writer.write(self.answer[start : start + step])
                    await writer.drain()
                    await asyncio.sleep(0)
                    self.written = start + step
                if self.hang_up:
                    break
        self.closed += 1


@pytest.fixture
async def serve():
    servers = []

    async def start(answer, hang_up=False, piecemeal=False, tls=None):
        script = Scripted(answer, hang_up, piecemeal)
        servers.append(await asyncio.start_server(script.handle, "127.0.0.1", 0, ssl=tls))
        port = servers[-1].sockets[0].getsockname()[1]
        script.url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
        return script

    yield start
    for server in servers:
        server.close()


@pytest.fixture(params=["ours", "stock"])
def transport_for(request):
    if request.param == "ours":
        return lambda tls=None: Transport(tls=tls)
    return lambda tls=True: httpx.AsyncHTTPTransport(verify=tls)


@pytest.fixture
async def http(transport_for):
    async with httpx.AsyncClient(transport=transport_for()) as client:
        yield client


@pytest.mark.parametrize("piecemeal", [False, True])
@pytest.mark.parametrize(
    ("answer", "hang_up"),
    [
        (HELLO, False),
        (CHUNKED + b"2\r\nhe\r\n3;x=y\r\nllo\r\n0\r\ntrailer: 1\r\n\r\n", False),
        (OK + b"\r\nhello", True),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + HELLO, False),
        (b"HTTP/1.0 200 OK\r\ncontent-length: 5\r\n\r\nhello", True),
    ],
)
async def test_every_framing_gives_the_body(serve, http, answer, hang_up, piecemeal):
    server = await serve(answer, hang_up, piecemeal)
    for _ in range(2):
        response = await http.post(server.url + "/a?b=c", content=b"ping", headers={"x-a": "1"})
        assert (response.status_code, response.content) == (200, b"hello")
        assert "trailer" not in response.headers
    head, body = server.requests[-1]
    assert head.startswith(b"POST /a?b=c HTTP/1.1\r\n")
    assert b"\r\nx-a: 1\r\n" in head
    assert body == b"ping"
    assert len(server.writers) == (2 if hang_up else 1)


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        OK,
        b"garbage\r\n\r\n",
        HELLO[:-1],
        CHUNKED + b"5\r\nhello\r\n",
        CHUNKED + b"zz\r\n",
        OK + b"x: " + b"y" * 500_000,
    ],
    ids=lambda answer: repr(answer[-12:]),
)
async def test_a_broken_answer_is_an_error(serve, http, answer):
    server = await serve(answer, hang_up=True)
    with pytest.raises(httpx.RemoteProtocolError):
        await http.get(server.url)


async def test_answers_without_a_body_end_at_their_headers(serve, http):
    assert (await http.head((await serve(HELLO[:-5])).url)).content == b""
    assert (await http.get((await serve(b"HTTP/1.1 204 No\r\n\r\n")).url)).status_code == 204


async def test_a_connection_that_we_said_we_would_close_is_not_used_again(serve, http):
    server = await serve(HELLO)
    for _ in range(2):
        await http.get(server.url, headers={"connection": "close"})
    assert len(server.writers) == 2


async def test_a_closed_port_is_a_connect_error(http):
    with pytest.raises(httpx.ConnectError):
        await http.get(f"http://127.0.0.1:{free_port()}")


@pytest.mark.parametrize("answer", [b"", CHUNKED])
async def test_silence_is_a_read_timeout_and_closes_the_connection(serve, http, answer):
    server = await serve(answer)
    with pytest.raises(httpx.ReadTimeout):
        await http.get(server.url, timeout=httpx.Timeout(5, read=0.05))
    await until(lambda: server.closed)


async def test_cancelling_closes_the_connection(serve, http):
    server = await serve(b"")
    request = asyncio.create_task(http.get(server.url))
    await until(lambda: server.requests)
    request.cancel()
    await until(lambda: server.closed)


async def test_a_header_cannot_smuggle_a_line(serve, http):
    server = await serve(HELLO)
    with pytest.raises(httpx.LocalProtocolError):
        await http.get(server.url, headers={"x-a": "1\r\nx-b: 2"})
    assert not server.requests


async def test_tls_checks_the_certificate(serve, transport_for):
    authority = trustme.CA()
    server_tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(server_tls)
    server = await serve(HELLO, tls=server_tls)
    trusting = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    async with httpx.AsyncClient(transport=transport_for(trusting)) as http:
        assert (await http.get(server.url)).content == b"hello"
    async with httpx.AsyncClient(transport=transport_for()) as http:
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            await http.get(server.url)


async def test_an_unread_body_holds_the_server_back(serve, http):
    size = 64 * 1024**2
    server = await serve(OK + b"content-length: %d\r\n\r\n" % size + bytes(size))
    async with http.stream("GET", server.url) as response:
        await until(lambda: server.writers[0].transport.get_write_buffer_size())
        assert server.written < size / 2
        assert len(await response.aread()) == size


async def test_an_idle_connection_is_closed_from_our_side(serve):
    server = await serve(HELLO)
    async with httpx.AsyncClient(transport=Transport(keep_alive=0.05)) as http:
        await http.get(server.url)
        await until(lambda: server.closed)
        assert (await http.get(server.url)).content == b"hello"


async def test_bytes_that_nobody_asked_for_never_become_the_next_answer(serve):
    server = await serve(HELLO + HELLO.replace(b"hello", b"stale"))
    async with httpx.AsyncClient(transport=Transport()) as http:
        assert [(await http.get(server.url)).content for _ in range(2)] == [b"hello"] * 2
