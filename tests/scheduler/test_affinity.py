"""The prefix index, sessions, and load that is not ours."""

from collections import Counter

import msgspec
import pytest

from proxy.core.address import parse_address
from proxy.core.backend import Reading
from proxy.protocol.body import Body
from tests.support.basics import until
from tests.support.stepped import Stepped, dump

PREFILLERS = "--decode d1:1 --prefill " + " ".join(f"p{number}:1" for number in range(8))
MIXED = "--mixed " + " ".join(f"m{number}:1" for number in range(8))
SYSTEM = {"role": "system", "content": "Be brief. " * 3000}


async def place(replica, keep=False, **body):
    """The charge of the backend that prefills."""
    parsed = Body.parse(msgspec.json.encode(body))
    prefixes = parsed.prompt.prefixes
    tokens = prefixes.length // 4
    lease = await replica.reserve(
        tokens=tokens,
        prefill_load=round(120 + 0.0345 * tokens),
        decode_load=tokens + 256,
        prefix_hashes=prefixes.salted(parsed.salt),
        lengths=prefixes.lengths,
        length=prefixes.length,
    )
    if not keep:
        lease.release()
    return lease.prefill or lease.decode


def turns(name, count):
    history = [SYSTEM]
    for turn in range(count):
        history += [{"role": "user", "content": f"{name} asks {turn}"}]
        yield list(history)
        history += [{"role": "assistant", "content": "An answer."}]


@pytest.mark.parametrize("flags", [PREFILLERS, MIXED])
async def test_chats_with_one_system_prompt_spread_and_each_stays_with_its_history(
    any_redis, flags
):
    replicas = [await Stepped(any_redis, name, flags).start() for name in "ab"]
    chats = [turns(f"user {number}", 6) for number in range(32)]
    rounds = [
        [(await place(replicas[turn % 2], messages=next(chat))).backend for chat in chats]
        for turn in range(6)
    ]
    assert len(set(rounds[0])) == 8
    assert rounds == [rounds[0]] * 6


async def test_a_growing_text_stays_and_is_charged_for_its_new_part(any_redis):
    replica = await Stepped(any_redis, "a", PREFILLERS).start()
    charges = [await place(replica, prompt="word " * 2000 * turn) for turn in range(1, 20)]
    assert len({charge.backend for charge in charges}) == 1
    assert charges[0].cached == 0
    assert charges[-1].cached > 0.6
    assert charges[-1].load < 120 + 0.4 * 0.0345 * 47500


async def test_a_hot_prefix_spills_until_the_load_is_even(any_redis):
    replica = await Stepped(any_redis, "a", PREFILLERS).start()
    for _ in range(120):
        await place(replica, keep=True, prompt="word " * 8000)
    loads = [load for address, load in any_redis.load().items() if address[0] == "p"]
    assert max(loads) < 1.2 * min(loads)


@pytest.mark.parametrize(
    "other", [{"model": "x"}, {"cache_salt": "x"}, {"tools": [{"name": "x"}]}, {"system": "x"}]
)
async def test_what_changes_the_start_of_a_prompt_finds_nothing(any_redis, other):
    replica = await Stepped(any_redis, "a", PREFILLERS).start()
    await place(replica, messages=[SYSTEM])
    assert (await place(replica, messages=[SYSTEM], **other)).cached == 0
    assert (await place(replica, temperature=1, **other, messages=[SYSTEM])).cached == 1


async def overfill(replica):
    replica.membership.report_load("p1:1", Reading(capacity=10000))
    for number in range(3):
        await place(replica, prompt=f"{number} word" * 6000)


async def restart(replica):
    for count in (500, None, 20):
        replica.membership.report_load("p1:1", Reading(tokens_seen=count))


async def go_down(replica):
    await replica.membership.report_health("p1:1", "cannot be reached")
    await replica.membership.report_health("p1:1", None)


async def sleep(replica):
    await replica.sweep()
    await replica.fall_asleep()
    await replica.wake_up()


async def reset(replica):
    replica.membership.forget_caches({"p1:1"})


async def replace(replica):
    await replica.sweep()
    await replica.membership.remove({"p1:1"})
    await replica.membership.add("prefill", [parse_address("p1:1")], 60)
    await replica.membership.report_health("p1:1", None)


@pytest.mark.parametrize("lose", [overfill, restart, go_down, sleep, reset, replace])
async def test_the_index_forgets_what_an_engine_has_lost(any_redis, lose):
    replica = await Stepped(any_redis, "a", "--prefill p1:1 --decode d1:1").start()
    assert [(await place(replica, messages=[SYSTEM])).cached for _ in range(2)] == [0, 1]
    await lose(replica)
    assert (await place(replica, messages=[SYSTEM])).cached == 0


async def test_the_index_and_the_sessions_are_bounded_and_keep_what_is_in_use(any_redis):
    flags = f"{PREFILLERS} --prefix-index-size 100 --max-sessions 10"
    replica = await Stepped(any_redis, "a", flags).start()
    homes = set()
    for number in range(100):
        await place(replica, prompt=f"{number} secret " * 1000)
        assert (await place(replica, messages=[SYSTEM])).cached == bool(number)
        await replica.reserve(session=str(number))
        homes.add((await replica.reserve(session="kept")).prefill.backend)
    sizes = {
        name: sum(any_redis.client.hlen(f"pd:{name}{age}") for age in ("", ":old"))
        for name in ("prefixes", "sessions")
    }
    assert 50 <= sizes["prefixes"] <= 110
    assert 5 <= sizes["sessions"] <= 10
    assert len(homes) == 1
    assert not any(b"secret" in value for value in dump(any_redis.client).values())


async def test_a_session_moves_once_when_its_backend_goes(any_redis):
    a, b = [await Stepped(any_redis, name, MIXED).start() for name in "ab"]
    home = (await a.reserve(session="s")).decode.backend
    assert (await b.reserve(session="s")).decode.backend == home
    await a.membership.drain({home})
    new_home = (await b.reserve(session="s")).decode.backend
    await a.membership.undrain({home})
    assert home != new_home == (await a.reserve(session="s")).decode.backend


async def test_an_unused_session_expires(any_redis):
    replica = await Stepped(any_redis, "a", f"{MIXED} --session-ttl 50ms").start()
    home = (await replica.reserve(session="s")).decode.backend
    expires = int(any_redis.client.hget("pd:sessions", "s").split()[0]) / 1000
    await until(
        lambda: sum(x / y for x, y in zip(any_redis.client.time(), (1, 1e6), strict=True)) > expires
    )
    assert (await replica.reserve(session="s")).decode.backend != home


@pytest.mark.parametrize("policy", ["cache-aware", "least-requests"])
async def test_only_a_lasting_excess_counts_against_a_backend(any_redis, policy):
    replica = await Stepped(any_redis, "a", f"--decode d1:1 d2:1 --policy {policy}").start()

    async def chosen_after(*counts):
        for count in counts:
            replica.membership.report_load("d1:1", Reading(running=count, waiting=0))
        assert not any(any_redis.load().values())
        leases = [await replica.reserve("whole") for _ in range(4)]
        for lease in leases:
            lease.release()
        return Counter(lease.decode.backend for lease in leases)

    even = {"d1:1": 2, "d2:1": 2}
    assert await chosen_after(8) == even
    assert await chosen_after(8, 8) == {"d2:1": 4}
    assert await chosen_after(0) == even
    # Each of these readings may be of our own two requests, which have ended since.
    for _ in range(3):
        assert await chosen_after(2) == even


async def test_the_policies_count_load_requests_or_turns(any_redis):
    async def chosen(policy):
        any_redis.client.flushall()
        flags = f"--decode d1:1 d2:1 --policy {policy}"
        replicas = [await Stepped(any_redis, name, flags).start() for name in "ab"]
        await replicas[0].reserve("whole", decode_load=10**6, pinned={"decode": "d1:1"})
        await replicas[1].reserve("whole", pinned={"decode": "d1:1"})
        leases = [await replicas[number % 2].reserve("whole") for number in range(6)]
        return sum(lease.decode.backend == "d1:1" for lease in leases)

    assert await chosen("least-load") == 0
    assert await chosen("least-requests") == 2
    assert await chosen("round-robin") == 3


async def test_an_idle_canary_gets_its_share_whatever_another_role_weighs(any_redis):
    flags = "--prefill p1:1 p2:1 --decode d1:1 d2:1 d3:1 --weight d3:1=0.1 p1:1=100 p2:1=100"
    replica, counts = await Stepped(any_redis, "a", flags).start(), Counter()
    for _ in range(210):
        lease = await replica.reserve(**replica.weights.draw(None)._asdict())
        counts.update((lease.prefill.backend, lease.decode.backend))
        lease.release()
    assert counts == {"p1:1": 105, "p2:1": 105, "d1:1": 100, "d2:1": 100, "d3:1": 10}


@pytest.mark.parametrize(
    ("load", "winner", "charge"), [(900, "p1", 189), (3083, "p1", 189), (3085, "p2", 396)]
)
async def test_the_example_in_the_docs(redis_server, load, winner, charge):
    flags = "--prefill p1:1 p2:1 p3:1 --decode d1:1 d2:1 --max-prefill-inflight 4"
    replica = await Stepped(redis_server, "a", flags).start()
    redis_server.end_recovery()
    chat = {"tokens": 8000, "prefill_load": 396, "decode_load": 8256, "length": 32000}
    chat |= {"prefix_hashes": ["last turn"], "lengths": [24000]}
    (await replica.reserve(pinned={"prefill": "p1:1"}, **chat)).release()
    for name, loads in {"p1": [400, load - 400], "p2": [600], "p3": [125] * 4}.items():
        for each in loads:
            pinned = {"prefill": f"{name}:1", "decode": "d1:1"}
            await replica.reserve(pinned=pinned, prefill_load=each, decode_load=1300)
    await replica.reserve("whole", pinned={"decode": "d2:1"}, decode_load=3990)
    lease = await replica.reserve(**chat)
    assert (lease.prefill.backend, lease.prefill.load) == (f"{winner}:1", charge)
    assert (lease.decode.backend, lease.decode.load) == ("d2:1", 8256)
