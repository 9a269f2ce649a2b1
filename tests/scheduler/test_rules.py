"""The rules of lua/lib/scheduling, which Redis and a replica without it both run."""

import random
import re

import msgspec
import pytest

from proxy.core.placement import Charges, Release, Reserve
from proxy.store import scripts as rules
from proxy.store.scripts import read_source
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


async def test_redis_and_the_fallback_place_alike_on_random_fleets(redis_server):
    rng, placed = random.Random(1), 0
    for _ in range(60):
        redis_server.client.flushall()
        flags, roles, addresses = random_fleet(rng)
        shared = await Stepped(redis_server, "a", flags).start()
        redis_server.end_recovery()
        alone = Stepped(redis_server, "b", flags)
        alone.view.assume(shared.view.backends)
        for number in range(15):
            fields = random_request(rng, roles, addresses) | shared.weights.draw(None)._asdict()
            request = shared.request(**fields)
            expected = alone.ledger.fallback.place(request)
            result = await shared.link.call(Reserve(str(number), request))
            if isinstance(result, list):
                shared.link.send(Release(str(number)))
                assert expected == "wait", (flags, fields)
                continue
            assert (result and msgspec.json.decode(result, type=Charges)) == expected, (
                flags,
                fields,
            )
            for charge in (expected or {}).values():
                alone.ledger.fallback.count(charge, 1)
                placed += 1
    assert placed > 500


def test_the_rules_call_no_redis():
    assert not re.search(r"\b(redis|cjson)\.", read_source("local/rules"))
    included = set(re.findall(r"scheduling/(\w+)", " ".join(sources("local", "lib/scheduling"))))
    assert included >= {path.stem for path in (ROOT / "lua/lib/scheduling").iterdir()}


def sources(*folders):
    return [path.read_text() for folder in folders for path in (ROOT / "lua" / folder).iterdir()]


@pytest.mark.parametrize(("tokens", "has_room"), [(39, True), (40, False)])
async def test_room_can_depend_on_the_request(redis_server, monkeypatch, tokens, has_room):
    """With another `fits`, the one backend with room is found far beyond the shortlist."""
    fits = "not request.may_hold then\n    return true"
    by_size = "true then return tonumber(string.match(backend.address, '%d+')) >= request.tokens"
    monkeypatch.setattr(rules, "read_source", lambda name: read_source(name).replace(fits, by_size))
    decoders = " ".join(f"d{number:02}:1" for number in range(40))
    replica = await Stepped(redis_server, "a", f"--decode {decoders}").start()
    placed = replica.ledger.fallback.place(replica.request("whole", tokens=tokens))
    assert placed["decode"].backend == "d39:1" if has_room else placed == "wait"
