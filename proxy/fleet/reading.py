"""Picks the few figures that scheduling needs out of an engine's metrics page."""

import math
import re
from collections import defaultdict

from proxy.backend import Reading

_FIGURES = {
    "num_requests_running": "running",
    "num_running_reqs": "running",
    "num_requests_waiting": "waiting",
    "num_queue_reqs": "waiting",
    "kv_cache_usage_perc": "kv_usage",
    "token_usage": "kv_usage",
    "max_total_num_tokens": "capacity",
    "cache_config_info": "capacity",
    "prompt_tokens_total": "tokens_seen",
    "generation_tokens_total": "tokens_seen",
}
_SAMPLE = re.compile(r"\n(?:vllm|sglang):(" + "|".join(_FIGURES) + r")(\{.*\})? +(\S+)")
_CACHE_SIZE = re.compile(r'[{,](?:block_size|num_gpu_blocks)="(\d{1,9})"')
MAX_FIGURE = 10**14  # Lua writes no more digits


def read_page(page: str) -> Reading:
    """An engine with several data-parallel ranks has a sample for each."""
    samples: defaultdict[str, list[float]] = defaultdict(list)
    for name, labels, text in _SAMPLE.findall("\n" + page):
        try:
            value = float(text)
        except ValueError:
            continue
        if name == "cache_config_info":
            sizes = _CACHE_SIZE.findall(labels)
            value = math.prod(map(int, sizes)) if len(sizes) == 2 else math.nan
        if 0 <= value < MAX_FIGURE:
            samples[_FIGURES[name]].append(value)
    usage = samples.pop("kv_usage", None)
    counts = {figure: round(sum(values)) % MAX_FIGURE for figure, values in samples.items()}
    return Reading(kv_usage=max(usage) if usage else None, **counts)
