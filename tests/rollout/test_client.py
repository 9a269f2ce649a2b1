import asyncio
import copy
import pickle
import signal
import subprocess
import sys
import threading

import pytest
from openai.types.chat import ChatCompletion

from proxy.rollout import AsyncRolloutClient, RolloutClient, RolloutError
from proxy.sim import template, tokens
from tests.support.basics import until
from tests.support.requests import chat, expected

MORE = {"role": "user", "content": "go on"}


def conversations(count):
    return [chat()["messages"] for _ in range(count)]


def engines_of(fleet, first_message):
    """One entry for each turn of the conversation that begins so."""
    return [
        engine.address
        for engine in fleet.mixed
        for seen in engine.requests
        if seen.body["messages"][0] == first_message
    ]


class Calls(list):
    async def record(self, *arguments):
        self.append(arguments)


@pytest.fixture
async def client(fleet):
    # Ties rotate, so nothing but the client keeps a conversation in one place.
    await fleet.up(0, 0, mixed=3, replicas=2, flags="--policy least-load")
    async with AsyncRolloutClient([each.url for each in fleet.replicas], model="sim") as client:
        yield client


@pytest.fixture
def blocking(fleet, client):
    with RolloutClient([each.url for each in fleet.replicas]) as blocking:
        yield blocking


async def test_the_callback_gets_a_completion_once(client):
    calls, info, body = Calls(), object(), chat()
    await client.submit_chat_completions(calls.record, info, **body)
    ((completion, given, error),) = calls
    assert (type(completion), given, error) == (ChatCompletion, info, None)
    assert completion.choices[0].message.content == expected(body)


async def test_the_callback_gets_any_failure_once(client, fleet):
    calls = Calls()
    for body in (chat(model="other"), chat(stream=True), chat(seed=object())):
        await client.submit_chat_completions(calls.record, None, **body)
    async with AsyncRolloutClient(fleet.replicas[0].url, retries=1) as lonely:
        await fleet.replicas[0].stop()
        await lonely.submit_chat_completions(calls.record, None, **chat())
    assert [completion for completion, _, _ in calls] == [None] * 4
    for (_, _, error), cause in zip(calls, ("`other`", "stream", "JSON", "reach"), strict=True):
        assert cause in str(error)
    assert calls[0][2].status == 404


async def test_a_callback_that_raises_is_not_called_again(client):
    async def fail(*arguments):
        calls.append(arguments)
        raise KeyError("mine")

    calls = []
    with pytest.raises(KeyError, match="mine"):
        await client.submit_chat_completions(fail, None, **chat())
    assert len(calls) == 1


@pytest.mark.parametrize("chains_ids", [False, True])
async def test_the_next_turn_stays_on_its_engine(client, fleet, chains_ids):
    async def next_turn(completion, messages, error):
        assert error is None
        if len(messages) < 7:
            messages = [*messages, completion.choices[0].message, MORE]
            headers = {"x-request-id": completion.id} if chains_ids else None
            await client.submit_chat_completions(
                next_turn, messages, messages=messages, max_tokens=4, extra_headers=headers
            )

    batch = conversations(6)
    for each in batch:
        await client.submit_chat_completions(next_turn, each, messages=each, max_tokens=4)
    places = [engines_of(fleet, each[0]) for each in batch]
    assert all(each == each[:1] * 4 for each in places)
    assert len({each[0] for each in places}) > 1


async def test_a_long_chain_of_callbacks_needs_only_one_slot(fleet):
    async def again(completion, left, error):
        assert error is None
        if left:
            await client.submit_chat_completions(again, left - 1, **chat(max_tokens=1))

    await fleet.up(0, 0, mixed=1)
    async with AsyncRolloutClient(fleet.replicas[0].url, max_concurrency=1) as client:
        await client.submit_chat_completions(again, 400, **chat(max_tokens=1))
    assert len(fleet.mixed[0].requests) == 401


async def test_a_batch_comes_back_in_order_with_ids_and_logprobs(client):
    batch = conversations(20)
    rollouts = await client.generate_sequences(iter(batch), max_tokens=300)
    for messages, rollout in zip(batch, rollouts, strict=True):
        text = expected({"messages": messages, "max_tokens": 300})
        assert rollout.messages == [*messages, {"role": "assistant", "content": text}]
        assert tokens.detokenize(rollout.token_ids).startswith(text)
        assert rollout.logprobs == [-(1 + each % 61) / 64 for each in rollout.token_ids]
        assert rollout.turns[0].prompt_token_ids == tokens.tokenize(template.render_chat(messages))
        assert rollout.error is None
    assert len({len(each.token_ids) for each in rollouts}) > 1, "none overtook another"
    assert await client.generate_sequences([]) == []


async def test_a_hook_runs_tools_until_it_has_nothing_to_say(fleet):
    async def run_tools(rollout):
        if len(rollout.turns) == 1:
            (call,) = rollout.messages[-1]["tool_calls"]
            return [{"role": "tool", "tool_call_id": call["id"], "content": f"{rollout.index}°"}]
        return None

    await fleet.up(calls_tools=True)
    tools = [{"type": "function", "function": {"name": "weather"}}]
    async with AsyncRolloutClient(fleet.replicas[0].url + "/v1") as client:
        rollouts = await client.generate_sequences(conversations(2), on_turn=run_tools, tools=tools)
    for index, rollout in enumerate(rollouts):
        roles = [each["role"] for each in rollout.messages]
        assert roles == ["user", "assistant", "tool", "assistant"]
        assert (rollout.messages[2]["content"], rollout.error) == (f"{index}°", None)
        assert rollout.token_ids == rollout.turns[0].token_ids + rollout.turns[1].token_ids


async def test_a_plain_hook_may_block(client):
    def wait_for_the_others(rollout):
        together.wait(10)
        return MORE

    together = threading.Barrier(3)
    rollouts = await client.generate_sequences(
        conversations(3), on_turn=wait_for_the_others, max_turns=2, max_tokens=2
    )
    assert [(len(each.messages), each.error) for each in rollouts] == [(4, None)] * 3


async def test_an_error_stays_with_its_conversation(client):
    batch = [*conversations(2), []]
    good, hooked, refused = pickle.loads(
        pickle.dumps(
            await client.generate_sequences(
                batch, on_turn=lambda rollout: {0: None}[rollout.index], max_tokens=3
            )
        )
    )
    assert (good.error, len(good.token_ids)) == (None, 3)
    assert (type(hooked.error), len(hooked.token_ids)) == (KeyError, 3)
    assert (refused.error.status, refused.turns) == (400, [])


async def test_missing_ids_are_an_error_unless_they_are_not_wanted(fleet):
    await fleet.up(no_token_ids=True)
    async with AsyncRolloutClient(fleet.replicas[0].url) as client:
        (wanting,) = await client.generate_sequences(conversations(1), max_tokens=2)
        (content,) = await client.generate_sequences(
            conversations(1), max_tokens=2, return_token_ids=False
        )
    assert ("no token ids" in str(wanting.error), content.error) == (True, None)


@pytest.mark.parametrize(("of_client", "of_batch"), [(3, 50), (50, 3)])
async def test_concurrency_is_bounded(fleet, of_client, of_batch):
    await fleet.up(0, 0, mixed=1, token_time=0.01)
    async with AsyncRolloutClient(fleet.replicas[0].url, max_concurrency=of_client) as client:
        batch = client.generate_sequences(conversations(12), concurrency=of_batch, max_tokens=10)
        running, peak = fleet.later(batch), 0
        while not running.done():
            peak = max(peak, fleet.mixed[0].running)
            await asyncio.sleep(0.002)
    assert (peak, len(fleet.mixed[0].requests)) == (3, 12)


async def test_progress_is_shown_unless_it_is_turned_off(client, capsys):
    await client.generate_sequences(conversations(5), max_tokens=1)
    assert "5/5" in capsys.readouterr().err
    await client.generate_sequences(conversations(5), max_tokens=1, progress=False)
    assert capsys.readouterr().err == ""


async def test_the_callers_arguments_are_left_alone(client, fleet):
    def meddle(rollout):
        rollout.messages[0]["content"] += "!"
        return more

    batch, more = conversations(2), [dict(MORE)]
    request = {"max_tokens": 2, "extra_headers": {"X-Team": "a"}, "extra_body": {"top_k": 0}}
    before = copy.deepcopy((batch, more, request))
    rollouts = await client.generate_sequences(batch, on_turn=meddle, max_turns=3, **request)
    rollouts[0].messages[2].clear()
    await client.submit_chat_completions(Calls().record, None, messages=batch[0], **request)
    assert (batch, more, request) == before
    seen = [each for engine in fleet.mixed for each in engine.requests]
    assert [(each.headers["x-team"], each.body["top_k"]) for each in seen] == [("a", 0)] * 7


async def test_a_batch_that_cannot_work_is_refused_at_once(client):
    for named, options in [
        ("n must", {"n": 2}),
        ("concurrency", {"concurrency": 0}),
        ("leave out messages", {"messages": [MORE]}),
    ]:
        with pytest.raises(ValueError, match=named):
            await client.generate_sequences(conversations(1), **options)
    with pytest.raises(TypeError, match="list of messages"):
        await client.generate_sequences(chat()["messages"])


async def test_a_requests_timeout_is_the_clients_and_not_a_field_for_the_engine(client, fleet):
    (quick,) = await client.generate_sequences(conversations(1), max_tokens=2, timeout=60)
    sent = [seen.body for engine in fleet.mixed for seen in engine.requests]
    assert (quick.error, ["timeout" in body for body in sent]) == (None, [False])

    fleet.share_faults(fleet.mixed).fail("stall", times=None)
    (stalled,) = await client.generate_sequences(conversations(1), timeout=0.1)
    await client.submit_chat_completions((calls := Calls()).record, None, **chat(), timeout=0.1)
    assert [type(stalled.error), type(calls[0][2])] == [RolloutError] * 2
    await fleet.idle()


async def test_an_admin_path_needs_no_slash(client):
    assert await client.admin("GET", "is_sleeping") == {"is_sleeping": False}


async def test_a_lost_replica_costs_no_conversation(client, fleet):
    running = fleet.later(client.generate_sequences(conversations(12), max_tokens=200))
    await until(lambda: sum(each.running for each in fleet.mixed) > 6)
    await fleet.replicas[0].kill()
    assert [each.error for each in await running] == [None] * 12


async def test_cancelling_a_batch_frees_the_engines(client, fleet):
    batch = client.generate_sequences(conversations(4), max_tokens=100000, ignore_eos=True)
    running = fleet.later(batch)
    await until(lambda: sum(each.running for each in fleet.mixed) == 4)
    running.cancel()
    await until(lambda: not any(each.running for each in fleet.mixed))


async def test_each_key_goes_to_its_routes(fleet):
    await fleet.up(flags="--api-key user --admin-key boss")
    url = fleet.replicas[0].url
    async with AsyncRolloutClient(url, api_key="user", admin_key="boss") as client:
        assert (await client.generate_sequences(conversations(1), max_tokens=1))[0].error is None
        assert not await client.is_sleeping()
    async with AsyncRolloutClient(url, api_key="user") as client:
        with pytest.raises(RolloutError, match=r"401.*--admin-key"):
            await client.sleep()


@pytest.mark.parametrize("is_async", [False, True])
async def test_the_blocking_client_keeps_turns_together(blocking, fleet, is_async):
    def plain(completion, left, error):
        calls.append(error)
        if left:
            blocking.submit_chat_completions(plain, left - 1, **body)

    async def awaiting(completion, left, error):
        calls.append(error)
        with pytest.raises(RuntimeError, match="aio"):
            blocking.is_sleeping()
        if left:
            await blocking.aio.submit_chat_completions(awaiting, left - 1, **body)

    calls, body = [], chat()
    callback = awaiting if is_async else plain
    await asyncio.to_thread(blocking.submit_chat_completions, callback, 3, **body)
    assert (calls, len(set(engines_of(fleet, body["messages"][0])))) == ([None] * 4, 1)


async def test_the_blocking_client_works_inside_an_event_loop_until_it_is_closed(blocking):
    async def notebook():
        return blocking.generate_sequences(conversations(2), max_tokens=5)

    rollouts = await asyncio.to_thread(asyncio.run, notebook())
    assert [len(each.token_ids) for each in rollouts] == [5, 5]
    blocking.close()
    with pytest.raises(RuntimeError, match="closed"):
        blocking.sleep()


async def test_ctrl_c_ends_a_blocking_batch_on_the_engines_too(fleet, cluster):
    await fleet.up(0, 0, mixed=1)
    script = f"""
import signal, time
from proxy.rollout import RolloutClient
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    RolloutClient({fleet.replicas[0].url!r}).generate_sequences({conversations(2)}, ignore_eos=True)
except KeyboardInterrupt:
    time.sleep(60)
"""
    trainer = cluster.spawn([sys.executable, "-c", script])
    await until(lambda: fleet.mixed[0].running == 2, 40)
    trainer.send_signal(signal.SIGINT)
    await until(lambda: not fleet.mixed[0].running)
    assert trainer.poll() is None


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("missing", "module", "extra"),
    [("openai", "proxy.rollout", "rollout"), ("ray", "proxy.rollout.manager", "ray")],
)
def test_a_missing_package_names_its_extra(missing, module, extra):
    failed = python(f"import sys; sys.modules[{missing!r}] = None; import {module}")
    assert f"pip install 'pd-proxy[{extra}]'" in failed.stderr.splitlines()[-1]


def test_a_replica_imports_none_of_this():
    loaded = python("import sys, proxy.cli, proxy.app; print(*sys.modules)").stdout.split()
    assert "proxy.api.generate" in loaded
    assert not {"proxy.rollout", "openai", "ray", "tqdm"} & {*loaded}
