"""A handshake that goes decoder first takes one new file, and no change to any other."""

import asyncio
import shutil
import sys

from starlette.requests import Request
from starlette.responses import JSONResponse

from tests.support.basics import ROOT, free_port, until
from tests.support.requests import completion

CONNECTOR = """
import asyncio
import contextlib
import uuid

from proxy.connectors.base import Connector


class DecoderFirst(Connector):
    @contextlib.asynccontextmanager
    async def running(self):
        self.callbacks = {}
        async with await asyncio.start_server(self.on_callback, "127.0.0.1") as server:
            self.port = server.sockets[0].getsockname()[1]
            yield

    async def on_callback(self, reader, writer):
        token, blocks = (await reader.readline()).decode().split()
        self.callbacks.pop(token).set_result(blocks)
        writer.close()

    async def handshake(self, legs, request, prefiller):
        token = uuid.uuid4().hex
        callback = self.callbacks[token] = asyncio.Future()

        async def prefill_when_called():
            body = self._one_token_body(request, blocks=await callback)
            await legs.prefill(body, request.headers)

        await legs.decode({"port": self.port, "token": token}, prefill_when_called())
"""


def engine(answer):
    async def app(scope, receive, send):
        reply = {"data": [{"id": "sim"}]}
        if scope["method"] == "POST":
            reply = await answer((await Request(scope, receive).json())["kv_transfer_params"])
        await JSONResponse(reply)(scope, receive, send)

    return app


async def test_a_connector_that_goes_decoder_first_is_one_file(fleet, tmp_path):
    pushed = asyncio.Queue()

    async def prefill(params):
        pushed.put_nowait(f"KV in {params['blocks']}")
        return {}

    async def decode(params):
        _, writer = await asyncio.open_connection("127.0.0.1", params["port"])
        writer.write(f"{params['token']} blocks-7\n".encode())
        writer.close()
        return {"choices": [{"text": await pushed.get(), "finish_reason": "stop"}]}

    prefiller, decoder = await fleet.serve(engine(prefill)), await fleet.serve(engine(decode))
    shutil.copytree(ROOT / "proxy", tmp_path / "proxy")
    (tmp_path / "proxy/connectors/decoder_first.py").write_text(CONNECTOR)
    url = f"http://127.0.0.1:{(port := free_port())}"
    flags = f"--port {port} --prefill {prefiller.url} --decode {decoder.url} --shutdown-delay 0"
    flags += f" --redis-url {fleet.redis.url} --connector decoder-first"
    replica = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "proxy", *flags.split(), cwd=tmp_path
    )
    try:
        await until(lambda: fleet.redis.client.exists("pd:pool:prefill", "pd:pool:decode") == 2)
        reply = await fleet.http.post(f"{url}/v1/completions", json=completion())
        assert reply.json()["choices"][0]["text"] == "KV in blocks-7"
        await fleet.idle()
    finally:
        replica.terminate()
        await replica.wait()
