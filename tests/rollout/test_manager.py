"""The manager on a real Ray, with simulated engines as its processes."""

import asyncio
import contextlib
import os
import signal

import psutil
import pytest

from proxy.rollout import RolloutClient, RolloutError
from proxy.rollout.manager import EngineManager
from tests.support.basics import until
from tests.support.cluster import PD_PROXY, is_running
from tests.support.fleet import SimEngine
from tests.support.local_ray import local_ray
from tests.support.requests import assert_right, chat

ADMIN = {"authorization": "Bearer sesame"}
SIM = f"{PD_PROXY} sim --host {{host}} --port {{port}} --prefill-time 0 --token-time 0.005"


@pytest.fixture(scope="module")
def nodes():
    with local_ray() as nodes:
        yield nodes


@pytest.fixture
async def manage(nodes, fleet):
    """The proxy runs in the test's event loop, so whatever blocks gets a thread."""

    def manage(*arguments, **options):
        managers.append(EngineManager(client, *arguments, **options))
        return managers[-1]

    managers = []
    await fleet.up(0, 0, flags="--admin-key sesame")
    with RolloutClient(fleet.replicas[0].url, admin_key="sesame") as client:
        yield manage
        for manager in managers:
            await asyncio.to_thread(manager.stop)


def group_of(pid):
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError):
            members += [process] if os.getpgid(process.pid) == pid else []
    return members


async def restarted(manager, count):
    """The engine of the last rank."""
    await until(lambda: any(each.restarts == count for each in manager.engines), 60)
    return manager.engines[-1]


async def test_ranks_start_on_their_nodes_and_are_drained_on_exit(nodes, fleet, manage):
    command = SIM + """ --model '{"rank": {rank}}'"""
    manager = manage(command, 2, nodes=nodes[::-1])
    await asyncio.to_thread(manager.__enter__)
    engines = manager.engines
    assert [(each.rank, each.node_id) for each in engines] == [(0, nodes[1]), (1, nodes[0])]
    for engine in engines:
        response = await fleet.ask(chat(model=f'{{"rank": {engine.rank}}}'))
        assert response.headers["x-decode-backend"] == engine.address
    processes = [member for engine in engines for member in group_of(engine.pid)]

    # Longer than the second for which a simulator goes on after SIGTERM.
    body = chat(model='{"rank": 0}', max_tokens=500, ignore_eos=True)
    asking = fleet.later(fleet.ask(body))
    await until(lambda: any(fleet.redis.load().values()))
    await asyncio.to_thread(manager.__exit__)
    assert_right(await asking, body)
    assert (fleet.redis.load(), manager.engines) == ({}, [])
    assert processes
    await until(lambda: not any(map(is_running, processes)))


async def test_a_taken_port_is_never_registered_and_another_is_tried(fleet, manage, tmp_path):
    port, go = tmp_path / "port", tmp_path / "go"
    late = f"echo {{port}} >{port}; until [ -e {go} ]; do sleep 0.05; done; exec {SIM}"
    manager = manage(["sh", "-c", late], nodes="127.0.0.1")
    starting = fleet.later(asyncio.to_thread(manager.start))
    squatter = SimEngine()
    squatter.port = int(await until(lambda: port.exists() and port.read_text(), 60))
    await squatter.start()
    try:
        go.touch()
        await starting
    finally:
        await squatter.stop()
    (engine,) = manager.engines
    assert (engine.restarts, squatter.seen, list(fleet.redis.load())) == (1, [], [engine.address])
    assert_right(await fleet.ask(body := chat()), body)


async def test_whatever_dies_is_restarted_until_the_bound(fleet, manage):
    def load_weights(engine):
        prepared.append((engine.address, fleet.redis.state(engine.address)))

    prepared = []
    with_a_worker = ["sh", "-c", f"sleep 600 & exec {SIM}"]
    manager = manage(with_a_worker, max_restarts=3, unhealthy_timeout=0, on_start=load_weights)
    await asyncio.to_thread(manager.start)
    engines = manager.engines
    for restarts, victim in enumerate(("engine", "actor", "core"), 1):
        old = engines[-1]
        processes = group_of(old.pid)
        if victim == "actor":  # and while the fleet sleeps
            assert (await fleet.post("/sleep", headers=ADMIN)).is_success
        if victim == "core":
            await fleet.http.post(f"http://{old.address}/sim/faults", json={"kind": "die"})
            await fleet.http.post(f"http://{old.address}/v1/chat/completions", json=chat())
        else:
            process = psutil.Process(old.pid)
            (process if victim == "engine" else process.parent()).kill()
        engines.append(await restarted(manager, restarts))
        await until(lambda: list(fleet.redis.load()) == [engines[-1].address])
        assert (await fleet.post("/wake_up", headers=ADMIN)).is_success
        assert len(processes) > 1
        await until(lambda processes=processes: not any(map(is_running, processes)))
        assert_right(await fleet.ask(body := chat()), body)
    assert prepared == [(engine.address, None) for engine in engines]

    os.kill(engines[-1].pid, signal.SIGKILL)
    await until(lambda: not manager.engines)
    with pytest.raises(RolloutError, match=r"rank 0 .* after 3 restarts, the engine got signal 9"):
        await asyncio.to_thread(manager.wait_until_ready)
    await until(lambda: fleet.redis.load() == {})


async def test_a_rank_that_cannot_start_stops_the_others(fleet, manage, tmp_path):
    go, started = tmp_path / "go", []
    fails = f"until [ -e {go} ]; do sleep 0.05; done; exit 7"
    command = ["sh", "-c", f"[ {{rank}} = 0 ] && exec {SIM}; {fails}"]
    manager = manage(command, 2, role="decode", max_restarts=1, on_start=started.append)
    starting = fleet.later(asyncio.to_thread(manager.start))
    await until(lambda: manager.engines, 60)
    await until(lambda: fleet.redis.client.zcard("pd:pool:decode"))
    assert (await fleet.get("/healthcheck")).json()["decode_instances"] == 1
    process = psutil.Process(started[0].pid)
    go.touch()
    with pytest.raises(RolloutError, match=r"rank 1 .* exited with status 7"):
        await starting
    await until(lambda: (fleet.redis.load(), is_running(process)) == ({}, False))


async def test_a_rank_that_ray_has_no_room_for_times_out(manage):
    manager = manage(SIM, actor_options={"num_cpus": 99}, max_restarts=0, start_timeout=0.5)
    with pytest.raises(RolloutError, match="no room"):
        await asyncio.to_thread(manager.start)


async def test_mistakes_are_named_before_anything_starts(manage):
    with pytest.raises(ValueError, match=r"\{port\}"):
        manage("vllm serve m")
    with pytest.raises(ValueError, match="role"):
        manage(SIM, role="both")
    with pytest.raises(ValueError, match=r"no node 'gpu-9'; it has 127\.0\.0\.1"):
        manage(SIM, nodes=["gpu-9"]).start()


def test_ray_listens_only_on_loopback(nodes):
    hosts = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # Ray ends idle workers at any time
            listening = [
                c for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN
            ]
            hosts |= {each.laddr.ip.removeprefix("::ffff:") for each in listening}
    assert hosts == {"127.0.0.1"}
