"""One request under the `latency` policy: its targets, what is predicted, and how it went."""

import asyncio
import functools
import math

from msgspec.structs import asdict, replace

from proxy.config.fleet import FleetConfig
from proxy.core import tuning
from proxy.core.aliases import Json
from proxy.core.placement import Charge, Targets, Timing
from proxy.scheduler.cost import Cost
from proxy.scheduler.speeds import (
    USUAL_DECODE,
    USUAL_HANDOFF,
    USUAL_PREFILL,
    Learned,
    Speeds,
    predicted_prefill,
)
from proxy.scheduler.traffic import CacheUse, note_length

# One step of vLLM's under way and one ready. A longer backlog saves nothing.
MOST_LEAD_TOKENS = 2 * 8192
ROUND_TRIP_SECONDS = 0.025  # from the end of one prefill until the next reaches the engine
USUAL_TARGET_SECONDS = 1  # for a first token, where the fleet has no target
LATELY_SECONDS = 10
MIN_LOST = 3  # fewer are no overload, whatever their share


class Overload:
    """Whether requests arrive while others wait until their client, or their time, has gone.

    Served in order, each would then reach an engine just before it is given up.
    """

    def __init__(self) -> None:
        self._arrived = self._lost = self._time = 0.0
        self._now = asyncio.get_running_loop().time

    def note(self, arrived: int = 0, lost: int = 0) -> None:
        now = self._now()
        kept, self._time = math.exp((self._time - now) / LATELY_SECONDS), now
        self._arrived, self._lost = self._arrived * kept + arrived, self._lost * kept + lost

    def is_on(self) -> bool:
        if self._lost >= MIN_LOST:
            self.note()
        return self._lost >= MIN_LOST and self._lost >= tuning.LOST_SHARE * self._arrived


class Forecast:
    """Only clean legs teach: those of one sequence, on its first attempt."""

    def __init__(
        self, speeds: Speeds, overload: Overload, model: str, targets: Targets, sequences: int
    ) -> None:
        self.is_in_time: bool | None = None
        self.cache_use: CacheUse | None = None
        self._speeds = speeds
        self._overload = overload
        self._model = model
        self._targets = targets
        self._sequences = sequences
        self._learned = speeds.of(model)
        self._is_accepted = self._is_clean = self._is_waiting = False
        self._cost = Cost(0, 0, 0)
        self._tokens = 0.0  # of its prompt, as the engine counts them or is likely to
        self._prefilling: Charge | None = None  # as it was placed
        self._decoder: Charge | None = None
        self._work = 0
        self._cached_share: float | None = None  # by the engine's count
        self._prefill_seconds = 0.0  # until they have taught
        self._held_share = 0.0  # that some engine had cached
        self._predicted_prefill: float | None = None
        self._pace: float | None = None
        self._now = asyncio.get_running_loop().time
        self._placed = 0.0

    def timing(self, cost: Cost, config: FleetConfig, follows_decoders: bool) -> Timing:
        """It depends on no other request's targets."""
        learned, target = self._learned, self._targets.first_token
        self._cost, self._tokens = cost, cost.tokens * learned.token_ratio
        prefill = learned.prefill or USUAL_PREFILL
        settings = config.first_token_target, config.max_pause, config.queue_timeout
        timing = replace(
            _shared_timing(learned, *settings, follows_decoders),
            linear=_microseconds(prefill.per_token * self._tokens) + 1,
            square=_microseconds(prefill.per_square * self._tokens**2 / self._sequences),
            is_newest_first=self._overload.is_on(),
        )
        if follows_decoders:
            timing.pull = _microseconds((learned.pull or USUAL_HANDOFF).per_token * self._tokens)
        if target:
            timing.deadline = _microseconds(
                target - min(prefill.base + learned.handoff, target / 2)
            )
        return timing

    def accepted(self) -> None:
        """A request that is over its tenant's rate is no load."""
        if not self._is_accepted:
            self._is_accepted = True
            self._overload.note(arrived=1)
            self._speeds.traffic(self._model).arrived += 1
            self._speeds.demand(self._model).arrived += 1

    def note_waiting(self, is_waiting: bool) -> None:
        """For an engine, so that more of them would help."""
        if is_waiting != self._is_waiting:
            self._speeds.waiting[self._model] += 1 if is_waiting else -1
            self._is_waiting = is_waiting

    def wait_behind(self, requests: int) -> float:
        """Seconds, at the rate at which the fleet has lately answered."""
        answers = self._learned.traffic.answers
        return requests * self._learned.seconds / answers if answers >= requests > 0 else 0

    def placed(self, prefiller: Charge | None, decoder: Charge) -> None:
        if not self._decoder:
            self._note_placement(prefiller or decoder)
        self._is_clean = self._sequences == 1 and not self._decoder
        self._prefilling, self._decoder = prefiller or decoder, decoder
        self._work, self._placed = self._prefilling.work or 0, self._now()
        if self._learned.prefill and self._work:
            self._predicted_prefill = predicted_prefill(self._learned.prefill, self._prefilling)

    def counted(self, tokens: int, cached: int | None) -> None:
        """The prompt, by the engine that prefilled it. Its counts are 0 and None if it has none."""
        if not (self._is_clean and (charge := self._prefilling) and tokens > 0):
            return
        self._tokens = tokens
        if charge.is_measured and self._cost.tokens:
            self._speeds.note_count(self._model, self._cost.tokens, tokens)
        if cached is not None:
            self._cached_share = min(1, max(0, cached) / tokens)
            self._held_share = max(self._held_share, self._cached_share)
            if charge.is_measured:
                self._speeds.note_cache(charge, tokens, self._cached_share)

    def prefilled(self, seconds: float) -> None:
        """An engine that runs a request whole says only in the end what it had cached."""
        self._prefill_seconds, charge = seconds, self._prefilling
        if charge and (charge is not self._decoder or charge.likely is None):
            self._learn_prefill()

    def answered(self, first_token: float, streaming: float, tokens: int, handoff: float) -> None:
        """Of an unstreamed answer, `first_token` is taken to be the end of its prefill."""
        (target, token_target), decoder, load = self._targets, self._decoder, self._cost.decode
        traffic, tokens = self._speeds.traffic(self._model), tokens // self._sequences
        self._learn_prefill()
        self._note_cache_use()
        traffic.answers += 1
        traffic.output += tokens
        demand = self._speeds.demand(self._model)
        elapsed = self._now() - self._placed
        demand.answers += 1
        demand.held += elapsed
        demand.decode_work += load * tokens
        demand.decode_squared += load**2 * tokens
        demand.reserved += load * max(0, elapsed - streaming)
        if self._is_clean and decoder and handoff > 0:
            traffic.handoffs += 1
            usual = max(self._learned.handoff, ROUND_TRIP_SECONDS)
            traffic.handoff_seconds += min(handoff, tuning.OUTLIER_FACTOR * usual)
            pulled = self._tokens * (1 - decoder.expected_share)
            self._speeds.note_handoff(self._model, pulled, handoff)
        if tokens > tuning.MIN_SAMPLES and streaming > 0:
            self._pace = streaming / (tokens - 1)
            if self._is_clean and decoder and decoder.is_measured:
                beside = decoder.beside + load
                self._speeds.note_decode(self._model, decoder, beside, self._pace, tokens)
        if target or token_target:
            curve = self._learned.prefill
            own = curve.work(self._tokens, self._held_share) if curve else 0
            is_late = target and first_token > target + 2 * own
            is_slow = token_target and tokens and streaming > token_target * tokens
            self._judge(not (is_late or is_slow))

    def unanswered(self, has_failed: bool, waited: float, total: float) -> None:
        """The fleet has failed it, or its client has left."""
        if waited > max(total / 2, 0.1):
            self._overload.note(lost=1)
        target = self._targets.first_token
        if (has_failed and any(self._targets)) or (target and waited > target):
            self._judge(False)

    def fields(self) -> Json:
        """For the log."""
        decoder, curve = self._decoder, self._learned.decode
        fields: Json = {}
        if self._predicted_prefill is not None:
            fields["predicted_prefill_ms"] = round(self._predicted_prefill * 1000, 1)
        if self._pace:
            fields["token_ms"] = round(self._pace * 1000, 1)
        if self._pace and decoder and curve:
            pace = curve.pace(decoder.beside + self._cost.decode) * decoder.decode_slowness
            fields["predicted_token_ms"] = round(pace * 1000, 1)
        if self.cache_use:
            fields["cache"] = asdict(self.cache_use)
        if self.is_in_time is not None:
            fields["in_time"] = self.is_in_time
        return fields

    def _note_placement(self, charge: Charge) -> None:
        traffic, self._held_share = self._speeds.traffic(self._model), charge.held
        traffic.add_route(charge)
        demand, work = self._speeds.demand(self._model), (charge.work or 0) / charge.slowness / 1e6
        demand.placed += 1
        demand.work += work
        demand.work_squared += work * work
        traffic.own_tokens += self._tokens * (1 - charge.common)
        traffic.history_tokens += self._tokens * max(0, charge.known - charge.common)
        if charge.idle and charge.held > charge.common:
            usual = self._learned.usual_gap or math.inf
            traffic.returns += 1
            traffic.return_seconds += (
                idle := min(charge.idle / 1000, tuning.OUTLIER_FACTOR * usual)
            )
            demand.kept += self._tokens * (charge.held - charge.common) * idle

    def _share_on(self, charge: Charge) -> float:
        return charge.expected_share if self._cached_share is None else self._cached_share

    def _learn_prefill(self) -> None:
        charge, seconds, self._prefill_seconds = self._prefilling, self._prefill_seconds, 0
        if not (self._is_clean and charge and charge.is_measured and self._work and seconds > 0):
            return
        share, batch = self._share_on(charge), 1 + charge.ahead / self._work
        self._speeds.note_prefill(self._model, charge, self._tokens, share, seconds, batch)
        if self._predicted_prefill is not None:
            error = min(1, abs(self._predicted_prefill / seconds - 1))
            self._speeds.traffic(self._model).error += error

    def _note_cache_use(self) -> None:
        if self._is_clean and (charge := self._prefilling) and charge.cached is not None:
            self.cache_use = CacheUse.of(charge, self._tokens, self._share_on(charge))
            self._speeds.traffic(self._model).add_cache_use(self.cache_use)

    def _judge(self, is_in_time: bool) -> None:
        self.is_in_time, traffic = is_in_time, self._speeds.traffic(self._model)
        traffic.judged += 1
        traffic.in_time += is_in_time
        note_length(self._speeds.lengths(self._model), self._tokens, is_in_time)


@functools.lru_cache(maxsize=256)
def _shared_timing(
    learned: Learned,
    first_token_target: float | None,
    max_pause: float | None,
    queue_timeout: float,
    follows_decoders: bool,
) -> Timing:
    """The part that is the same for all of a model's requests, until more is learned."""
    decode, target = learned.decode or USUAL_DECODE, first_token_target or USUAL_TARGET_SECONDS
    timing = Timing(
        linear=0,
        square=0,
        answer=_microseconds(decode.step * learned.usual_output),
        crowding=decode.per_load * learned.usual_output * 1000,
        max_delay=_microseconds(queue_timeout / 2),
        reuse=round(learned.reuse, 3),
        half_life=_microseconds(tuning.HALF_LIFE_GAPS * learned.usual_gap) + 1,
        split_preference=_microseconds(tuning.SPLIT_PREFERENCE * target),
        max_pause=_microseconds(tuning.PAUSE_TARGETS * target if max_pause is None else max_pause),
    )
    if prefill := learned.prefill:
        lead = min(tuning.LEAD_STEPS * prefill.base, prefill.work(MOST_LEAD_TOKENS))
        handoff = (learned.pull or USUAL_HANDOFF).base if follows_decoders else learned.handoff
        timing.lead = _microseconds(max(lead, ROUND_TRIP_SECONDS))
        timing.handoff = _microseconds(handoff)
        timing.split_preference = max(timing.split_preference, timing.lead)
    return timing


def _microseconds(seconds: float) -> int:
    return min(round(seconds * 1e6), 10**12)
