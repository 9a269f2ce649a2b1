"""A simulated engine's /metrics, with the repeated samples that mislead a reader of real ones."""

import json
from collections.abc import Iterator

from proxy.sim.cache import BLOCK_TOKENS
from proxy.sim.engine import Engine

TENSOR_RANKS = 2  # in each of SGLang's data-parallel ranks
FULL_AT_REQUESTS = 256  # without --kv-tokens

Sample = tuple[str, dict[str, object], float]


def metrics_page(engine: Engine) -> str:
    samples: list[Sample] = [
        *(_sglang(engine) if engine.settings.is_sglang else _vllm(engine)),
        ("sim:requests_while_asleep_total", {"engine": 0}, engine.sleep.requests_while_asleep),
        ("sim:held_transfers", {"engine": 0}, engine.transfers.count_held()),
    ]
    families: dict[str, str] = {}
    for name, labels, value in samples:
        kind = "counter" if name.endswith("_total") else "gauge"
        pairs = ",".join(
            f"{label}={json.dumps(str(text), ensure_ascii=False)}"
            for label, text in (labels | {"model_name": engine.settings.model}).items()
        )
        families.setdefault(name, f"# TYPE {name} {kind}\n")
        families[name] += f"{name}{{{pairs}}} {float(value)}\n"
    return "".join(families.values())


def _vllm(engine: Engine) -> Iterator[Sample]:
    blocks, ranks = _blocks(engine), engine.settings.data_parallel_size
    totals = {
        "num_requests_running": engine.running - len(engine.batch.waiting),
        "num_requests_waiting": len(engine.batch.waiting),
        "num_preemptions_total": engine.batch.preemptions,
        "prompt_tokens_total": engine.prompt_tokens,
        "generation_tokens_total": engine.generated_tokens,
        "prefix_cache_queries_total": engine.cache.queried_tokens,
        "prefix_cache_hits_total": engine.cache.hit_tokens,
        "external_prefix_cache_hits_total": engine.transfers.pulled_tokens,
    }
    for rank in range(ranks):
        labels: dict[str, object] = {"engine": rank}
        sizes = {
            "block_size": BLOCK_TOKENS,
            "kv_cache_size_tokens": _share(blocks, rank, ranks) * BLOCK_TOKENS,
            "num_cpu_blocks": None,
            "num_gpu_blocks": blocks,  # of all ranks
        }
        yield "vllm:cache_config_info", labels | sizes, 1
        yield "vllm:kv_cache_usage_perc", labels, _usage(engine)
        for name, total in totals.items():
            yield f"vllm:{name}", labels, _share(total, rank, ranks)


def _sglang(engine: Engine) -> Iterator[Sample]:
    blocks, ranks = _blocks(engine), engine.settings.data_parallel_size
    yield "sglang:prompt_tokens_total", {}, engine.prompt_tokens
    for rank in range(ranks):
        labels: dict[str, object] = {"pp_rank": 0, "priority": "", "tp_rank": 0}
        labels |= {"dp_rank": rank} if ranks > 1 else {}
        capacity = _share(blocks, rank, ranks) * BLOCK_TOKENS
        for tensor_rank in range(TENSOR_RANKS):
            yield "sglang:max_total_num_tokens", labels | {"tp_rank": tensor_rank}, capacity
        for priority in ("", 0):  # the total, and then its only part
            running = _share(engine.running, rank, ranks)
            yield "sglang:num_running_reqs", labels | {"priority": priority}, running
            yield "sglang:num_queue_reqs", labels | {"priority": priority}, 0
        yield "sglang:token_usage", labels, _usage(engine)
        generated = _share(engine.generated_tokens, rank, ranks)
        yield "sglang:realtime_tokens_total", labels | {"mode": "decode"}, generated


def _blocks(engine: Engine) -> int:
    return engine.settings.kv_tokens // BLOCK_TOKENS or engine.settings.cache_blocks


def _usage(engine: Engine) -> float:
    if engine.settings.kv_tokens:
        return min(1, engine.batch.used / engine.settings.kv_tokens)
    return min(1, engine.running / FULL_AT_REQUESTS)


def _share(total: int, rank: int, ranks: int) -> int:
    return len(range(rank, total, ranks))
