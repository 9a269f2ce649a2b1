"""What a seed stands for: a fleet, its settings, and a load that is sized to it."""

import dataclasses
import functools
import itertools
import random
import statistics

from proxy.sim.batching import HARDWARE
from proxy.sim.virtual.engine import EngineSpec
from proxy.sim.virtual.requests import Client
from tests.simulation import loads

REQUESTS = 160  # that a run aims at
QUEUE_TIMEOUT = 40
PINS = {
    "prefill": b"x-openfuyao-prefill-pod-address-port",
    "decode": b"x-openfuyao-decode-pod-address-port",
    "mixed": b"x-openfuyao-decode-pod-address-port",
}


@dataclasses.dataclass(frozen=True)
class Scenario:
    seed: int
    hardware: str
    engines: tuple
    kind: str
    arrivals: str  # closed: each client waits for its answer; steady; or bursts
    pressure: float  # against what the fleet can do
    ties: str
    tenants: int
    cap: int | None
    has_targets: bool
    oddity: str
    mishap: str
    replicas: int
    stretch: float = 1  # of the time, to tell a fault from noise

    def __str__(self):
        fleet = " ".join(
            f"{e.address[:-2]}[{e.hardware.kv_tokens // 1000}k"
            + f" x{e.ranks}" * (e.ranks > 1)
            + f" slow {e.slowness}" * (e.slowness > 1)
            + "]"
            for e in self.engines
        )
        fields = dataclasses.asdict(self) | {"engines": fleet}
        return ", ".join(f"{name} {value}" for name, value in fields.items() if value)

    @property
    def targets(self):
        """For a first token and each later one. They also judge a fleet that is not told them."""
        step = HARDWARE[self.hardware].step
        return round(0.5 + 60 * step, 2), round(6 * step, 3)

    def flags(self, policy="latency"):
        flags = f"--policy {policy} --queue-timeout {QUEUE_TIMEOUT} --replica-ttl 6"
        flags += (
            " --first-token-target {} --token-target {}".format(*self.targets) * self.has_targets
        )
        return (flags + f" --max-inflight {self.cap}" * bool(self.cap)).split()

    def config(self):
        tenants = {f"t{n}": {"share": 1 + n} for n in range(self.tenants)}
        if self.tenants > 2:
            tenants["t2"]["max-inflight"] = 3
        return {"tenants": tenants}

    @functools.cached_property
    def capacity(self):
        """Roughly: requests a second, and the seconds that one takes near that rate."""
        turns, hardware = loads.sample(self.kind, random.Random(0)), HARDWARE[self.hardware]
        prefill = statistics.mean(hardware.prefill_seconds(e.tokens, e.known) for e in turns)
        tokens, output, pause = (
            statistics.mean(getattr(each, name) for each in turns)
            for name in ("tokens", "output", "pause")
        )
        rates, seconds = {"prefill": 0, "decode": 0, "mixed": 0}, 0
        for engine in self.engines:
            batch = min(self.cap or 60, engine.hardware.kv_tokens / (tokens + output))
            step = hardware.step + batch * (
                hardware.per_sequence + hardware.per_held_token * tokens
            )
            decode = output * step / batch
            busy = {"prefill": prefill, "decode": decode, "mixed": prefill + decode}[engine.role]
            rates[engine.role] += engine.ranks / engine.slowness / busy
            seconds = max(seconds, output * step * (engine.role != "prefill"))
        return min(rates["prefill"], rates["decode"]) + rates[
            "mixed"
        ], seconds + 2 * prefill + pause

    @property
    def seconds(self):
        rate, latency = self.capacity
        return self.stretch * max(4, 3 * latency, min(90, REQUESTS / rate / min(1, self.pressure)))

    def clients(self):
        rng, (rate, latency) = random.Random(self.seed), self.capacity
        rate = min(self.pressure * rate, 2 * REQUESTS * self.stretch / self.seconds)
        if self.arrivals == "closed":
            count = max(3, min(80, round(rate * latency)))
            return [Client(rng.random() * latency, self._turns(n)) for n in range(count)]
        gap = self.seconds / self.stretch / 3 if self.arrivals == "bursts" else 1e-6
        starts = (
            rng.random() * self.seconds // gap * gap for _ in range(round(rate * self.seconds))
        )
        return [Client(at, itertools.islice(self._turns(n), 1)) for n, at in enumerate(starts)]

    def _turns(self, client):
        rng, headers = random.Random(f"{self.seed} {client}"), {}
        if self.ties == "sessions" and client % 2:
            headers[b"x-session-id"] = b"%d" % (client % 40)
        if self.ties == "pins" and client % 8 == 1:
            engine = rng.choice(self.engines)
            headers[PINS[engine.role]] = engine.address.encode()
        tenant = f"t{client % self.tenants}" if self.tenants else ""
        for turn in loads.KINDS[self.kind](rng):
            yield turn._replace(headers=headers, tenant=tenant)


def scenario_of(seed):
    rng = random.Random(seed)
    name = rng.choice(["8b", "32b", "70b", "moe"])
    counts = rng.choice(
        [
            *3 * [{"prefill": rng.choice([1, 2, 3, 4, 8]), "decode": rng.choice([1, 2, 3, 4, 10])}],
            {"mixed": rng.randint(2, 5)},
            {"prefill": 2, "decode": 2, "mixed": rng.randint(1, 2)},
        ]
    )
    memory, unlike = rng.choice([60_000, 100_000, 200_000, 400_000]), rng.random()
    engines = tuple(
        EngineSpec(
            f"{role[0]}{number}:1",
            role,
            HARDWARE[name]._replace(
                kv_tokens=memory * (3 if 0.2 < unlike < 0.4 and number % 2 else 1)
            ),
            slowness=3 if unlike < 0.2 and number == 1 else 1,
            ranks=2 if unlike > 0.85 and count < 4 else 1,
            context=50_000,
        )
        for role, count in counts.items()
        for number in range(count)
    )
    kind = rng.choice(list(loads.KINDS))
    return Scenario(
        seed,
        name,
        engines,
        kind,
        arrivals="closed"
        if kind in ("agents", "chats")
        else rng.choice(["closed", "closed", "steady", "bursts"]),
        pressure=rng.choice([0.6, 0.9, 1.3, 2, 3]),
        ties=rng.choice(["", "", "sessions", "pins"]),
        tenants=rng.choice([0, 0, 0, 2, 3]),
        cap=rng.choice([None] * 5 + [6]),
        has_targets=rng.random() < 0.6,
        oddity=rng.choice(["tight client", "idle tenant", "other model"]),
        mishap=rng.choice(["list of prompts", "picture", "too long", "stall", "failed scrape"]),
        replicas=rng.choice([1, 2, 2, 3]),
    )
