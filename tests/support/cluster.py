"""Real processes on loopback: pd-proxy's commands, Redis, and nginx with the shipped file."""

import asyncio
import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil

from tests.support.basics import ROOT, free_port, lacking, program, until
from tests.support.dns import Dns
from tests.support.redis_server import RedisServer
from tests.support.requests import http_client

PD_PROXY = str(Path(sys.executable).with_name("pd-proxy"))


class Process(subprocess.Popen):
    def __init__(self, command, log_path, **options):
        self.log_path = log_path
        with log_path.open("w") as log:
            # Not a session: Linux would give each as much CPU as all the tests together.
            super().__init__(command, stdout=log, stderr=log, process_group=0, **options)

    @property
    def log(self):
        return self.log_path.read_text()

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def kill_group(self):
        if self.poll() is None:  # or its id may be another process's by now
            os.killpg(self.pid, signal.SIGKILL)
            self.wait()

    async def ended(self, seconds=20):
        await until(lambda: self.poll() is not None, seconds)
        return self.returncode


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def run(*arguments, **environ):
    """Runs a pd-proxy command to its end."""
    return await asyncio.to_thread(
        subprocess.run,
        [PD_PROXY, *arguments],
        env=os.environ | environ,
        capture_output=True,
        text=True,
        timeout=60,
    )


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.http = http_client()
        self.replica_port = free_port()
        self._stack = contextlib.ExitStack()
        self._numbers = itertools.count(2)
        self.dns = self._stack.enter_context(Dns("proxy"))

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.http.aclose()
        self._stack.close()

    def spawn(self, command, env=None, cwd=None):
        log = self.folder / f"{Path(command[0]).name}-{next(self._numbers)}.log"
        process = Process(command, log, env=os.environ | (env or {}), cwd=cwd or self.folder)
        self._stack.callback(process.kill_group)
        return process

    def redis(self, *flags, **options):
        return self._stack.enter_context(RedisServer(self.folder, *flags, **options))

    def new_host(self):
        """As in a container network, replicas differ by address and share a port."""
        number = next(self._numbers)
        # By process too, since free_port does not see the replicas of another run.
        return f"127.{os.getpid() % 250 + 1}.{number // 250}.{number % 250 + 1}"

    async def answers(self, url, process=None, headers=None):
        headers = {"connection": "close", **(headers or {})}

        async def is_ok():
            assert process is None or process.poll() is None, process.log
            with contextlib.suppress(httpx.TransportError):
                return (await self.http.get(url, headers=headers)).is_success

        await until(is_ok, 40)

    async def engine(self, *flags, port=None):
        port = port or free_port()
        process = self.spawn([PD_PROXY, "sim", "--port", str(port), *flags])
        process.port, process.address = port, f"127.0.0.1:{port}"
        await self.answers(f"http://{process.address}/health", process)
        return process

    async def replica(self, *flags, env=None):
        host = self.new_host()
        listen = ["--host", host, "--port", str(self.replica_port)]
        process = self.spawn([PD_PROXY, *listen, *flags], env)
        process.host, process.url = host, f"http://{host}:{self.replica_port}"
        await self.answers(f"{process.url}/readyz", process)
        self.dns.hosts.append(host)
        return process

    def replicas_tried(self):
        """Request id -> the replicas that nginx tried for it, in order."""
        lines = (self.folder / "routes.log").read_text().splitlines()
        return {line.split()[0]: re.findall(r"([\d.]+):\d+", line) for line in lines}

    async def nginx(self, name="nginx.conf", edits=None, probe_headers=None):
        """Runs a file of deploy/ with nothing changed but `edits`, its addresses, files and log."""
        nginx, port = program("nginx"), free_port()
        version = subprocess.run([nginx, "-v"], capture_output=True, text=True).stderr
        if tuple(map(int, re.findall(r"\d+", version)[:3])) < (1, 27, 3):
            lacking("nginx 1.27.3")
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        temp_paths = "".join(f"{kind}_temp_path {self.folder}/{kind};" for kind in kinds)
        config = (ROOT / "deploy" / name).read_text()
        edits = edits or {"server proxy:8000": f"server proxy:{self.replica_port}"}
        for shipped, here in {
            **edits,
            "resolver 127.0.0.11": f"resolver 127.0.0.1:{self.dns.port}",
            "listen 8080": f"listen 127.0.0.1:{port}",
            "/tmp/nginx.pid": f"{self.folder}/nginx.pid",
            "http {": "http {" + temp_paths,
            "access_log off;": "log_format route '$http_x_request_id $upstream_addr';"
            f"access_log {self.folder}/routes.log route;",
        }.items():
            assert config.count(shipped) == 1
            config = config.replace(shipped, here)
        path = self.folder / "nginx.conf"
        path.write_text(config)
        # As root, conda-forge's build would switch to a group that Debian does not have.
        options = "daemon off;" + ("user root;" if os.geteuid() == 0 else "")
        process = self.spawn([nginx, "-e", "stderr", "-c", str(path), "-g", options])
        process.url = f"http://127.0.0.1:{port}"
        await self.answers(f"{process.url}/livez", process, probe_headers)
        return process
