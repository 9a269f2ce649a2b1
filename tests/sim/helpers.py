import json

from proxy.protocol.sse import data_of, split_events
from tests.support.requests import path_of

FOR_DECODE = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}


async def post(fleet, engine, body, path=None):
    return await fleet.http.post(
        engine.url + (path or path_of(body)), json=body | {"model": "smol"}
    )


async def prefill(fleet, engine, body):
    one_token = body | FOR_DECODE | {"stream": False, "stream_options": None}
    return {
        "kv_transfer_params": (await post(fleet, engine, one_token)).json()["kv_transfer_params"]
    }


def shape(value):
    """The keys at every depth, with each value as present or null."""
    if isinstance(value, dict):
        # vLLM gives this one as a number or as null, from one request to the next.
        return {key: key == "created_cache_tokens" or shape(each) for key, each in value.items()}
    if isinstance(value, list) and all(isinstance(each, dict) for each in value):
        return [shape(each) for each in value]
    return value is not None


def shapes(text):
    parts = map(data_of, split_events(text.encode())) if text.endswith("\n\n") else [text]
    return [part if part == b"[DONE]" else shape(json.loads(part)) for part in parts]
