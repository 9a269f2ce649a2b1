import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable

from proxy.config.settings import Settings
from proxy.core.tasks import Loops, Tasks
from proxy.scheduler.forecast import Overload
from proxy.scheduler.ledger import Ledger
from proxy.scheduler.outliers import Outliers, PassiveHealth
from proxy.scheduler.ranks import RankHealth
from proxy.scheduler.speeds import Speeds
from proxy.scheduler.weights import Weights
from proxy.store.endpoint import Endpoint
from proxy.store.heartbeat import Heartbeat
from proxy.store.link import Link
from proxy.store.view import View


class Scheduler:
    """One replica's part in the shared schedule."""

    def __init__(
        self,
        settings: Settings,
        link: Link | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.settings = settings
        self.link = link or _link_to_redis(settings)
        self.replica = self.link.replica
        self.view = View(settings)
        self.loops = Loops()
        self.weights = Weights(self.view)
        self.passive_health = PassiveHealth()
        self.rank_health = RankHealth()
        self.outliers = Outliers(self.passive_health.last_alive)
        self.speeds = Speeds(self.link, self.view)
        # By tenant, by model, and by whether their clients have chosen their targets.
        self.overloads = defaultdict[tuple[str | None, str, bool], Overload](Overload)
        self.ledger = Ledger(self.link, self.view, clock)
        self.heartbeat = Heartbeat(self.link, self.ledger, self.view, settings)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enters once the replica has joined, or has found Redis missing."""
        async with contextlib.aclosing(self.link.endpoint), Tasks() as tasks:
            tasks.start(self.loops.keep(self.heartbeat.run))
            tasks.start(self.loops.keep(self.speeds.run))
            await self.heartbeat.has_tried.wait()
            try:
                yield
            finally:
                await self.heartbeat.leave()


def _link_to_redis(settings: Settings) -> Link:
    assert settings.redis_url
    endpoint = Endpoint(settings.redis_url, settings.redis_timeout)
    return Link(endpoint, settings.redis_prefix, secrets.token_hex(6), settings.redis_timeout)
