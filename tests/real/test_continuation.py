"""Each test loses a decoder in the middle of an answer, so they run only with --real-kill."""

import asyncio
import contextlib

import httpx
import pytest

from tests.support.basics import until

pytestmark = pytest.mark.timeout(900)

PROMPTS = {
    "english": "Tell a long story about a lighthouse keeper.",
    "cjk and emoji": "Repeat this line exactly, many times: " + "寿司🍣と抹茶🍵が好き😀 " * 5,
}


@pytest.fixture
async def kill(real, pytestconfig):
    async def run(template, address):
        host, _, port = address.rpartition(":")
        shell = await asyncio.create_subprocess_shell(template.format(host=host, port=port))
        assert await shell.wait() == 0

    async def is_whole_again():
        with contextlib.suppress(httpx.TransportError):
            return (await real.cluster.http.get(f"{real.url}/health")).is_success

    async def kill(address):
        killed.append(address)
        await run(kill_command, address)

    kill_command, restart_command = map(pytestconfig.getoption, ("--real-kill", "--real-restart"))
    if not kill_command or len(real.urls["decode"]) < 2:
        pytest.skip("needs two decoders and --real-kill")
    killed = []
    yield kill
    for address in killed:
        await until(lambda: real.redis.state(address) == "down", 60)  # noqa: B023
        await run(restart_command or "true", address)
    await until(is_whole_again, 600)


@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("route", ["chat", "completions"])
async def test_an_answer_survives_the_death_of_its_decoder(real, kill, route, prompt):
    ask = {
        "model": real.model,
        "max_tokens": 80,
        "temperature": 0,
        "extra_body": {"ignore_eos": True},
    }
    if route == "chat":
        ask["messages"] = [{"role": "user", "content": PROMPTS[prompt]}]
    else:
        ask["prompt"] = PROMPTS[prompt]
    plain, proxy = (
        client.chat.completions if route == "chat" else client.completions
        for client in (real.plain, real.proxy)
    )
    whole = await plain.create(**ask)
    wanted = whole.choices[0].message.content if route == "chat" else whole.choices[0].text
    print(f"\n{wanted!r}")

    raw = await proxy.with_raw_response.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    chunks = []
    async for chunk in raw.parse():
        chunks.append(chunk)
        if len(chunks) == 20:
            await kill(raw.headers["x-decode-backend"])

    choices = [choice for chunk in chunks for choice in chunk.choices]
    texts = [(each.delta.content if route == "chat" else each.text) or "" for each in choices]
    assert "".join(texts) == wanted
    assert [each.finish_reason for each in choices if each.finish_reason] == ["length"]
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens

    def log_line():
        lines = (line for replica in real.replicas for line in replica.log.splitlines())
        return next((line for line in lines if raw.headers["x-request-id"] in line), None)

    assert (await until(log_line)).count('"decode":') >= 2, "the kill came too late to matter"
