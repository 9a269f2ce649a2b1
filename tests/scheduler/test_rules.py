"""The scripts do the same in Redis, and in the store of the fallback and the simulation."""

import random

import msgspec

from proxy.core.placement import Charges, Release, Reserve
from proxy.store.fallback import Fallback
from proxy.store.view import record_of
from tests.support.basics import ROOT
from tests.support.stepped import Stepped


def random_fleet(rng):
    roles = {
        role: [f"{role[0]}{number}:1" for number in range(rng.choice(counts))]
        for role, counts in {
            "prefill": (0, 1, 3, 12),
            "decode": (1, 3, 12),
            "mixed": (0, 0, 2),
        }.items()
    }
    addresses = [address for members in roles.values() for address in members]
    flags = [f"--{role} {' '.join(members)}" for role, members in roles.items() if members]
    flags += [f"--group {each}={rng.choice('abc')}" for each in addresses]
    flags += [f"--weight {each}={rng.choice([1, 1, 0.1, 3])}" for each in addresses]
    flags += [f"--policy {rng.choice(['cache-aware', 'least-requests', 'round-robin'])}"]
    options = ["--pair-by-group", "--max-inflight 2", "--max-prefill-inflight 1"]
    return " ".join(flags + [each for each in options if rng.random() < 0.5]), roles, addresses


def random_request(rng, roles, addresses):
    def some():
        return rng.sample(addresses, rng.choice([0, 0, 1]))

    def ties(chance):
        legs = [leg for leg in ("prefill", "decode") if roles[leg] and rng.random() < chance]
        return {leg: rng.choice(roles[leg]) for leg in legs}

    excluded = some()
    failed = sorted({*excluded, *some()})
    return {
        "plan": rng.choice(["split", "split", "split", "whole", "mixed"]),
        "decode_load": rng.choice([100, 100, 700]),
        "alone": rng.random() < 0.7,
        "pinned": ties(0.1),
        "wanted": ties(0.2),
        "excluded": excluded,
        "failed": failed,
        "avoided": sorted({*failed, *some()}),
    }


def plainly(result):
    """Without what holds a time."""
    return (
        msgspec.json.decode(result, type=Charges)
        if isinstance(result, str)
        else result and result[0]
    )


async def test_redis_and_the_fallback_place_and_admit_alike_on_random_fleets(redis_server):
    rng, placed, admitted = random.Random(1), 0, 0
    for _ in range(60):
        redis_server.client.flushall()
        flags, roles, addresses = random_fleet(rng)
        shared = await Stepped(redis_server, "a", flags).start()
        redis_server.end_recovery()
        granted = []
        fallback = Fallback(shared.view, {}, granted.extend)
        for number in range(25):
            fields = random_request(rng, roles, addresses) | shared.weights.draw(None)._asdict()
            step = Reserve(str(number), shared.request(**fields))
            step = Release(str(rng.randrange(number))) if number > 14 else step
            result = plainly(await shared.link.call(step))
            assert plainly(fallback.step(step)) == result, (flags, step)
            placed += len(result) if isinstance(result, dict) else 0
        _, in_redis = await shared.link.call("collect")
        ours, its = (
            {id: plainly(e) for id, e in record_of(it).items()} for it in (granted, in_redis)
        )
        assert ours == its, flags
        admitted += len(its)
    assert (placed > 500, admitted > 30) == (True, True)


def test_the_rules_call_no_redis_themselves():
    sources = [path.read_text() for path in (ROOT / "lua/lib/scheduling").iterdir()]
    assert sources
    assert not any("redis." in source for source in sources)
