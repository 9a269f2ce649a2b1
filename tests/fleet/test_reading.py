from proxy.backend import Reading
from proxy.fleet.reading import read_page
from tests.support.basics import capture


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
