"""How long a very large request stalls other streams, and the memory that many of them take."""

import asyncio
import functools

import psutil

from tests.bench import load, prompts
from tests.bench.options import add_number, add_rounds, add_subset
from tests.bench.report import MIB, BenchError, in_rounds, print_results
from tests.bench.rig import OURS, TARGETS, running

WATCHED_STREAMS = 4
TOKEN_INTERVAL = 0.005
SPARE_MEMORY = 512 * MIB


def _image(size):
    url = b"data:image/png;base64," + b"iVBORw0K" * (size // 8)
    part = b'{"type":"image_url","image_url":{"url":"%b"}}' % url
    return prompts.conversation(b'{"role":"user","content":[%b]}' % part)


def _token_ids(size):
    return prompts.completion(b"[%b1]" % (b"31415," * (size // 6)))


def _messages(size):
    turn = b'{"role":"user","content":"And then?"},{"role":"assistant","content":"It rained."},'
    return prompts.conversation(turn * (size // len(turn)) + b'{"role":"user","content":"Why?"}')


def _with_fields(fields):
    request = prompts.chat(100)
    return request._replace(body=b"{" + fields + request.body[1:])


def _fields(size):
    return _with_fields(b"".join(b'"%08d":0,' % number for number in range(size // 13)))


def _option(size):
    return _with_fields(b'"tool_choice":[%b[]],' % (b"[]," * (size // 3)))


def _header(size):
    return prompts.chat(100)._replace(session="x" * size)


SERVED = {"text": prompts.chat, "image": _image, "token-ids": _token_ids, "messages": _messages}
PAST_THE_LIMITS = {"fields": _fields, "option": _option, "header": _header}
SHAPES = SERVED | PAST_THE_LIMITS


def add_options(parser):
    add_subset(parser, "--targets", TARGETS, [OURS])
    add_subset(parser, "--shapes", tuple(SHAPES))
    add_number(parser, "--size", 30_000_000, "bytes in a request")
    add_number(parser, "--at-once", 40, "requests in the burst")
    add_rounds(parser, 3)


async def run(options):
    cases = [(target, shape) for target in options.targets for shape in options.shapes]
    results = await in_rounds(options.rounds, cases, functools.partial(_measure, options))
    print_results(["Proxy", "Request"], results)
    return results


async def _measure(options, target, shape):
    request = SHAPES[shape](options.size)
    async with running(target, options.flags, token_interval=TOKEN_INTERVAL) as rig:
        await load.warm_up(rig.client)
        idle = rig.memory()
        watched = await load.open_streams(rig.client, WATCHED_STREAMS)
        noise, _ = await _longest_delay(watched, asyncio.sleep(0.25))
        stall, alone = await _longest_delay(watched, rig.client.ask(request))
        peak_alone = rig.peak_memory()
        burst_stall, burst = await _longest_delay(watched, _burst(rig, request, options.at_once))
        large = [alone, *burst]
        refused = [call for call in large if shape in PAST_THE_LIMITS and call.problem]
        return {
            "Stall without it, ms": noise * 1e3,
            "Stall with one, ms": stall * 1e3,
            f"Stall with {options.at_once}, ms": burst_stall * 1e3,
            "Idle, MiB": idle / MIB,
            "Peak with one, MiB": peak_alone / MIB,
            f"Peak with {options.at_once}, MiB": rig.peak_memory() / MIB,
            "Refused": len(refused),
            "Failed": load.count_failures(
                call.problem for call in [*large, *watched] if call not in refused
            ),
        }


async def _longest_delay(watched, work):
    for call in watched:
        call.longest_delay = 0
    result = await work
    # Tokens that were held up are still on their way, and freeing a body takes time too.
    await asyncio.sleep(0.1)
    return max(call.longest_delay for call in watched), result


async def _burst(rig, request, count):
    calls = asyncio.gather(*(rig.client.ask(request) for _ in range(count)))
    while not calls.done():
        if psutil.virtual_memory().available < SPARE_MEMORY:
            raise BenchError("this machine is running out of memory; lower --at-once")
        await asyncio.wait([calls], timeout=0.05)
    return calls.result()
