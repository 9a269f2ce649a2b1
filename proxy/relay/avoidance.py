"""Which backends a request stays away from, by its own failures and by this replica's."""

from collections import Counter
from collections.abc import Iterator

from proxy.core.backend import Role
from proxy.core.placement import Demand, Leg
from proxy.scheduler.outliers import Scope
from proxy.scheduler.scheduler import Scheduler


class Avoidance:
    def __init__(self, scheduler: Scheduler, scope: Scope, needs_mixed: bool) -> None:
        self.scope = scope
        self.failures: Counter[str] = Counter()
        self.refusers: set[str] = set()  # answered 401, 403 or 404
        self.ill_prefillers: set[str] = set()
        self.fallen: set[str] = set()  # failed while they had the request, so maybe because of it
        self._view = scheduler.view
        self._suspicions = scheduler.suspicions
        self._outliers = scheduler.outliers
        self._needs_mixed = needs_mixed

    def inherit(self, parent: "Avoidance") -> None:
        """A subrequest avoids the same backends, and the engines that it fells count for both."""
        self.failures, self.fallen = parent.failures.copy(), parent.fallen
        self.ill_prefillers = parent.ill_prefillers

    def peers(self, leg: Leg) -> Iterator[str]:
        """The backends that could take a leg."""
        roles: tuple[Role, ...] = ("mixed",) if self._needs_mixed else (leg, "mixed")
        for role in roles:
            for backend in self._view.serving(role, self.scope[0]):
                if backend.address not in self._suspicions.unreachable:
                    yield backend.address

    def has_working_peer(self, leg: Leg) -> bool:
        return any(map(self._outliers.is_working, self.peers(leg)))

    def apply_to(self, demand: Demand, given_up: set[str], is_last_attempt: bool) -> None:
        suspicions, outliers = self._suspicions, self._outliers
        excluded = given_up | suspicions.unreachable
        failed = excluded.union(self.failures, suspicions.stalled & suspicions.avoided)
        avoided, demand.unpaired = failed | suspicions.avoided, {}
        if outliers.ejections or self.failures:
            # A retry is not staked on a trial.
            for target in outliers.shunned(self.scope, allows_trials=not self.failures):
                if target.prefiller:
                    demand.unpaired.setdefault(target.backend, []).append(target.prefiller)
                else:
                    avoided.add(target.backend)
            self._narrow("decode", avoided, excluded, is_last_attempt)
            self._narrow("prefill", avoided, excluded, is_last_attempt)
        demand.excluded = self._serving(excluded)
        demand.failed = self._serving(failed)
        demand.avoided = self._serving(avoided)

    def _narrow(self, leg: Leg, avoided: set[str], excluded: set[str], is_last: bool) -> None:
        """Leaves the backends that are best known to work, since a broken one has least load."""
        if all(each in avoided for each in self.peers(leg)):
            usable = (each for each in self.peers(leg) if each not in excluded)
            avoided.discard(min(usable, key=self._risk_of, default=""))
        elif is_last and not self.failures.keys().isdisjoint(self.peers(leg)):
            # The half that has answered most lately.
            left, answered = set(self.peers(leg)) - avoided, self._outliers.last_answered
            known = sorted(left & answered.keys(), key=answered.__getitem__, reverse=True)
            avoided |= left.difference(known[: (len(left) + 1) // 2] or left)

    def _risk_of(self, address: str) -> tuple[bool, bool, int, float]:
        return (
            address in self._suspicions.avoided,
            address in self.refusers,
            self.failures[address],
            -self._outliers.last_answered.get(address, 0),
        )

    def _serving(self, addresses: set[str]) -> list[str]:
        """The others are in no pool, and would only make every reservation longer."""
        backends = self._view.backends
        if not addresses:
            return []
        return sorted(
            each for each in addresses if each in backends and backends[each].state == "serving"
        )
