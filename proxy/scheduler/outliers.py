"""Outlier detection: this replica backs off from a backend that fails what its peers answer.

Such a backend has the least load, so it would get the most requests. An ejected one gets a
single trial request after each pause. A failure doubles the pause and an answer quarters it,
until it is too short to matter. docs/failures.md has the rules.
"""

import dataclasses
import time
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

from proxy.core.placement import Leg

FIRST_PAUSE_SECONDS = 1
MAX_PAUSE_SECONDS = 10
MIN_PAUSE_SECONDS = 0.05
FORGET_SECONDS = 60  # after its last failure, for one that nobody has tried since
MAX_EJECTIONS = 10_000
# What a backend did this lately says how it is now.
RECENT_SECONDS = 2
# A backend whose transfers fail with this many partners in a row is itself at fault.
PARTNERS_TO_EJECT = 2

Scope = tuple[str | None, str]  # a model, and a route's path


# An engine may fail every request while its /health is fine.
ERRORS_BEFORE_A_TEST = 3


class Target(NamedTuple):
    """What is ejected: a backend for all requests, or only for some."""

    backend: str
    prefiller: str | None = None  # only together with this one
    scope: Scope | None = None  # only for these requests


class Incident(NamedTuple):
    """A failed attempt."""

    cause: str
    leg: Leg  # that failed, and that a trial has to get through
    began: float
    took: float
    is_overload: bool


@dataclasses.dataclass
class Ejection:
    incident: Incident
    since: float  # the last failure that lengthened the pause
    next_trial: float
    pause: float = FIRST_PAUSE_SECONDS
    # A moment's overload is no news for an operator.
    is_notable: bool = False


class Outliers:
    def __init__(self, last_alive: dict[str, float]) -> None:
        self.ejections: dict[Target, Ejection] = {}
        self.last_answered: dict[str, float] = {}
        self.transfers_to: Counter[str] = Counter()  # by decoder
        self._last_alive = last_alive
        self._last_failed: dict[str, float] = {}
        self._last_overloaded: dict[str, float] = {}
        self._bad_partners: defaultdict[str, set[str]] = defaultdict(set)

    def shunned(self, scope: Scope, allows_trials: bool) -> Iterator[Target]:
        now = time.monotonic()
        for target, ejection in self.ejections.items():
            if target.scope in (None, scope) and not (allows_trials and now >= ejection.next_trial):
                yield target

    def is_working(self, address: str) -> bool:
        """Whether a retry there would be more than load."""
        recently = time.monotonic() - RECENT_SECONDS
        if Target(address) in self.ejections or self._last_overloaded.get(address, 0) > recently:
            return False
        has_failed = self._last_failed.get(address, 0) > recently
        return not has_failed or self.is_alive(address)

    def is_alive(self, address: str) -> bool:
        return self._last_alive.get(address, 0) > time.monotonic() - RECENT_SECONDS

    def begin_trials(
        self, prefiller: str | None, decoder: str, scope: Scope, runs_model: bool
    ) -> list[Target]:
        """Returns the ejections that a request on these backends puts to the test."""
        if not self.ejections:
            return []
        targets = {Target(decoder, prefiller)}
        for address in filter(None, (prefiller, decoder)):
            targets |= {Target(address), Target(address, scope=scope)}
        trials = [each for each in targets & self.ejections.keys() if runs_model or each.scope]
        for ejection in map(self.ejections.__getitem__, trials):
            ejection.next_trial = time.monotonic() + ejection.pause
        return trials

    def pass_trial(self, target: Target, leg: Leg, began: float) -> None:
        ejection = self.ejections.get(target)
        if ejection and ejection.incident.leg == leg and began > ejection.since:
            ejection.pause /= 4
            ejection.next_trial = min(ejection.next_trial, time.monotonic() + ejection.pause)
            if ejection.pause < MIN_PAUSE_SECONDS:
                del self.ejections[target]

    def note_answer(self, address: str) -> None:
        self.last_answered[address] = self._last_alive[address] = time.monotonic()

    def note_transfer(self, prefiller: str, decoder: str) -> None:
        self.transfers_to[decoder] += 1
        if self._bad_partners:
            self._bad_partners.pop(prefiller, None)
            self._bad_partners.pop(decoder, None)

    def note_room(self, address: str) -> None:
        """A request has ended there. An engine that was merely full must not be left idle."""
        ejection = self.ejections and self.ejections.get(Target(address))
        if ejection and ejection.incident.is_overload:
            ejection.next_trial = 0

    def note_failure(self, address: str, is_overload: bool) -> None:
        (self._last_overloaded if is_overload else self._last_failed)[address] = time.monotonic()

    def eject(self, target: Target, incident: Incident, do_peers_answer: bool = True) -> None:
        now, ejection = time.monotonic(), self.ejections.get(target)
        if not ejection and len(self.ejections) < MAX_EJECTIONS:
            self.ejections[target] = Ejection(
                incident, now, now + FIRST_PAUSE_SECONDS, is_notable=not incident.is_overload
            )
        # Requests that were under way together say no more than one of them.
        elif ejection and incident.began > ejection.since:
            ejection.is_notable |= do_peers_answer and ejection.pause >= FIRST_PAUSE_SECONDS
            ejection.pause = min(max(2 * ejection.pause, FIRST_PAUSE_SECONDS), MAX_PAUSE_SECONDS)
            ejection.incident, ejection.since = incident, now
            ejection.next_trial = now + ejection.pause

    def eject_pair(self, prefiller: str, decoder: str, incident: Incident) -> None:
        """For a transfer that failed, where nothing says at which end."""
        self.eject(Target(decoder, prefiller), incident)
        for one, other in ((decoder, prefiller), (prefiller, decoder)):
            if Target(other) not in self.ejections:
                self._bad_partners[one].add(other)
                if len(self._bad_partners[one]) >= PARTNERS_TO_EJECT:
                    self.eject(Target(one), incident)

    def causes(self) -> dict[str, str]:
        """By backend, for the operator. Its widest ejection speaks for it."""
        causes: dict[str, str] = {}
        for (address, prefiller, scope), ejection in self.ejections.items():
            cause = ejection.incident.cause
            if not ejection.is_notable:
                continue
            if prefiller:
                causes.setdefault(address, f"{cause} with the KV of {prefiller}")
            elif scope:
                causes.setdefault(address, f"{cause} for {scope[0] or 'any model'} on {scope[1]}")
            else:
                causes[address] = cause
        return causes

    def keep_only(self, serving: Container[str]) -> None:
        """A backend that has been out of service starts with a clean record."""
        long_ago = time.monotonic() - FORGET_SECONDS
        for target, ejection in list(self.ejections.items()):
            members = filter(None, (target.backend, target.prefiller))
            if ejection.since < long_ago or not all(each in serving for each in members):
                del self.ejections[target]
        tables = (self.last_answered, self._last_failed, self._last_overloaded, self._bad_partners)
        for table in tables:
            for address in [each for each in table if each not in serving]:
                del table[address]


class PassiveHealth:
    """What this replica alone thinks of the backends. Requests raise doubts; probes clear them.

    Each set holds addresses of registered backends only.
    """

    def __init__(self) -> None:
        self.to_probe: set[str] = set()
        self.avoided: set[str] = set()  # chosen only when no other backend is left
        self.stalled: set[str] = set()  # must generate a token to be trusted again
        self.unreachable: set[str] = set()  # failed its probes: never chosen, nor waited for
        self.refuse_ids: set[str] = set()  # have refused a chat for asking for token ids
        self.errors: Counter[str] = Counter()  # since its last answer
        self.last_alive: dict[str, float] = {}  # when a token or an answer last came from each

    def test(self, address: str) -> None:
        """Has the backend generate a token, without avoiding it meanwhile."""
        self.to_probe.add(address)
        self.stalled.add(address)

    def count_error(self, address: str) -> None:
        self.errors[address] += 1
        if self.errors[address] >= ERRORS_BEFORE_A_TEST:
            del self.errors[address]
            self.test(address)

    def suspect(self, address: str, *, stalled: bool = False) -> None:
        self.to_probe.add(address)
        self.avoided.add(address)
        if stalled:
            self.stalled.add(address)

    def clear(self, address: str) -> None:
        for doubts in (self.to_probe, self.avoided, self.stalled, self.unreachable):
            doubts.discard(address)

    def forget(self, address: str) -> None:
        self.clear(address)
        self.refuse_ids.discard(address)
        self.last_alive.pop(address, None)
        del self.errors[address]
