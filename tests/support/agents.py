"""One question on each of the three routes, as the real clients assemble its answer."""

import asyncio
import contextlib
import itertools
import json
from typing import NamedTuple

import anthropic
import openai

from proxy.sim import model, template, tokens
from tests.support.requests import TRUSTING_NOBODY

CHAT, MESSAGES, RESPONSES = PATHS = ("/v1/chat/completions", "/v1/messages", "/v1/responses")
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}


class Broken(Exception):
    pass


ERRORS = (Broken, openai.APIError, anthropic.APIError)


class Said(NamedTuple):
    reasoning: str
    text: str
    calls: list  # of names and arguments
    ending: str
    prompt_tokens: int
    output_tokens: int


def request_for(path, question, tools=False, limit=40, model="sim", **fields):
    messages, function = [{"role": "user", "content": question}], {"name": "weather"}
    own, tool = {
        CHAT: (
            {"messages": messages, "max_tokens": limit, "stream_options": {"include_usage": True}},
            {"type": "function", "function": function | {"parameters": SCHEMA}},
        ),
        MESSAGES: (
            {"messages": messages, "max_tokens": limit},
            function | {"input_schema": SCHEMA},
        ),
        RESPONSES: (
            {"input": question, "max_output_tokens": limit},
            {"type": "function", **function, "parameters": SCHEMA},
        ),
    }[path]
    return {"model": model, **own, **({"tools": [tool]} if tools else {}), **fields}


async def assemble(url, path, body, key="unused"):
    """With the client's own stream helper. Also gives the events."""
    known = ("model", "messages", "input", "max_tokens", "max_output_tokens")
    arguments = {name: body[name] for name in known if name in body}
    arguments["extra_body"] = {name: each for name, each in body.items() if name not in known}
    options = {"api_key": key, "max_retries": 0}
    if path == MESSAGES:
        http = anthropic.DefaultAsyncHttpxClient(verify=TRUSTING_NOBODY)
        client = anthropic.AsyncAnthropic(base_url=url, http_client=http, **options)
        async with client, client.messages.stream(**arguments) as stream:
            events = [each.to_dict(warnings=False) async for each in stream]
            return _of_message((await stream.get_final_message()).to_dict()), events
    http = openai.DefaultAsyncHttpxClient(verify=TRUSTING_NOBODY)
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", http_client=http, **options) as client:
        if path == RESPONSES:
            async with client.responses.stream(**arguments) as stream:
                events = [each.to_dict(warnings=False) async for each in stream]
                return said_in(path, events), events
        async with client.chat.completions.stream(**arguments) as stream:
            events = [each.chunk.to_dict() async for each in stream if each.type == "chunk"]
            return _of_chat(stream.current_completion_snapshot.to_dict(warnings=False)), events


def said_in(path, events):
    """Checks that the stream is well formed, which the clients hardly do."""
    if errors := [each for each in events if each["type"] == "error"]:
        raise Broken(errors[0])
    return (_of_message_events if path == MESSAGES else _of_response_events)(events)


def expected(question, calls):
    """From the simulator on /v1/messages or /v1/responses, with tools."""
    prompt = tokens.tokenize(template.render_chat([{"role": "user", "content": question}]))
    output = list(model.generate(model.kv_of(prompt), 0, "chosen", calls))
    text, *called = b"".join(output).replace(tokens.CALL_END, b"").decode().split("<call>")
    made = [("weather", json.loads(each)) for each in called]
    return Said("", text, made, "calls", len(prompt), len(output))


def _of_chat(reply):
    [choice], usage = reply["choices"], reply["usage"]
    message = choice["message"]
    functions = [each["function"] for each in message.get("tool_calls") or ()]
    assert len({each["id"] for each in message.get("tool_calls") or ()}) == len(functions)
    calls = [(each["name"], each["arguments"]) for each in functions]
    said = message.get("reasoning") or "", message.get("content") or "", calls
    return Said(*said, choice["finish_reason"], usage["prompt_tokens"], usage["completion_tokens"])


def _of_message(message):
    blocks, usage = message["content"], message["usage"]
    said = ("".join(each.get(field, "") for each in blocks) for field in ("thinking", "text"))
    calls = [(each["name"], each["input"]) for each in blocks if each["type"] == "tool_use"]
    prompt = sum(
        usage.get(f"{kind}input_tokens") or 0 for kind in ("", "cache_read_", "cache_creation_")
    )
    ending = message["stop_reason"].replace("tool_use", "calls")
    return Said(*said, calls, ending, prompt, usage["output_tokens"])


def _of_message_events(events):
    start, *middle, ending, stop = events
    assert (start["type"], ending["type"], stop["type"]) == (
        "message_start",
        "message_delta",
        "message_stop",
    )
    blocks = []
    for index, its_events in itertools.groupby(middle, lambda each: each["index"]):
        opening, *deltas, closing = its_events
        assert (index, closing["type"]) == (len(blocks), "content_block_stop")
        blocks.append(block := dict(opening["content_block"]))
        for field in ("text", "thinking", "partial_json"):
            block[field] = "".join(each["delta"].get(field, "") for each in deltas)
        block["input"] = json.loads(block["partial_json"] or "{}")
    return _of_message({"content": blocks, "usage": ending["usage"], **ending["delta"]})


def _of_response_events(events):
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    created, _, *middle, ending = events
    response, items = ending["response"], []
    assert response["id"] == created["response"]["id"]
    for index, its_events in itertools.groupby(middle, lambda each: each["output_index"]):
        opening, *inner, closing = its_events
        assert (opening["type"], closing["type"]) == (
            "response.output_item.added",
            "response.output_item.done",
        )
        assert {each["item_id"] for each in inner} == {opening["item"]["id"], closing["item"]["id"]}
        assert "".join(each.get("delta", "") for each in inner) == _text_of(closing["item"])
        assert (index, closing["item"]["id"]) == (len(items), response["output"][index]["id"])
        items.append(closing["item"])
    assert list(map(_text_of, items)) == list(map(_text_of, response["output"]))
    return of_response(response)


def of_response(response):
    output, usage = response["output"], response["usage"]
    said = (
        "".join(_text_of(e) for e in output if e["type"] == k) for k in ("reasoning", "message")
    )
    calls = [(e["name"], json.loads(e["arguments"])) for e in output if "arguments" in e]
    ending = "calls" if calls and response["status"] == "completed" else response["status"]
    return Said(*said, calls, ending, usage["input_tokens"], usage["output_tokens"])


def _text_of(item):
    return item.get("arguments") or "".join(each["text"] for each in item.get("content") or ())


class Cutter:
    """Stands before an engine, and breaks a stream's connection after a number of its events."""

    def __init__(self):
        self.cuts = []  # for the next streams
        self.made = 0
        self.hangs = False  # a stream that is cut stays open, until its engine has gone

    async def start(self, port, host="127.0.0.1"):
        async def serve(reader, writer):
            try:
                from_engine, to_engine = await asyncio.open_connection(host, port)
            except ConnectionError:
                writer.close()
                return
            copying = [
                asyncio.create_task(self._copy(reader, to_engine, may_cut=False)),
                asyncio.create_task(self._copy(from_engine, writer, may_cut=True)),
            ]
            try:
                await asyncio.wait(copying, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for each in copying:
                    each.cancel()
                writer.close()
                to_engine.close()

        self.server = await asyncio.start_server(serve, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self.server.sockets[0].getsockname()[1]}"
        return self

    async def _copy(self, reader, writer, may_cut):
        left = None
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(2**16):
                if may_cut and data.startswith(b"HTTP/"):
                    left = self.cuts.pop(0) if self.cuts and b"text/event-stream" in data else None
                if left is not None and data.count(b"\n\n") > left:
                    self.made += 1
                    writer.write(b"".join(each + b"\n\n" for each in data.split(b"\n\n")[:left]))
                    await writer.drain()
                    while self.hangs and await reader.read(2**16):
                        pass
                    return
                left = left and left - data.count(b"\n\n")
                writer.write(data)
                await writer.drain()
