"""docker-compose.yml without Docker: its own parser, then its commands as plain processes."""

import json
import re
import shutil
import subprocess

import pytest

from proxy.config.settings import Settings, read_settings
from proxy.server.http import LAST_WORDS_SECONDS
from tests.support.basics import ROOT, free_port, program, until
from tests.support.cluster import PD_PROXY
from tests.support.requests import traffic


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    shutil.copy(ROOT / "docker-compose.yml", folder)
    return folder


def services(project):
    command = [program("docker-compose"), "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=project))["services"]


def test_only_nginx_is_published_and_everything_is_checked(project):
    found = services(project)
    assert [name for name, service in found.items() if "ports" in service] == ["nginx"]
    assert all(service["healthcheck"]["test"] for service in found.values())
    assert found["redis"]["volumes"][0]["target"] == "/data"
    minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", found["proxy"]["stop_grace_period"]).groups()
    needed = Settings.shutdown_delay + Settings.shutdown_grace + LAST_WORDS_SECONDS
    assert int(minutes) * 60 + int(seconds) > needed


def test_one_env_file_points_it_at_real_engines(project):
    example = (ROOT / ".env.example").read_text()
    (project / ".env").write_text(example + "PD_PROXY_API_KEY=k\n")
    found = services(project)
    settings = read_settings([], found["proxy"]["environment"])
    assert [backend.address[:5] for backend in settings.declared_backends()] == [
        f"gpu-{number}" for number in (1, 2, 3, 4)
    ]
    assert settings.api_key == ("k",)
    assert {name for name, service in found.items() if service.get("scale", 1)} == {
        "nginx",
        "proxy",
        "redis",
    }


async def test_the_services_commands_make_a_working_fleet(project, cluster):
    """Each container becomes a loopback address, and its ports free ones. Nothing else changes."""
    found = services(project)
    image = dict(re.findall(r"(PD_PROXY_\w+)=(\S+)", (ROOT / "Dockerfile").read_text()))
    hosts = {name: cluster.new_host() for name in found} | {"redis": "127.0.0.1"}
    ports = {"8100": free_port(), "8000": cluster.replica_port, "6379": free_port()}
    programs = {"python": PD_PROXY.replace("bin/pd-proxy", "bin/python")}

    (mount,) = found["proxy"]["volumes"]

    def local(text, host):
        text = text.replace(mount["target"], mount["source"].replace(str(project), str(ROOT)))
        text = re.sub(r"0\.0\.0\.0|127\.0\.0\.1", host, text)
        text = re.sub(r"[\w-]+(?=:\d)", lambda name: hosts.get(name[0], name[0]), text)
        return re.sub(r"\b(8100|8000|6379)\b", lambda port: str(ports[port[0]]), text)

    async def start(service, host, entry=(), extra=(), check_extra=()):
        environment = image | service.get("environment", {})
        cluster.spawn(
            [*entry, *(local(word, host) for word in service["command"]), *extra],
            {name: local(value, host) for name, value in environment.items()},
        )
        _, name, *check = (local(word, host) for word in service["healthcheck"]["test"])
        command = [programs.get(name) or program(name), *check_extra, *check]
        await until(lambda: subprocess.run(command, capture_output=True).returncode == 0, 40)

    redis_port = str(ports["6379"])
    listen = ["--bind", "127.0.0.1", "--port", redis_port]
    await start(found["redis"], "127.0.0.1", extra=listen, check_extra=["-p", redis_port])
    for name in found.keys() - {"redis", "proxy", "nginx"}:
        await start(found[name], hosts[name], [PD_PROXY])
    for _ in range(found["proxy"]["scale"]):
        await start(found["proxy"], host := cluster.new_host(), [PD_PROXY])
        cluster.dns.hosts.append(host)
    nginx = await cluster.nginx()
    probed = found["nginx"]["healthcheck"]["test"][-1].replace("http://127.0.0.1:8080", nginx.url)
    await cluster.answers(probed)

    async with traffic([nginx.url]) as tally:
        await until(lambda: tally.answered > 12)
    health = (await cluster.http.get(nginx.url + "/healthcheck")).json()
    wanted = {"status": "ok", "prefill_instances": 2, "decode_instances": 2, "replicas": 3}
    assert wanted.items() <= health.items()
    assert list(cluster.folder.glob("appendonly*"))
