"""One table of rules, for both the Lua and the fallback that works without Redis."""

from collections import Counter, deque

import pytest

from proxy.core.address import parse_address
from tests.support.stepped import Stepped

PD = "--prefill p1:1 p2:1 --decode d1:1 d2:1"
BOTH = "--prefill p1:1 --decode d1:1 --mixed m1:1"
PAIRED = f"{PD} --pair-by-group --group p1:1=a d1:1=a p2:1=b d2:1=b"
ALL_PD = "p1 p2 d1 d2"


@pytest.fixture(params=["lua", "fallback"])
def start(request, any_redis):
    async def start(flags, prepare=None):
        replica = await Stepped(any_redis, "a", flags).start()
        if prepare:
            await prepare(replica.membership)
            await replica.heartbeat.beat()
        if request.param == "fallback":
            replica.link.close()
        return replica

    return start


async def chosen(replica, times=12, **fields):
    """How often each backend is chosen while all are idle."""
    for shunned in ("avoided", "failed", "excluded"):
        fields[shunned] = [f"{host}:1" for host in fields.get(shunned, "").split()]
    fields["failed"] += fields["excluded"]
    fields["avoided"] += fields["failed"]
    counts = Counter()
    for _ in range(times):
        if lease := await replica.reserve(**fields):
            counts.update(charge.backend[:-2] for charge in (lease.prefill, lease.decode) if charge)
            lease.release()
    return counts


RULES = {
    "idle backends take turns": (PD, {}, ALL_PD),
    "both kinds of fleet are used": (BOTH, {}, "p1 d1 m1"),
    "mixed backends need no prefiller": ("--mixed m1:1 m2:1", {}, "m1 m2"),
    "a whole request skips the prefiller": (BOTH, {"plan": "whole"}, "d1 m1"),
    "or the decoders, if they cannot prefill": (BOTH, {"plan": "mixed"}, "m1"),
    "a finished prefill needs a decoder": (BOTH, {"plan": "decode"}, "d1"),
    "an avoided backend is passed over": (PD, {"avoided": "p1 d2"}, "p2 d1"),
    "avoiding never empties a pool": (PD, {"avoided": ALL_PD}, ALL_PD),
    "avoided comes before excluded": (PD, {"avoided": "d1", "excluded": "d2"}, "p1 p2 d1"),
    "mixed comes before an avoided prefiller": (BOTH, {"avoided": "p1"}, "m1"),
    "mixed comes before a lone decoder": (BOTH, {"excluded": "p1", "avoided": "m1"}, "m1"),
    "without a prefiller a decoder serves": (PD, {"excluded": "p1 p2"}, "d1 d2"),
    "unless that is turned off": (PD, {"excluded": "p1 p2", "alone": False}, ""),
    "without a decoder nothing is reserved": (PD, {"excluded": "d1 d2"}, ""),
    "an empty fleet serves nothing": ("", {}, ""),
    "a model that all serve": (PD, {"model": "m"}, ALL_PD),
    "a pin holds its own leg": (PD, {"pinned": {"prefill": "p2:1"}}, "p2 d1 d2"),
    "a pin beats avoiding": (PD, {"pinned": {"decode": "d1:1"}, "avoided": "d1"}, "p1 p2 d1"),
    "a pin has no substitute": (PD, {"pinned": {"prefill": "p1:1"}, "excluded": "p1"}, ""),
    "a pinned prefiller rules out mixed": (BOTH, {"pinned": {"prefill": "p1:1"}}, "p1 d1"),
    "a pinned mixed backend": (BOTH, {"pinned": {"decode": "m1:1"}}, "m1"),
    "wanted backends are kept": (PD, {"wanted": {"prefill": "p1:1", "decode": "d2:1"}}, "p1 d2"),
    "even under a passing doubt": (PD, {"wanted": {"decode": "d2:1"}, "avoided": "d2"}, "p1 p2 d2"),
    "unless they failed": (PD, {"wanted": {"decode": "d2:1"}, "failed": "d2"}, "p1 p2 d1"),
    "or gone": (PD, {"wanted": {"decode": "d9:1"}}, ALL_PD),
    "every group is used": (PAIRED, {}, ALL_PD),
    "a group needs a prefiller": (PAIRED, {"excluded": "p1"}, "p2 d2"),
    "a group needs a decoder": (PAIRED, {"excluded": "d1"}, "p2 d2"),
    "no group is whole": (PAIRED, {"excluded": "p1 d2"}, "d1"),
    "a lone pin brings its group": (PAIRED, {"pinned": {"decode": "d2:1"}}, "p2 d2"),
    "or else any other": (PAIRED, {"pinned": {"decode": "d2:1"}, "excluded": "p2"}, "p1 d2"),
    "two pins override groups": (
        PAIRED,
        {"pinned": {"prefill": "p1:1", "decode": "d2:1"}},
        "p1 d2",
    ),
    "a swapped decoder keeps the group": (PAIRED, {"plan": "decode", "group": "b"}, "d2"),
}


@pytest.mark.parametrize(("flags", "fields", "wanted"), RULES.values(), ids=RULES)
async def test_eligibility(start, flags, fields, wanted):
    assert set(await chosen(await start(flags), **fields)) == set(wanted.split())


STATES = {
    "down": lambda fleet: fleet.report_health("d1:1", "cannot be reached"),
    "draining": lambda fleet: fleet.drain({"d1:1"}),
    "tainted": lambda fleet: fleet.remove({"d1:1"}),
    "another model": lambda fleet: fleet.report_health("d1:1", None, ("other",)),
}


@pytest.mark.parametrize("prepare", STATES.values(), ids=STATES)
async def test_only_serving_backends_of_the_model_are_chosen(start, prepare):
    assert set(await chosen(await start(PD, prepare), model="m")) == {"p1", "p2", "d2"}


async def test_pairs_stay_within_their_group_under_load(start):
    replica = await start(PAIRED)
    leases = [await replica.reserve(prefill_load=7**number % 100 + 1) for number in range(20)]
    pairs = Counter((lease.prefill.backend, lease.decode.backend) for lease in leases)
    assert pairs == {("p1:1", "d1:1"): 10, ("p2:1", "d2:1"): 10}


async def test_a_waiting_backend_is_not_chosen(start):
    replica = await start(PD, lambda fleet: fleet.add("decode", [parse_address("d3:1")], wait=60))
    assert set(await chosen(replica)) == set(ALL_PD.split())


async def test_ties_rotate_evenly_around_the_shunned_and_the_loaded(start):
    replica = await start("--decode " + " ".join(f"d{number}:1" for number in range(7)))
    await replica.reserve("whole", avoided=[f"d{number}:1" for number in range(7) if number != 4])
    counts = await chosen(replica, 12, avoided="d0 d2 d6")
    assert counts == {"d1": 4, "d3": 4, "d5": 4}


async def test_the_least_loaded_wins(start):
    replica = await start("--decode d1:1 d2:1")
    heavy = await replica.reserve("whole", prefill_load=0, decode_load=1000)
    light = [await replica.reserve("whole", prefill_load=0, decode_load=300) for _ in range(5)]
    on_heavy = [lease.decode.backend == heavy.decode.backend for lease in light]
    assert on_heavy == [False, False, False, False, True]


async def test_weight_scales_a_share(start):
    replica = await start(
        "--decode d1:1 d2:1",
        lambda fleet: fleet.add("decode", [parse_address("d2:1")], 60, weight=3),
    )
    counts = Counter([(await replica.reserve("whole")).decode.backend for _ in range(40)])
    assert counts == {"d1:1": 10, "d2:1": 30}


async def test_a_backend_that_prefills_by_itself_is_charged_for_both(start):
    lease = await (await start("--mixed m1:1")).reserve(prefill_load=7, decode_load=20)
    assert (lease.prefill, lease.decode.load) == (None, 27)


@pytest.mark.parametrize("policy", ["cache-aware", "least-requests", "round-robin"])
@pytest.mark.parametrize("clients", [1, 2, 4, 10, 22, 60])
async def test_a_canary_gets_its_share_at_any_load(start, policy, clients):
    replica = await start(f"--decode d1:1 d2:1 --weight d2:1=0.1 --policy {policy}")
    running, counts = deque(), Counter()
    for _ in range(220):
        if len(running) == clients:
            running.popleft().release()
        running.append(await replica.reserve("whole", **replica.weights.draw(None)._asdict()))
        counts[running[-1].decode.backend] += 1
    assert 16 <= counts["d2:1"] <= 24


async def test_a_weight_counts_beyond_the_shortlist(start):
    decoders = " ".join(f"d{number}:1" for number in range(30))
    replica = await start(f"--decode {decoders} heavy:1 --weight heavy:1=30")
    counts = Counter()
    for _ in range(120):
        lease = await replica.reserve("whole", **replica.weights.draw(None)._asdict())
        counts[lease.decode.backend] += 1
        lease.release()
    assert counts.pop("heavy:1") == 60
    assert set(counts.values()) == {2}


async def test_ties_rotate_over_more_backends_than_a_shortlist_has(start):
    hosts = [f"{role}{number}" for role in "dm" for number in range(20)]
    flags = " ".join(f"--{'decode' if host[0] == 'd' else 'mixed'} {host}:1" for host in hosts)
    assert await chosen(await start(flags), 80, plan="whole") == dict.fromkeys(hosts, 2)


async def test_a_decoder_is_kept_from_a_prefiller_that_it_cannot_pull_from(start):
    replica, pairs = await start(PD), set()
    for number in range(12):
        lease = await replica.reserve(unpaired={"d1:1": ["p1:1"]}, prefill_load=7**number % 100)
        pairs.add((lease.prefill.backend, lease.decode.backend))
    assert {("p2:1", "d1:1"), ("p1:1", "d2:1")} <= pairs
    assert ("p1:1", "d1:1") not in pairs
