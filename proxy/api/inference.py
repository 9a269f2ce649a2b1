"""The completion routes, as a plain ASGI endpoint."""

import os

from starlette.types import Receive, Scope, Send

from proxy.api.auth import Auth
from proxy.relay import headers, sse
from proxy.relay.body import Body
from proxy.relay.client import Client, ClientGone, read_body
from proxy.relay.exchange import Exchange, Relay, Request
from proxy.relay.failure import Failure, Fault
from proxy.relay.reply import JSON_TYPE
from proxy.telemetry.trace import Trace


class Inference:
    def __init__(self, relay: Relay, auth: Auth) -> None:
        self._relay = relay
        self._auth = auth

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = Client(receive, send)
        request_id = (
            headers.find(scope["headers"], b"x-request-id") or os.urandom(16).hex().encode()
        )
        trace = Trace(request_id, scope["path"])
        try:
            request = await self._read_request(scope, receive, trace)
            await client.while_connected(Exchange(self._relay, request, client, trace).run())
            trace.finish("degraded" if trace.is_degraded else "ok")
        except ClientGone:
            trace.finish("disconnected")
        except Failure as failure:
            await _report(failure, client, trace)
        finally:
            trace.log(client.status)

    async def _read_request(self, scope: Scope, receive: Receive, trace: Trace) -> Request:
        from_client = scope["headers"]
        self._auth.check_inference(from_client)
        length = headers.find(from_client, b"content-length")
        body = Body(await read_body(receive, length, self._relay.settings.max_body_size))
        trace.model = body.model
        ours = [JSON_TYPE, (b"x-request-id", trace.request_id)]
        for_engine = self._auth.for_engine(from_client) + ours
        return Request(scope["path"], scope["query_string"], for_engine, body)


async def _report(failure: Failure, client: Client, trace: Trace) -> None:
    if client.status:
        trace.finish("broken", failure.cause)
        await client.end(sse.event_of(failure.reply.body) + sse.DONE_EVENT)
    else:
        trace.finish("rejected" if failure.fault is Fault.REJECTED else "failed", failure.cause)
        await client.reply(failure.reply, trace.headers())
