"""What a training loop does: rollouts, with the engines asleep in between."""

import asyncio
import re
import subprocess
import sys

import pytest

from proxy.rollout import AsyncRolloutClient, RolloutError
from tests.support.basics import ROOT, until
from tests.support.requests import chat, expected

MORE = {"role": "user", "content": "go on"}


async def metric(http, engine, name):
    page = (await http.get(f"http://{engine.address}/metrics")).text
    return float(re.search(rf"^{name}\S* (\S+)", page, re.MULTILINE)[1])


def commands_to(engine):
    return [seen for seen in engine.seen if seen.path in ("/sleep", "/wake_up")]


@pytest.mark.timeout(600)
async def test_conversations_go_on_through_a_sleep_and_none_moves(cluster, pytestconfig):
    count, redis = pytestconfig.getoption("--conversations"), cluster.redis()
    quick = ("--prefill-time", "0", "--token-time", "0.002")
    engines = await asyncio.gather(*(cluster.engine(*quick) for _ in range(4)))
    # Not by cache, which would keep a conversation in place even without its session.
    flags = ["--redis-url", redis.url, "--policy", "least-load", "--redis-timeout", "10"]
    flags += ["--admin-key", "boss", "--mixed", *(engine.address for engine in engines)]
    replicas = await asyncio.gather(*(cluster.replica(*flags) for _ in range(2)))
    await cluster.answers(f"{replicas[0].url}/health")
    conversations, begun = [chat()["messages"] for _ in range(count)], []

    async def go_on(rollout):
        begun.append(rollout)
        return MORE

    async def has_waiting_requests():
        page = await cluster.http.get(f"{replicas[0].url}/healthcheck")
        return page.json()["queued"] == concurrency

    concurrency = count // 4
    async with AsyncRolloutClient([each.url for each in replicas], admin_key="boss") as client:
        batch = asyncio.create_task(
            client.generate_sequences(
                conversations, on_turn=go_on, max_turns=3, concurrency=concurrency, max_tokens=8
            )
        )
        await until(lambda: len(begun) >= count * 0.8, 300)
        await client.sleep()
        await until(has_waiting_requests, 60)
        for engine in engines:
            page = await cluster.http.get(f"http://{engine.address}/is_sleeping")
            assert page.json()["is_sleeping"]
        assert any(len(each.turns) < 3 for each in begun), "no conversation spans the sleep"
        await client.wake_up()
        rollouts = await batch

    assert [each.error for each in rollouts] == [None] * count
    for messages, rollout in zip(conversations, rollouts, strict=True):
        for _ in range(3):
            answer = expected({"messages": messages, "max_tokens": 8})
            messages = [*messages, {"role": "assistant", "content": answer}, MORE]
        assert rollout.messages == messages[:-1]
        assert len({turn.backend for turn in rollout.turns}) == 1
    assert {each.turns[0].backend for each in rollouts} == {each.address for each in engines}
    for engine in engines:
        assert await metric(cluster.http, engine, "sim:requests_while_asleep_total") == 0
    assert all("/v1/chat/completions" in replica.log for replica in replicas)
    await until(redis.is_idle)


async def test_a_staged_wake_up_gets_past_the_requests_that_wait_for_it(fleet):
    await fleet.up(0, 0, mixed=1)
    async with AsyncRolloutClient(fleet.replicas[0].url, max_concurrency=1) as client:
        await client.sleep(level=2)
        batch = fleet.later(client.generate_sequences([chat()["messages"]] * 2, max_tokens=2))
        await client.wake_up("weights")
        assert (await client.is_sleeping(), fleet.mixed[0].requests) == (True, [])
        await client.wake_up(["kv_cache", "scheduling"])
        assert [each.error for each in await batch] == [None, None]
    sleep, first, second = (seen.query for seen in commands_to(fleet.mixed[0]))
    assert b"level=2" in sleep
    assert (first, second) == (b"tags=weights", b"tags=kv_cache&tags=scheduling")


async def test_an_aborted_answer_is_kept_and_marked(fleet):
    await fleet.up(0, 0, mixed=1)
    endless, completions = chat(max_tokens=100000, ignore_eos=True), []
    async with AsyncRolloutClient(fleet.replicas[0].url) as client:
        one = client.submit_chat_completions(lambda c, *_: completions.append(c), None, **endless)
        one = fleet.later(one)
        batch = fleet.later(client.generate_sequences([endless.pop("messages")], **endless))
        await until(lambda: fleet.mixed[0].running == 2)
        await client.sleep(mode="abort")
        (rollout,), _ = await batch, await one
    assert completions[0].choices[0].finish_reason == rollout.turns[0].finish_reason == "abort"
    assert "aborted" in str(rollout.error)


async def test_a_command_names_the_engines_that_it_missed(fleet):
    await fleet.up(0, 0, mixed=2, flags="--probe-interval 1h")
    await fleet.mixed[1].kill()
    async with AsyncRolloutClient(fleet.replicas[0].url) as client:
        with pytest.raises(RolloutError) as raised:
            await client.sleep()
    assert (raised.value.status, raised.value.failed) == (500, (fleet.mixed[1].url,))


async def test_the_example_in_the_docs(fleet, tmp_path):
    await fleet.up(0, 0, mixed=1)
    page = (ROOT / "docs" / "rollouts.md").read_text()
    (script := tmp_path / "train.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    command = [sys.executable, script, fleet.replicas[0].address]
    ran = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    wanted = [f"step {step}: 16 conversations, 384 tokens" for step in range(2)]
    assert (ran.returncode, ran.stdout.splitlines()) == (0, wanted), ran.stderr
    assert [seen.path for seen in commands_to(fleet.mixed[0])] == ["/sleep", *["/wake_up"] * 2] * 2
