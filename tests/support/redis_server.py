import subprocess
import time

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from proxy.core.backend import ROLES
from tests.support.basics import free_port, program


class RedisServer:
    prefix = "pd"

    def __init__(self, folder, *flags, executable=None, config=""):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(
            "127.0.0.1",
            self.port,
            protocol=2,
            decode_responses=True,
            socket_timeout=5,
            retry=Retry(NoBackoff(), 1),
        )
        self._raw = redis.Redis(connection_pool=self.client.connection_pool)
        self._folder = folder / f"redis-{self.port}"
        self._folder.mkdir()
        # In a file, because Sentinel records its decisions there.
        self._config = self._folder / "redis.conf"
        self._config.write_text(f"bind 127.0.0.1\nport {self.port}\n{config}")
        self._command = [executable or program("redis-server"), self._config, *flags]
        if "--sentinel" not in flags:
            self._command += ["--save", ""]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.close()

    def start(self):
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(self._command, cwd=self._folder, stdout=log)
        while self.process.poll() is None:
            try:
                self.client.ping()
            except redis.AuthenticationError:
                return
            except redis.ConnectionError:
                time.sleep(0.005)
            else:
                return
        raise AssertionError((self._folder / "log").read_text())

    def kill(self):
        self.process.kill()
        self.process.wait()

    def command(self, *words):
        """With the reply as Redis sends it."""
        self._raw.response_callbacks.clear()
        return self._raw.execute_command(*words)

    def load(self):
        return {
            address: score
            for role in ROLES
            for address, score in self.client.zrange(
                f"{self.prefix}:load:{role}", 0, -1, withscores=True
            )
        }

    def is_idle(self):
        load = self.load()
        kinds = ("leases:*", "queue", "lane*", "await*", "waiting:*", "granted:*")
        has_leftovers = any(self.client.keys(f"{self.prefix}:{kind}") for kind in kinds)
        return load and not any(load.values()) and not has_leftovers

    def state(self, address):
        return self.client.hget(f"{self.prefix}:backend:{address}", "state")

    def end_recovery(self):
        """Skips the wait that follows the first heartbeat in an empty Redis."""
        self.client.hset(f"{self.prefix}:meta", "recovering_until", 0)
        self.client.hdel(f"{self.prefix}:meta", "uncertain")
