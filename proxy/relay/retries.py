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
from proxy.core.placement import ANY_RANK, Leg, SchedulingRequest
from proxy.protocol.attempt import Attempt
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
        peers = map(self._view.backends.__getitem__, self.peers(failure.leg))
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
    attempt: Attempt


class RetryState:
    """Reads each attempt's result. Signs of health are told sooner, as a stream may last long."""

    def __init__(self, scheduler: Scheduler, avoidance: Avoidance, request: Request) -> None:
        self.refusers_of_ids: set[str] = set()  # decoders, for this request
        self._request = request
        self._passive_health = scheduler.passive_health
        self._outliers = scheduler.outliers
        self._rank_health = scheduler.rank_health
        self._view = scheduler.view
        self._avoidance = avoidance
        self._unconfirmed: list[_Unconfirmed] = []
        self._timer: asyncio.TimerHandle | None = None

    def placed(self, attempt: Attempt) -> None:
        prefiller, decoder = attempt.backends
        self._presumed_ill: list[Target] = []  # ejected because this attempt merely lasts
        self._trials = self._outliers.begin_trials(
            prefiller or None, decoder, self._avoidance.scope, self._request.route.runs_model
        )

    def prefilled(self, attempt: Attempt) -> None:
        prefiller = attempt.backends[0]
        self._note_answer(prefiller)
        self._outliers.note_room(prefiller)
        self._got_through("prefill", attempt)

    def decode_sent(self, attempt: Attempt) -> None:
        if (self._unconfirmed or self._trials) and not self._request.body.is_streamed:
            ejections = filter(None, map(self._outliers.ejections.get, self._trials))
            times = [each.incident.took for each in self._unconfirmed]
            times += [each.incident.took for each in ejections]
            seconds = ACCEPTED_AFTER_SECONDS + 2 * max(times, default=0)
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(seconds, self._presume_accepted, attempt)

    def got_first_token(self, attempt: Attempt) -> None:
        prefiller, decoder = attempt.backends
        self._note_answer(decoder)
        if prefiller:
            self._outliers.note_transfer(prefiller, decoder)
        self._accepted(attempt)

    def ended(self, attempt: Attempt, is_answered: bool) -> None:
        self._stop_timer()
        took = attempt.ended_at - (attempt.decode_sent_at or attempt.placed_at)
        if attempt.may_refuse_ids:
            self.refusers_of_ids.add(attempt.backends[1])
        elif attempt.failure:
            self._failed(attempt, attempt.failure, took)
        elif is_answered:
            self._answered(attempt)
        elif not attempt.first_token_at and took > self._view.config.slow_first_token:
            # Clients that leave before any timeout would otherwise keep a hung rank in use.
            for charge in filter(None, (attempt.prefiller, attempt.decoder)):
                self._rank_health.doubt(charge, avoid=False)

    def _answered(self, attempt: Attempt) -> None:
        decoder = attempt.backends[1]
        if not attempt.first_token_at:
            self.got_first_token(attempt)
        self._outliers.note_room(decoder)
        for failed in self._unconfirmed:
            self._confirm(failed, attempt)
        # An engine that keeps its model cards from the probes shows its kind only this way. Any
        # 400 may quote the request, so a refusal counts only once it is answered without ids.
        backend = decoder in self.refusers_of_ids and self._view.backends.get(decoder)
        if backend and not backend.owned_by:
            self._passive_health.refuse_ids.add(decoder)

    def _failed(self, attempt: Attempt, failure: Failure, took: float) -> None:
        fault, (prefiller, decoder) = failure.fault, attempt.backends
        for target in self._presumed_ill if fault in (Fault.ERROR, Fault.REFUSED) else ():
            self._outliers.ejections.pop(target, None)
        if fault in (Fault.REJECTED, Fault.PARKED):
            return
        leg, reporter = failure.leg, attempt.failed_backend
        suspects = [reporter]
        # A decoder that cannot pull the KV answers with an error, or waits.
        is_transfer = leg == "decode" and fault in (Fault.ERROR, Fault.STALLED)
        if prefiller and is_transfer and not attempt.first_token_at:
            suspects = [prefiller, decoder]
        self._avoidance.failures.update(suspects)

        incident = Incident(failure.cause, leg, attempt.placed_at, took, fault is Fault.OVERLOADED)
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
            self._unconfirmed.append(_Unconfirmed(incident, suspects, scope, attempt))
        if fault is Fault.REFUSED:
            self._avoidance.refusers.add(reporter)
        elif fault in _SIGNS_OF_ILLNESS:
            self._have_probed(attempt, fault, reporter, suspects)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _note_answer(self, address: str) -> None:
        if self._request.route.runs_model:
            self._outliers.note_answer(address)
            self._passive_health.errors.pop(address, None)

    def _have_probed(
        self, attempt: Attempt, fault: Fault, reporter: str, suspects: list[str]
    ) -> None:
        passive_health = self._passive_health
        passive_health.to_probe.update(suspects)
        for charge in (attempt.prefiller, attempt.decoder) if fault is Fault.STALLED else ():
            if charge and charge.backend in suspects:
                self._rank_health.doubt(charge, avoid=charge.backend == reporter)
        if fault in _SIGNS_OF_DEATH:
            self._avoidance.fallen.add(reporter)
        if (suspects[0] if fault is Fault.ERROR else reporter) == attempt.backends[0]:
            self._avoidance.ill_prefillers.add(suspects[0])
        if fault is Fault.ERROR:
            for address in suspects:
                passive_health.count_error(address)
        elif fault is not Fault.STALLED:
            passive_health.suspect(reporter)
        elif passive_health.last_alive.get(reporter, 0) < time.monotonic() - RECENT_SECONDS:
            passive_health.suspect(reporter, stalled=True)

    def _presume_accepted(self, attempt: Attempt) -> None:
        before = set(self._outliers.ejections)
        self._accepted(attempt)
        self._presumed_ill = list(self._outliers.ejections.keys() - before)

    def _accepted(self, attempt: Attempt) -> None:
        self._stop_timer()
        if not attempt.prefiller:
            self._got_through("prefill", attempt)
        self._got_through("decode", attempt)
        self._trials = []

    def _got_through(self, leg: Leg, attempt: Attempt) -> None:
        for target in self._trials:
            self._outliers.pass_trial(target, leg, attempt.placed_at)
        for failed in self._unconfirmed.copy():
            if failed.incident.leg == leg and not failed.attempt.first_token_at:
                self._unconfirmed.remove(failed)
                self._confirm(failed, attempt)

    def _confirm(self, failed: _Unconfirmed, attempt: Attempt) -> None:
        is_alone = not attempt.prefiller and attempt.decoder and attempt.decoder.role == "decode"
        was_other_role = failed.attempt.decoder and failed.attempt.decoder.whole
        if (failed.attempt.prefiller and is_alone) or (
            was_other_role and not failed.attempt.first_token_at
        ):
            return  # it was asked for something else
        guilty = [each for each in failed.suspects if each not in attempt.backends]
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
