import math

import pytest

from proxy.core.backend import Reading
from proxy.fleet.pages import read_page
from tests.support.basics import capture, until
from tests.support.requests import completion


def test_a_page_recorded_from_vllm():
    reading = read_page(capture("get_metrics_decoder")["response"]["body"])
    assert (reading.running, reading.waiting, reading.kv_usage) == (0, 0, 0)
    assert reading.capacity == 32 * 271
    assert reading.tokens_seen > 0


def test_ranks_add_up_and_nonsense_is_left_out():
    page = """vllm:num_requests_running{engine="0"} 2.0
vllm:num_requests_running{engine="1"} 3 1700000000
vllm:num_requests_waiting NaN
vllm:num_requests_waiting_by_reason{reason="capacity"} 9
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.5
vllm:prompt_tokens_total many
vllm:cache_config_info{block_size="16",num_gpu_blocks="None"} 1.0
"""
    assert read_page(page) == Reading(running=5, kv_usage=0.5)


@pytest.mark.parametrize("connector", ["nixl", "sglang"])
@pytest.mark.parametrize("ranks", [1, 4])
async def test_what_an_engine_repeats_counts_once(fleet, connector, ranks):
    engine = await fleet.engine(
        connector=connector, role="mixed", data_parallel_size=ranks, cache_blocks=1000
    )
    engine.fail("stall", after=2, times=None)
    for _ in range(3):
        fleet.later(fleet.http.post(engine.url + "/v1/completions", json=completion(prompt=[5])))
    await until(lambda: engine.engine.generated_tokens == 6)
    reading = read_page((await fleet.http.get(engine.url + "/metrics")).text)
    fullest = math.ceil(3 / ranks) / 256
    pulled = None if connector == "sglang" else 0
    assert reading == Reading(3, 0, fullest, 32000 * ranks, tokens_seen=9, tokens_pulled=pulled)


@pytest.mark.parametrize(
    ("tokens", "capacity"),
    [("", 1600), (',kv_cache_size_tokens="None"', 1600), (',kv_cache_size_tokens="300"', 600)],
    ids=["older vLLM", "unset", "a hybrid model, whose blocks hold fewer tokens"],
)
def test_the_capacity_of_two_ranks(tokens, capacity):
    sizes = f'mamba_block_size="4",block_size="16",num_gpu_blocks="100"{tokens}'
    page = "".join(f'vllm:cache_config_info{{engine="{rank}",{sizes}}} 1.0\n' for rank in (4, 5))
    assert read_page(page).capacity == capacity


def test_all_of_sglangs_queues_wait_and_every_prioritys_tokens_count():
    page = """sglang:num_queue_reqs{priority="",tp_rank="0"} 1
sglang:num_queue_reqs{priority="",tp_rank="1"} 0
sglang:num_prefill_bootstrap_queue_reqs{priority=""} 2
sglang:num_prefill_inflight_queue_reqs{priority=""} 4
sglang:num_decode_prealloc_queue_reqs{priority=""} 8
sglang:num_decode_transfer_queue_reqs{priority=""} 16
sglang:num_decode_transfer_queue_reqs{priority="7"} 16
sglang:num_decode_host_receive_queue_reqs{priority=""} 16
sglang:num_grammar_queue_reqs{priority=""} 32
sglang:generation_tokens_total{priority="1"} 10
sglang:generation_tokens_total{priority="7"} 20
"""
    assert read_page(page) == Reading(waiting=63, tokens_seen=30)
