"""What a request learns from its failures: where not to go, and whom to count them against.

A failure may be the request's own fault. So it counts against a backend only once another has
got further with the same request. Overload is never the request's fault, and counts at once.
"""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from proxy.core.backend import ROLES, Role
from proxy.core.placement import ANY_RANK, Charge, Leg, SchedulingRequest
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Request
from proxy.scheduler.outliers import RECENT_SECONDS, Incident, Scope, Target
from proxy.scheduler.ranks import name_of
from proxy.scheduler.scheduler import Scheduler

# An unstreamed answer says nothing until it ends. An engine has accepted one that it has kept
# this long, plus twice as long as the failure in question took.
ACCEPTED_AFTER_SECONDS = 1

CONTEXT_MARGIN = 1.5  # for a prompt's tokens, which are estimated
_TOO_LONG = re.compile(rb"(?i)context|max_model_len|maximum model length")

_SIGNS_OF_DEATH = (Fault.ERROR, Fault.DISCONNECTED, Fault.STALLED)
_SIGNS_OF_ILLNESS = (*_SIGNS_OF_DEATH, Fault.UNREACHABLE)


RETRIES_A_REQUEST = 0.2
RETRIES_A_SECOND = 5
BURST = 50


class Avoidance:
    """Which backends a request stays away from, by its own failures and by this replica's."""

    def __init__(self, scheduler: Scheduler, scope: Scope, needs_mixed: bool) -> None:
        self.scope = scope
        self.failures: Counter[str] = Counter()
        self.refusers: set[str] = set()  # answered 401, 403 or 404
        self.ill_prefillers: set[str] = set()
        self.fallen: set[str] = set()  # failed while they had the request, so maybe because of it
        self._view = scheduler.view
        self._passive_health = scheduler.passive_health
        self._outliers = scheduler.outliers
        self._rank_health = scheduler.rank_health
        self._needs_mixed = needs_mixed
        self.unfit: set[str] = set()  # for certain, as for too short a context
        self._maybe_too_short: set[str] = set()

    def inherit(self, parent: "Avoidance") -> None:
        """A subrequest avoids the same backends, and the engines that it fells count for both."""
        self.failures, self.fallen = parent.failures.copy(), parent.fallen
        self.ill_prefillers = parent.ill_prefillers

    def peers(self, leg: Leg) -> Iterator[str]:
        """The backends that could take a leg."""
        roles: tuple[Role, ...] = ("mixed",) if self._needs_mixed else (leg, "mixed")
        for role in roles:
            for backend in self._view.serving(role, self.scope[0]):
                if backend.address not in self._passive_health.unreachable:
                    yield backend.address

    def has_working_peer(self, leg: Leg) -> bool:
        return any(map(self._outliers.is_working, self.peers(leg)))

    def fit_context(self, prompt_tokens: int, output_tokens: int) -> None:
        """Of each role, prefers the backends that are sure to take it, or else the longest."""
        needed, self._maybe_too_short = CONTEXT_MARGIN * prompt_tokens + output_tokens, set()
        for role in ROLES:
            contexts = {b.address: b.context for b in self._view.serving(role, self.scope[0])}
            enough = min(needed, max(contexts.values(), default=0))
            self._maybe_too_short |= {name for name, its in contexts.items() if 0 < its < enough}

    def needs_longer_context(self, address: str, failure: Failure) -> bool:
        """Whether the engine refused it for its length, and a peer has more. Tokens are a guess."""
        reply, backend = failure.engines_reply, self._view.backends.get(address)
        if not (reply and reply.status == 400 and backend and _TOO_LONG.search(reply.body)):
            return False
        peers = map(
            self._view.backends.__getitem__,
            self.peers("prefill" if failure.is_prefillers else "decode"),
        )
        if not 0 < backend.context < max((each.context for each in peers), default=0):
            return False
        backends = self._view.backends.values()
        self.unfit |= {each.address for each in backends if 0 < each.context <= backend.context}
        return True

    def apply_to(
        self, scheduling: SchedulingRequest, given_up: set[str], is_last_attempt: bool
    ) -> None:
        passive_health, outliers = self._passive_health, self._outliers
        excluded = given_up | passive_health.unreachable | self.unfit
        failed = excluded.union(self.failures, passive_health.stalled & passive_health.avoided)
        avoided, scheduling.unpaired = failed | passive_health.avoided | self._maybe_too_short, {}
        if ranks := self._rank_health.avoided():
            scheduling.avoided_ranks = [name_of(*each) for each in ranks]
            # An engine that chooses the rank itself takes a hung one for idle.
            avoided |= {
                address
                for address, _ in ranks
                if scheduling.rank == ANY_RANK or self._rank_health.undoubted(address) is None
            }
        if outliers.ejections or self.failures:
            # A retry is not staked on a trial.
            for target in outliers.shunned(self.scope, allows_trials=not self.failures):
                if target.prefiller:
                    scheduling.unpaired.setdefault(target.backend, []).append(target.prefiller)
                else:
                    avoided.add(target.backend)
            self._narrow("decode", avoided, excluded, is_last_attempt)
            self._narrow("prefill", avoided, excluded, is_last_attempt)
        scheduling.excluded = self._serving(excluded)
        scheduling.failed = self._serving(failed)
        scheduling.avoided = self._serving(avoided)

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
            address in self._passive_health.avoided,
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


class _Unconfirmed(NamedTuple):
    """A failure that no other backend has confirmed yet."""

    incident: Incident
    suspects: list[str]  # one backend, or the prefiller and the decoder of a transfer
    scope: Scope | None
    had_prefiller: bool
    had_token: bool


class RetryState:
    """It is told how each attempt goes, in the order of its methods."""

    def __init__(self, scheduler: Scheduler, avoidance: Avoidance, request: Request) -> None:
        self._request = request
        self._passive_health = scheduler.passive_health
        self._outliers = scheduler.outliers
        self._rank_health = scheduler.rank_health
        self._view = scheduler.view
        self._avoidance = avoidance
        self._unconfirmed: list[_Unconfirmed] = []
        self._timer: asyncio.TimerHandle | None = None

    def placed(self, prefiller: Charge | None, decoder: Charge) -> None:
        self._prefiller = prefiller.backend if prefiller else None
        self._decoder = decoder.backend
        self._charges = {each.backend: each for each in (prefiller, decoder) if each}
        self._is_alone = not prefiller and decoder.role == "decode"
        self._began = self._leg_began = time.monotonic()
        self._has_prefilled = self._has_token = False
        self._presumed_ill: list[Target] = []  # ejected because this attempt merely lasts
        self._trials = self._outliers.begin_trials(
            self._prefiller, self._decoder, self._avoidance.scope, self._request.route.runs_model
        )

    def prefilled(self) -> None:
        assert self._prefiller
        self._has_prefilled = True
        self._note_answer(self._prefiller)
        self._outliers.note_room(self._prefiller)
        self._got_through("prefill")

    def decode_sent(self) -> None:
        self._leg_began = time.monotonic()
        if (self._unconfirmed or self._trials) and not self._request.body.is_set("stream"):
            ejections = filter(None, map(self._outliers.ejections.get, self._trials))
            times = [each.incident.took for each in self._unconfirmed]
            times += [each.incident.took for each in ejections]
            seconds = ACCEPTED_AFTER_SECONDS + 2 * max(times, default=0)
            self._timer = asyncio.get_running_loop().call_later(seconds, self._presume_accepted)

    def got_first_token(self) -> None:
        self._has_token = True
        self._note_answer(self._decoder)
        if self._prefiller:
            self._outliers.note_transfer(self._prefiller, self._decoder)
        self._accepted()

    def answered(self) -> None:
        if not self._has_token:
            self.got_first_token()
        self._outliers.note_room(self._decoder)
        for failed in self._unconfirmed:
            self._confirm(failed)

    def failed(self, failure: Failure) -> None:
        self.end_attempt()
        fault = failure.fault
        for target in self._presumed_ill if fault in (Fault.ERROR, Fault.REFUSED) else ():
            self._outliers.ejections.pop(target, None)
        if fault in (Fault.REJECTED, Fault.PARKED):
            return
        leg: Leg = "prefill" if self._prefiller and failure.is_prefillers else "decode"
        reporter = self._prefiller if self._prefiller and leg == "prefill" else self._decoder
        suspects = [reporter]
        # A decoder that cannot pull the KV answers with an error, or waits.
        is_transfer = leg == "decode" and fault in (Fault.ERROR, Fault.STALLED)
        if self._prefiller and is_transfer and not self._has_token:
            suspects = [self._prefiller, self._decoder]
        self._avoidance.failures.update(suspects)

        took = time.monotonic() - self._leg_began
        incident = Incident(failure.cause, leg, self._began, took, fault is Fault.OVERLOADED)
        if fault in (*_SIGNS_OF_ILLNESS, Fault.OVERLOADED, Fault.REFUSED):
            self._outliers.note_failure(reporter, incident.is_overload)
        if incident.is_overload and self._avoidance.has_working_peer(leg):
            peers = (each for each in self._avoidance.peers(leg) if each != reporter)
            self._outliers.eject(
                Target(reporter), incident, any(map(self._outliers.is_alive, peers))
            )
        elif fault is Fault.REFUSED or fault in _SIGNS_OF_ILLNESS:
            # An engine that lacks one model or route may well have the others.
            scope = self._avoidance.scope if failure.status == 404 else None
            failed = _Unconfirmed(incident, suspects, scope, bool(self._prefiller), self._has_token)
            self._unconfirmed.append(failed)
        if fault is Fault.REFUSED:
            self._avoidance.refusers.add(reporter)
            failure.is_fleets_fault |= leg == "decode" and self._has_prefilled
        elif fault in _SIGNS_OF_ILLNESS:
            self._have_probed(fault, reporter, suspects)

    def abandoned(self) -> None:
        """Clients that leave before any timeout would otherwise keep a hung rank in use."""
        waited = time.monotonic() - self._leg_began
        if not self._has_token and waited > self._view.config.slow_first_token:
            for charge in self._charges.values():
                self._rank_health.doubt(charge, avoid=False)

    def end_attempt(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _note_answer(self, address: str) -> None:
        if self._request.route.runs_model:
            self._outliers.note_answer(address)
            self._passive_health.errors.pop(address, None)

    def _have_probed(self, fault: Fault, reporter: str, suspects: list[str]) -> None:
        passive_health = self._passive_health
        passive_health.to_probe.update(suspects)
        for address in suspects if fault is Fault.STALLED else ():
            self._rank_health.doubt(self._charges[address], avoid=address == reporter)
        if fault in _SIGNS_OF_DEATH:
            self._avoidance.fallen.add(reporter)
        if (suspects[0] if fault is Fault.ERROR else reporter) == self._prefiller:
            self._avoidance.ill_prefillers.add(suspects[0])
        if fault is Fault.ERROR:
            for address in suspects:
                passive_health.count_error(address)
        elif fault is not Fault.STALLED:
            passive_health.suspect(reporter)
        elif passive_health.last_alive.get(reporter, 0) < time.monotonic() - RECENT_SECONDS:
            passive_health.suspect(reporter, stalled=True)

    def _presume_accepted(self) -> None:
        before = set(self._outliers.ejections)
        self._accepted()
        self._presumed_ill = list(self._outliers.ejections.keys() - before)

    def _accepted(self) -> None:
        self.end_attempt()
        if not self._prefiller:
            self._got_through("prefill")
        self._got_through("decode")
        self._trials = []

    def _got_through(self, leg: Leg) -> None:
        for target in self._trials:
            self._outliers.pass_trial(target, leg, self._began)
        for failed in [each for each in self._unconfirmed if each.incident.leg == leg]:
            if not failed.had_token:
                self._unconfirmed.remove(failed)
                self._confirm(failed)

    def _confirm(self, failed: _Unconfirmed) -> None:
        if failed.had_prefiller and self._is_alone:
            return  # it was asked for something else
        guilty = [each for each in failed.suspects if each not in (self._prefiller, self._decoder)]
        if len(guilty) == 2:
            self._outliers.eject_pair(guilty[0], guilty[1], failed.incident)
        elif guilty:
            self._outliers.eject(Target(guilty[0], scope=failed.scope), failed.incident)
            self._passive_health.to_probe.update(guilty if failed.scope else ())  # for its models


class RetryBudget:
    """Pays for retries that have no working backend to go to: a token bucket, as in Finagle."""

    def __init__(self) -> None:
        self._balance: float = BURST
        self._refilled = time.monotonic()

    def count_request(self) -> None:
        self._balance = min(BURST, self._balance + RETRIES_A_REQUEST)

    def spend(self) -> bool:
        now = time.monotonic()
        self._balance = min(BURST, self._balance + (now - self._refilled) * RETRIES_A_SECOND)
        self._refilled = now
        if self._balance < 1:
            return False
        self._balance -= 1
        return True
