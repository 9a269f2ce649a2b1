import os
import re
import shlex
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import pytest
import redis

from tests.support.basics import program, until
from tests.support.cluster import is_running
from tests.support.requests import traffic


def only_on_path(folder, *programs):
    (folder / "bin").mkdir()
    for path in programs:
        (folder / "bin" / Path(path).name).symlink_to(path)
    return {"PATH": str(folder / "bin")}


def socket_of(replica):
    return Path(re.search(r" -s (\S+) ZRANGE", replica.log)[1])


@pytest.mark.parametrize("server", ["redis-server", "valkey-server", "fakeredis"])
async def test_a_replica_brings_its_own_redis(cluster, tmp_path, server):
    folder = "valkey" if server == "valkey-server" else "main"
    env = only_on_path(tmp_path, *([] if server == "fakeredis" else [program(server, folder)]))
    engines = [await cluster.engine("--token-time", "0.005") for _ in range(2)]
    replica = await cluster.replica(
        "--prefill", engines[0].address, "--decode", engines[1].address, env=env
    )
    assert "other replicas will not share it" in replica.log
    assert ("installing Redis is much faster" in replica.log) == (server == "fakeredis")
    assert stat.S_IMODE(socket_of(replica).parent.stat().st_mode) == 0o700
    listeners = [each for child in replica.descendants() for each in child.net_connections("inet")]
    assert listeners == []

    printed = shlex.split(re.search(r"see the load with: (.*)", replica.log)[1])

    def load():
        shown = subprocess.check_output([program(printed[0], folder), *printed[1:]], text=True)
        address, score = shown.split()
        assert address == engines[1].address
        return float(score)

    async with traffic([replica.url], clients=3):
        await until(load)
    await until(lambda: load() == 0)
    assert "degraded" not in replica.log


@pytest.mark.parametrize("has_redis", [True, False])
@pytest.mark.parametrize(
    ("send", "stop"),
    [
        (os.kill, signal.SIGTERM),
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGKILL),
        (os.killpg, signal.SIGKILL),
    ],
)
async def test_it_is_never_left_behind(cluster, tmp_path, has_redis, send, stop):
    env = only_on_path(tmp_path, *([program("redis-server")] if has_redis else []))
    replica = await cluster.replica("--shutdown-delay", "0", env=env)
    children = replica.descendants()
    send(replica.pid, stop)
    assert await replica.ended() == (-stop if stop == signal.SIGKILL else 0)
    await until(lambda: not any(map(is_running, children)))
    assert not socket_of(replica).parent.exists()
    assert "Traceback" not in replica.log
    assert "degraded" not in replica.log


async def test_it_is_started_again_if_it_dies(cluster):
    replica = await cluster.replica()
    with redis.Redis(unix_socket_path=str(socket_of(replica))) as client:
        os.kill(client.info("server")["process_id"], signal.SIGKILL)
    await until(lambda: replica.log.count("shares load in Redis") == 2)


async def test_it_does_not_outlive_a_kill_of_every_python_process(cluster):
    replica = await cluster.replica()
    children = replica.descendants()
    for process in (*replica.descendants(), replica):
        if process is replica or "redis-server" not in process.name():
            process.kill()
    await until(lambda: not any(map(is_running, children)))
    shutil.rmtree(socket_of(replica).parent)
