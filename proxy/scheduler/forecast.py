"""One request under the `latency` policy: its targets, what is predicted, and how it went."""

import asyncio
import math

from proxy.config.fleet import FleetConfig
from proxy.core import tuning
from proxy.core.aliases import Json
from proxy.core.placement import Charge, Targets, Timing
from proxy.scheduler.cost import Cost
from proxy.scheduler.speeds import USUAL_DECODE, USUAL_PREFILL, Speeds, predicted_prefill

# One step of vLLM's under way and one ready. A longer backlog saves nothing.
MOST_LEAD_TOKENS = 2 * 8192
ROUND_TRIP_SECONDS = 0.025  # from the end of one prefill until the next reaches the engine
LATELY_SECONDS = 10
MIN_LOST = 3  # fewer are no overload, whatever their share


class Overload:
    """Whether requests arrive while others wait until their client, or their time, has gone.

    Served in order, each would then reach an engine just before it is given up.
    """

    def __init__(self) -> None:
        self._arrived = self._lost = self._time = 0.0

    def note(self, arrived: int = 0, lost: int = 0) -> None:
        now = asyncio.get_running_loop().time()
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
        self._speeds = speeds
        self._overload = overload
        self._model = model
        self._targets = targets
        self._sequences = sequences
        self._learned = speeds.of(model)
        self._is_accepted = self._is_clean = False
        self._cost = Cost(0, 0, 0)
        self._tokens = 0.0  # of its prompt, as the engine counts them or is likely to
        self._prefilling: Charge | None = None  # as it was placed
        self._decoder: Charge | None = None
        self._work = 0
        self._predicted_prefill: float | None = None
        self._pace: float | None = None
        self._placed = asyncio.get_running_loop().time()

    def timing(self, cost: Cost, config: FleetConfig) -> Timing:
        """It depends on no other request's targets."""
        learned, target = self._learned, self._targets.first_token
        self._cost, self._tokens = cost, cost.tokens * learned.token_ratio
        prefill, decode = learned.prefill or USUAL_PREFILL, learned.decode or USUAL_DECODE
        timing = Timing(
            linear=_microseconds(prefill.per_token * self._tokens) + 1,
            square=_microseconds(prefill.per_square * self._tokens**2 / self._sequences),
            answer=_microseconds(decode.step * learned.usual_output),
            crowding=decode.per_load * learned.usual_output * 1000,
            max_delay=_microseconds(config.queue_timeout / 2),
            is_newest_first=self._overload.is_on(),
        )
        if learned.prefill:
            lead = min(tuning.LEAD_STEPS * prefill.base, prefill.work(MOST_LEAD_TOKENS))
            timing.lead = _microseconds(max(lead, ROUND_TRIP_SECONDS))
            timing.handoff = _microseconds(learned.handoff)
        if target:
            after_prefill = min(prefill.base + learned.handoff, target / 2)
            timing.deadline = _microseconds(target + 2 * prefill.work(self._tokens) - after_prefill)
        return timing

    def accepted(self) -> None:
        """A request that is over its tenant's rate is no load."""
        if not self._is_accepted:
            self._is_accepted = True
            self._overload.note(arrived=1)
            self._speeds.traffic(self._model).arrived += 1

    def wait_behind(self, requests: int) -> float:
        """Seconds, at the rate at which the fleet has lately answered."""
        answers = self._learned.traffic.answers
        return requests * self._learned.seconds / answers if answers >= requests > 0 else 0

    def placed(self, prefiller: Charge | None, decoder: Charge) -> None:
        self._is_clean = self._sequences == 1 and not self._decoder
        self._prefilling, self._decoder = prefiller or decoder, decoder
        self._work, self._placed = self._prefilling.work or 0, asyncio.get_running_loop().time()
        if self._learned.prefill and self._work:
            self._predicted_prefill = predicted_prefill(self._learned.prefill, self._prefilling)

    def prefilled(self, seconds: float, tokens: int, cached: int | None) -> None:
        """With the engine's own counts, where it gives them."""
        charge, traffic = self._prefilling, self._speeds.traffic(self._model)
        if not (self._is_clean and charge and charge.is_measured and self._work and seconds > 0):
            return
        if tokens > 0 and self._cost.tokens:
            self._speeds.note_count(self._model, self._cost.tokens, tokens)
        self._tokens = tokens or self._tokens
        share = min(1, max(0, cached) / tokens) if cached is not None and tokens else None
        batch = 1 + charge.ahead / self._work
        self._speeds.note_prefill(self._model, charge, self._tokens, share, seconds, batch)
        if self._predicted_prefill is not None:
            traffic.error += min(1, abs(self._predicted_prefill / seconds - 1))

    def answered(self, first_token: float, streaming: float, tokens: int, handoff: float) -> None:
        """Of an unstreamed answer, `first_token` is taken to be the end of its prefill."""
        (target, token_target), decoder, load = self._targets, self._decoder, self._cost.decode
        traffic, tokens = self._speeds.traffic(self._model), tokens // self._sequences
        traffic.answers += 1
        traffic.output += tokens
        traffic.decode_work += load * tokens
        traffic.decode_squared += load**2 * tokens
        elapsed = asyncio.get_running_loop().time() - self._placed
        traffic.reserved += load * max(0, elapsed - streaming)
        if self._is_clean:
            traffic.handoffs += handoff > 0
            usual = max(self._learned.handoff, ROUND_TRIP_SECONDS)
            traffic.handoff_seconds += min(handoff, tuning.OUTLIER_FACTOR * usual)
        if tokens > tuning.MIN_SAMPLES and streaming > 0:
            self._pace = streaming / (tokens - 1)
            if self._is_clean and decoder and decoder.is_measured:
                beside = decoder.beside + load
                self._speeds.note_decode(self._model, decoder, beside, self._pace, tokens)
        if target or token_target:
            own = self._learned.prefill.work(self._tokens) if self._learned.prefill else 0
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


def _microseconds(seconds: float) -> int:
    return min(round(seconds * 1e6), 10**12)
