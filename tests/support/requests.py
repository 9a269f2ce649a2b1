"""Requests for the simulated model, and the answers that they must get."""

import asyncio
import contextlib
import itertools
import json
import ssl

import httpx

from proxy.sim import model, template, tokens
from proxy.upstream.transport import KEEP_ALIVE_SECONDS

_serial = itertools.count(100000)
# By default each client loads all certificates, which takes longer than most tests.
TRUSTING_NOBODY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

TEXT_ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses")


def chat(**fields):
    messages = [{"role": "user", "content": f"{next(_serial)}: héllo"}]
    return {"model": "sim", "messages": messages, "max_tokens": 12, **fields}


def completion(**fields):
    return {"model": "sim", "prompt": f"{next(_serial)} once upon", "max_tokens": 12, **fields}


def path_of(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def expected(body):
    """The text from an engine with default settings, before any stop string is applied."""
    prompt = body.get("prompt")
    if "messages" in body:
        options = body.keys() & {"add_generation_prompt", "continue_final_message"}
        prompt = template.render_chat(body["messages"], **{name: body[name] for name in options})
    kv = model.kv_of(tokens.tokenize(prompt) if isinstance(prompt, str) else prompt)
    limit = body.get("max_completion_tokens") or body.get("max_tokens")
    limit = limit or (None if "messages" in body else 16)
    least = float("inf") if body.get("ignore_eos") else body.get("min_tokens", 0)
    text = b"".join(itertools.islice(model.generate(kv, least), limit)).decode(errors="replace")
    # A token that ends inside a character is never shown, not even the space that it starts with.
    return text.removesuffix(" \ufffd").removesuffix("\ufffd")


def events_of(response):
    """Fails on half an event."""
    if not response.headers["content-type"].startswith("text/event-stream"):
        return [response.json()]
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def data_of(response):
    """The events of any route, or its whole reply."""
    if not response.headers["content-type"].startswith("text/event-stream"):
        return [response.json()]
    lines = response.text.split("\n")
    return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]


def on_route(path, text, limit=12, **fields):
    """A body that asks a route that generates to go on from the text."""
    messages = [{"role": "user", "content": text}]
    own = {
        "/v1/completions": {"prompt": text, "max_tokens": limit},
        "/v1/chat/completions": {"messages": messages, "max_tokens": limit},
        "/v1/messages": {"messages": messages, "max_tokens": limit},
        "/v1/responses": {"input": text, "max_output_tokens": limit},
    }
    return {"model": "sim", **own[path], **fields}


def text_of(response, index=0):
    choices = [choice for event in events_of(response) for choice in event.get("choices", [])]
    return "".join(
        (choice.get("delta") or choice.get("message") or {}).get("content")
        or choice.get("text", "")
        for choice in choices
        if choice["index"] == index
    )


def assert_right(response, body):
    assert response.status_code == 200, response.text
    assert not any("error" in event for event in events_of(response)), response.text
    assert text_of(response) == expected(body)


def http_client(**options):
    """httpx would keep an idle connection for 5 s, and race with the engine that closes it then."""
    limits = httpx.Limits(max_connections=None, keepalive_expiry=KEEP_ALIVE_SECONDS)
    options.setdefault("verify", TRUSTING_NOBODY)
    return httpx.AsyncClient(timeout=30, limits=limits, trust_env=False, **options)


class Traffic:
    def __init__(self):
        self.answered = 0
        self.failures = []


@contextlib.asynccontextmanager
async def traffic(urls, clients=6, **fields):
    """Steady requests for as long as the block runs. Every answer must be right."""
    tally, stop = Traffic(), asyncio.Event()

    async def keep_asking(url, stream):
        async with http_client() as http:
            while not stop.is_set():
                body = chat(stream=stream, **fields)
                try:
                    assert_right(await http.post(url + path_of(body), json=body), body)
                    tally.answered += 1
                except (AssertionError, httpx.HTTPError) as failure:
                    tally.failures.append(repr(failure))
                    await asyncio.sleep(0.05)

    tasks = [
        asyncio.create_task(keep_asking(urls[number % len(urls)], number % 3 > 0))
        for number in range(clients)
    ]
    try:
        yield tally
    finally:
        stop.set()
        await asyncio.gather(*tasks)
    assert tally.answered
    assert tally.failures == []
