import contextlib

import redis

from tests.support.basics import until


class Sentinelled:
    """A primary, its replica, and one Sentinel that may fail over by itself."""

    prefix = "pd"

    async def start(self, cluster):
        self.servers = [cluster.redis("--repl-diskless-sync-delay", "0") for _ in range(2)]
        first, second = self.servers
        await self._follow(second, first)
        self.sentinel = cluster.redis(
            "--sentinel",
            config=f"sentinel monitor main 127.0.0.1 {first.port} 1\n"
            "sentinel down-after-milliseconds main 1500\n"
            "sentinel failover-timeout main 3000\n",
        )
        self.url = f"redis+sentinel://127.0.0.1:{self.sentinel.port}/main"
        return self

    @property
    def primary(self):
        _, port = self.sentinel.client.execute_command(
            "SENTINEL", "get-master-addr-by-name", "main"
        )
        return next(server for server in self.servers if server.port == int(port))

    async def fail_over(self):
        def is_accepted():
            with contextlib.suppress(redis.ResponseError):
                return self.sentinel.client.execute_command("SENTINEL", "failover", "main")

        old = self.primary
        await until(is_accepted, 30)
        await until(lambda: self.primary is not old, 30)

    async def repair(self):
        """Sentinel would demote the old primary too, but takes ten seconds over it."""
        await until(lambda: self.sentinel.client.sentinel_master("main")["flags"] == "master", 30)
        primary = self.primary
        await self._follow(next(each for each in self.servers if each is not primary), primary)

    async def _follow(self, replica, primary):
        replica.client.replicaof("127.0.0.1", primary.port)
        await until(
            lambda: replica.client.info("replication").get("master_link_status") == "up", 30
        )
