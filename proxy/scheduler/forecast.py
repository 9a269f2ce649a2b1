"""One request under the `latency` policy: its targets, what is predicted, and how it went."""

import asyncio
import math

from proxy.config.fleet import FleetConfig
from proxy.core.aliases import Json
from proxy.core.placement import Charge, Targets, Timing
from proxy.scheduler.cost import Cost
from proxy.scheduler.speeds import PrefillCurve, Speeds, predicted_prefill

# An engine's backlog, in its own steps. The more there are, the less of its time goes to starting
# them, and the longer an urgent request waits inside it.
FEWEST_STEPS, MOST_STEPS = 12, 80
MIN_STEP_SECONDS = 0.002
# A mixed backend's prefills wait for its streams' sake, and hardly ever for a backlog's.
# Between tenants they must, or one would fill the engines ahead of the others.
MIXED_LEADS = 8
GRACE_TOKENS = 10  # a new stream can afford a pause of this many token targets
MIN_TIMED_TOKENS = 8  # fewer say little about an engine's pace

# Requests are lost in earnest if this many, and this share of those that arrive, were lately.
MIN_LOST, MIN_LOST_SHARE, LATELY_SECONDS = 3, 0.05, 10


class Overload:
    """Whether requests arrive while others wait until their client, or their time, has gone.

    Served in order, each would then reach an engine just before it is given up.
    """

    def __init__(self) -> None:
        self._arrived = self._lost = self._time = 0.0

    def note_lost(self) -> None:
        self._fade()
        self._lost += 1

    def note_arrival(self) -> bool:
        self._fade()
        self._arrived += 1
        return self._lost >= max(MIN_LOST, MIN_LOST_SHARE * self._arrived)

    def _fade(self) -> None:
        now = asyncio.get_running_loop().time()
        kept, self._time = math.exp((self._time - now) / LATELY_SECONDS), now
        self._arrived *= kept
        self._lost *= kept


class Forecast:
    def __init__(self, speeds: Speeds, overload: Overload, model: str, targets: Targets) -> None:
        self.is_in_time: bool | None = None
        self._speeds = speeds
        self._overload = overload
        self._model = model
        self._targets = targets
        self._learned = speeds.of(model)
        self._is_overloaded = overload.note_arrival()
        self._cost = Cost(0, 0, 0)
        self._prefilling: Charge | None = None
        self._decoder: Charge | None = None
        self._predicted_prefill: float | None = None
        self._pace: float | None = None
        self._placed = asyncio.get_running_loop().time()
        speeds.traffic(model).arrived += 1

    def timing(self, cost: Cost, config: FleetConfig, is_mixed: bool) -> Timing:
        self._cost, (target, token_target) = cost, self._targets
        learned, tokens = self._learned, cost.tokens
        curve = learned.prefill or _assumed_curve(config)
        step = max(curve.base, MIN_STEP_SECONDS)
        tightest = min(target or math.inf, config.tightest_targets.first_token or math.inf)
        lead = max(FEWEST_STEPS * step, min(tightest / 3, MOST_STEPS * step))
        timing = Timing(
            linear=_microseconds(curve.per_token * tokens) + 1,
            square=_microseconds(curve.per_square * tokens * tokens),
            scale=_microseconds(target or 3 * lead),
            max_delay=_microseconds(config.queue_timeout / 2),
            is_mixed=is_mixed,
            is_newest_first=self._is_overloaded,
        )
        if learned.prefill:
            timing.lead = _microseconds(
                lead * MIXED_LEADS if is_mixed and not config.tenants else lead
            )
        if target:
            after_prefill = min(curve.base + learned.handoff, target / 2)
            timing.deadline = _microseconds(target + 2 * curve.work(tokens) - after_prefill)
        token_target = min(
            filter(None, (token_target, config.tightest_targets.token)), default=None
        )
        if is_mixed:
            timing.grace = _microseconds(GRACE_TOKENS * token_target) if token_target else None
        elif decode := learned.decode:
            # Where load makes no difference, a slow decoder loses to any that has room.
            per_load = decode.per_load or decode.step / 1e6
            timing.step_load = round(decode.step / per_load)
            if token_target:
                timing.pace_load = round((token_target - decode.step) / per_load)
        return timing

    def wait_behind(self, requests: int) -> float:
        """Seconds, at the rate at which the fleet has lately answered."""
        answers = self._learned.traffic.answers
        return requests * self._learned.seconds / answers if answers >= requests > 0 else 0

    def placed(self, prefiller: Charge | None, decoder: Charge) -> None:
        self._prefilling, self._decoder = prefiller or decoder, decoder
        self._placed = asyncio.get_running_loop().time()
        if self._learned.prefill and self._prefilling.work:
            self._predicted_prefill = predicted_prefill(self._learned.prefill, self._prefilling)

    def prefilled(self, seconds: float, cached_share: float | None) -> None:
        charge = self._prefilling
        if charge and charge.is_measured and charge.work:
            self._speeds.note_prefill(self._model, charge, self._cost.tokens, cached_share, seconds)

    def answered(self, first_token: float, streaming: float, tokens: int, handoff: float) -> None:
        """Of an unstreamed answer, `first_token` is taken to be the end of its prefill."""
        (target, token_target), decoder = self._targets, self._decoder
        traffic = self._speeds.traffic(self._model)
        traffic.answers += 1
        traffic.decode_work += self._cost.decode * tokens
        traffic.decode_squared += self._cost.decode**2 * tokens
        traffic.reserved += self._cost.decode * max(
            0, asyncio.get_running_loop().time() - self._placed - streaming
        )
        traffic.handoffs += handoff > 0
        traffic.handoff_seconds += handoff
        if tokens >= MIN_TIMED_TOKENS and streaming > 0:
            self._pace = streaming / (tokens - 1)
            if decoder and decoder.is_measured:
                load = decoder.beside + self._cost.decode
                self._speeds.note_decode(self._model, decoder, load, self._pace, tokens)
        if target or token_target:
            own = self._learned.prefill.work(self._cost.tokens) if self._learned.prefill else 0
            is_late = target and first_token > target + 2 * own
            is_slow = token_target and tokens and streaming > token_target * tokens
            self._judge(not (is_late or is_slow))

    def unanswered(self, has_failed: bool, waited: float, total: float) -> None:
        """The fleet has failed it, or its client has left."""
        if waited > max(total / 2, 0.1):
            self._overload.note_lost()
        target = self._targets.first_token
        if (has_failed and any(self._targets)) or (target and waited > target):
            self._judge(False)

    def fields(self) -> Json:
        """For the log."""
        decoder, curve, fields = self._decoder, self._learned.decode, {}
        if self._predicted_prefill is not None:
            fields["predicted_prefill_ms"] = round(self._predicted_prefill * 1000, 1)
        if self._pace:
            fields["token_ms"] = round(self._pace * 1000, 1)
        if self._pace and decoder and curve:
            pace = curve.pace(decoder.beside + self._cost.decode) * decoder.decode_slowness
            fields["predicted_token_ms"] = round(pace * 1000, 1)
        if self.is_in_time is not None:
            fields["in_time"] = self.is_in_time
        return fields

    def _judge(self, is_in_time: bool) -> None:
        self.is_in_time, traffic = is_in_time, self._speeds.traffic(self._model)
        traffic.judged += 1
        traffic.in_time += is_in_time


def _assumed_curve(config: FleetConfig) -> PrefillCurve:
    """Until one is learned. It orders the queue, and holds nothing."""
    return PrefillCurve(0, config.prefill_token_cost / 1000, 0)


def _microseconds(seconds: float) -> int:
    return min(round(seconds * 1e6), 10**12)
