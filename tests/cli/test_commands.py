"""The commands that an operator types."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tomllib

import httpx
import pytest
from starlette.responses import JSONResponse

from tests.support.basics import ROOT, free_port, until
from tests.support.cluster import PD_PROXY, is_running, run


async def test_the_fleet_is_changed_and_watched_from_the_command_line(fleet, cluster):
    await fleet.up(flags="--admin-key root", token_time=0.05)
    environ = {"PD_PROXY_URL": fleet.replicas[0].url, "PD_PROXY_ADMIN_KEY": "root"}
    old, new = fleet.decoders[0], await fleet.engine()
    stream, _ = await fleet.hold()
    watching = cluster.spawn([PD_PROXY, "status", "--watch"], environ)

    refused = await run("drain", old.address, **environ)
    assert (refused.returncode, "needs force" in refused.stderr) == (1, True)
    added = await run("add", "decode", new.url, "--weight", "2", "--wait", **environ)
    assert (added.returncode, added.stdout) == (0, f"{new.address} is serving\n")

    draining = cluster.spawn(
        [PD_PROXY, "drain", old.url, "--reason", "new driver", "--wait"], environ
    )
    await until(lambda: re.search(r"draining +1 +\d+ +#{20} .* new driver", watching.log))
    assert draining.poll() is None
    stream.cancel()
    assert await draining.ended() == 0
    lines = draining.log.replace(old.address, "D").splitlines()
    assert (lines[0], lines[-1]) == ("D is draining (1 in flight)", "D is drained (confirmed)")

    assert (await run("undrain", old.address, **environ)).stdout == f"{old.address} is serving\n"
    assert (await run("remove", old.address, "--wait", **environ)).returncode == 0
    status = json.loads((await run("status", "--json", **environ)).stdout)
    assert [
        (each["address"], each["weight"]) for each in status["backends"] if each["role"] == "decode"
    ] == [(new.address, 2)]


async def test_a_command_that_fails_says_why_in_one_line(fleet):
    await fleet.up(flags="--admin-key root")
    stranger = await fleet.serve(JSONResponse({"status": "ok"}))
    for arguments, cause in {
        f"status --url 127.0.0.1:{free_port()}": "cannot reach",
        f"status --url {fleet.replicas[0].url}": "--admin-key",
        f"status --url {fleet.decoders[0].url}": "not as pd-proxy",
        f"status --url {stranger.url}": "not as pd-proxy",
        f"drain a:1 --url {stranger.url}": "not as pd-proxy",
        "add gpu a:1": "invalid choice",
        "remove nowhere": "is not an address",
        "stats": "unknown command",
    }.items():
        result = await run(*arguments.split())
        assert (result.returncode > 0, result.stderr.count("\n")) == (True, 1), result.stderr
        assert cause in result.stderr


async def test_it_tells_its_version_and_helps():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert (await run("--version")).stdout == f"pd-proxy {version}\n"
    assert "other commands" in (await run("help")).stdout
    assert (await run("help", "drain")).stdout.startswith("usage: pd-proxy drain")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The package, built from just the files that the Dockerfile copies."""
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    for line in re.findall(r"^COPY (?!--)(.*) \S+$", (ROOT / "Dockerfile").read_text(), re.M):
        for name in line.split():
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target]
    subprocess.run([*pip, source], check=True)
    shutil.rmtree(source)
    return target


def two_free_ports():
    while True:
        port = free_port()
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port + 1)):
                return port


async def test_a_simulated_engine_that_is_stopped_during_an_answer_prints_no_traceback(cluster):
    port = two_free_ports()
    engine = cluster.spawn([sys.executable, "-m", "proxy", "sim", "--port", str(port)], {})
    await until(lambda: "simulating" in engine.log, 30)
    body = {"prompt": "Hi", "max_tokens": 50_000, "ignore_eos": True, "stream": True}
    async with (
        httpx.AsyncClient(trust_env=False, timeout=30) as http,
        http.stream("POST", f"http://127.0.0.1:{port}/v1/completions", json=body) as answer,
    ):
        assert answer.status_code == 200
        engine.send_signal(signal.SIGINT)
        await engine.ended()
    assert "Cancel 1 running task" in engine.log
    assert "Traceback" not in engine.log


@pytest.mark.parametrize(("has_redis", "by_ctrl_c"), [(True, True), (False, True), (False, False)])
async def test_the_installed_demo_does_what_it_says(cluster, installed, has_redis, by_ctrl_c):
    environ = {"PYTHONPATH": str(installed)} | ({} if has_redis else {"PATH": "/nonexistent"})
    where = [sys.executable, "-c", "import proxy; print(proxy.__file__)"]
    found = subprocess.check_output(where, env=os.environ | environ, cwd=cluster.folder, text=True)
    assert found.startswith(str(installed))

    port = str(two_free_ports())
    demo = cluster.spawn([sys.executable, "-m", "proxy", "demo", "--port", port], environ)
    await until(lambda: "Ctrl-C" in demo.log or demo.poll() is not None, 60)
    children = demo.descendants()
    suggested = re.findall(r"^  (\S.*)", demo.log.replace("\\\n", ""), re.M)
    [plan] = [each for each in suggested if " plan " in each]
    suggested.remove(plan)
    outputs = [
        subprocess.check_output(command.replace(" --watch", ""), shell=True, text=True, timeout=30)
        for command in suggested
    ]
    for output, sign in zip(
        outputs, ("[DONE]", "serving", "PROMPT TOKENS", "127.0.0.1:", "confirmed", ""), strict=True
    ):
        assert sign in output
    printed = len(demo.log)
    report = await until(
        lambda: re.search(r"(\d+) requests .* (\d+) failed", demo.log[printed:]), 20
    )
    assert (int(report[1]) > 0, report[2]) == (True, "0")

    def has_a_plan():
        return "0+4" in subprocess.run(plan, shell=True, capture_output=True, text=True).stdout

    if has_redis:  # which is quick enough for the traffic that a plan needs
        await until(has_a_plan, 60)
    if by_ctrl_c:
        os.killpg(demo.pid, signal.SIGINT)
    else:
        demo.terminate()
    assert await demo.ended() == 0
    await until(lambda: not any(map(is_running, children)))
    assert "Traceback" not in demo.log
