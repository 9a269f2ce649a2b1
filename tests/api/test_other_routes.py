"""The routes that any one engine serves, and adapters."""

import openai
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse, StreamingResponse
from starlette.routing import Route

from tests.support.basics import until
from tests.support.requests import chat

PATHS = """/v1/completions/render /v1/chat/completions/render /v1/messages/render
/v1/responses/render /cohere/v2/chat/render /v1/completions/derender /v1/chat/completions/derender
/v2/embed /pooling /v1/chat/completions/batch /classify /generative_scoring /v1/systemone"""
SOUND = bytes(range(256)) * 9000 + b"\r\n--\r\n"


async def up_with_echo(fleet):
    """A decoder that parses as vLLM's framework does, and says what it got."""

    async def echo(request):
        if request.url.path == "/v1/models":
            return JSONResponse({"data": [{"id": "org/whisper"}]})
        return JSONResponse({"path": request.url.path, "body": (await request.body()).decode()})

    async def transcribe(request):
        async with request.form() as form:
            sound = form["file"]
            forms.append((form, sound.filename, await sound.read()))
        if form.get("stream"):
            events = ['data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n', "data: [DONE]\n\n"]
            return StreamingResponse(iter(events), media_type="text/event-stream")
        return PlainTextResponse("Hi")

    forms = []
    routes = [
        Route("/v1/audio/{_}", transcribe, methods=["POST"]),
        Route("/{_:path}", echo, methods=["GET", "POST"]),
    ]
    fleet.decoders.append(await fleet.serve(Starlette(routes=routes)))
    await fleet.up(0, 0)
    return forms


def client(fleet):
    url = f"{fleet.replicas[0].url}/v1"
    return openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0, http_client=fleet.http)


async def test_each_reaches_an_engine_as_it_came(fleet):
    await up_with_echo(fleet)
    for path in PATHS.split():
        reply = await fleet.post(path, {"model": "org/whisper", "kv_transfer_params": {}})
        assert reply.json() == {"path": path, "body": '{"model":"org/whisper"}'}
        assert (await fleet.post(path, {"model": "another"})).status_code == 404
    for path in ("/version", "/tokenizer_info"):
        assert (await fleet.get(path)).json()["path"] == path
        assert (await fleet.get(f"{path}?model=another")).status_code == 404
    await fleet.idle()


async def test_one_model_is_described(fleet):
    await up_with_echo(fleet)
    assert (await client(fleet).models.retrieve("org/whisper")).id == "org/whisper"
    with pytest.raises(openai.NotFoundError):
        await client(fleet).models.retrieve("org")


async def test_a_sound_arrives_whole_under_its_alias(fleet):
    forms = await up_with_echo(fleet)
    await fleet.apply({"models": {"whisper-1": "org/whisper"}})
    options = {"model": "whisper-1", "file": ("é 1.wav", SOUND), "prompt": 'a "é"\r\n'}
    text = await client(fleet).audio.transcriptions.create(
        **options,
        response_format="text",
        timestamp_granularities=["word", "segment"],
        extra_body={"vllm_xargs": '{"kv_transfer_params": {}, "a": 1}'},
    )
    [(form, name, sound)] = forms
    assert (text, name, sound) == ("Hi", "é 1.wav", SOUND)
    assert (form["model"], form["prompt"], form["vllm_xargs"]) == (
        "org/whisper",
        'a "é"\r\n',
        '{"a":1}',
    )
    assert form.getlist("timestamp_granularities[]") == ["word", "segment"]

    stream = await client(fleet).audio.transcriptions.create(**options, stream=True)
    assert len([event async for event in stream]) == 1
    assert await client(fleet).audio.translations.create(**options, response_format="text") == "Hi"
    await fleet.idle()


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("application/json", b"{}"),
        ("multipart/form-data", b"no boundary"),
        ("multipart/form-data; boundary=b", b"not a form"),
        (
            "multipart/form-data; boundary=b",
            b'--b\r\ncontent-disposition: form-data; name="a"\r\n\r\ncut',
        ),
    ],
)
async def test_a_body_that_is_no_form_is_refused(fleet, kind, content):
    forms = await up_with_echo(fleet)
    reply = await fleet.post(
        "/v1/audio/transcriptions", content=content, headers={"content-type": kind}
    )
    assert (reply.status_code, forms) == (400, [])
    assert "multipart" in reply.text


@pytest.mark.parametrize("connector", ["nixl", "sglang"])
async def test_an_adapter_goes_to_every_engine_of_its_base_model(fleet, connector):
    fleet.mixed.append(await fleet.engine(model="other"))
    await fleet.up(0, 0, mixed=2, connector=connector, role="mixed")
    other, *own = fleet.mixed
    adapter = {"lora_name": "tuned", "lora_path": "/adapters/tuned"}
    assert "other, sim" in (await fleet.post("/v1/load_lora_adapter", adapter)).json()["error"]

    own[0].poison = b"tuned"
    reply = await fleet.post("/v1/load_lora_adapter?model=sim", adapter)
    assert (reply.status_code, reply.json()["failed"]) == (500, [own[0].url])
    own[0].poison = None
    reply = await fleet.post("/v1/load_lora_adapter?model=sim", adapter)
    assert reply.json() == {"changed": [own[0].url]}
    assert (await fleet.post("/v1/load_lora_adapter?model=sim", adapter)).status_code == 409
    assert [each.engine.adapters for each in (other, *own)] == [[], ["tuned"], ["tuned"]]
    assert (await fleet.ask(chat(model="tuned"))).is_success

    assert (await fleet.post("/v1/unload_lora_adapter", adapter)).is_success
    await until(lambda: not any(each.engine.adapters for each in own))
    assert (await fleet.ask(chat(model="tuned"))).status_code in (404, 503)
    assert (await fleet.post("/v1/unload_lora_adapter", adapter)).status_code == 404


@pytest.mark.parametrize("path", ["/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/doctor"])
async def test_an_api_key_is_not_enough_for_the_admin_routes(fleet, path):
    await fleet.up(1, 1, flags="--api-key user --admin-key admin")
    reply = await fleet.post(path, {}, headers={"authorization": "Bearer user"})
    assert reply.status_code == 401


async def test_no_decoder_gets_an_adapter_that_a_prefiller_could_not_load(fleet):
    await fleet.up(1, 1)
    fleet.prefillers[0].poison = b"tuned"
    reply = await fleet.post("/v1/load_lora_adapter", {"lora_name": "tuned", "lora_path": "/a"})
    assert (reply.status_code, fleet.decoders[0].engine.adapters) == (500, [])


async def test_an_alias_splits_requests_that_are_no_conversation(fleet):
    fleet.mixed += [await fleet.engine(model=name) for name in "ab"]
    await fleet.up(0, 0)
    await fleet.apply({"models": {"both": {"a": 1, "b": 1}}})
    body = {"model": "both", "query": "a", "documents": ["b"]}
    assert {(await fleet.post("/rerank", body)).json()["model"] for _ in range(30)} == {"a", "b"}
