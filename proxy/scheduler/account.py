"""What one request is charged to its tenant: by a guess at first, and by its tokens in the end."""

import math

import xxhash

from proxy.config.tenants import Tenant
from proxy.core.placement import Charge, Limited, Settle, TenantTerms
from proxy.protocol.errors import Failure, Fault
from proxy.scheduler.cost import OUTPUT_TOKENS

OUTPUT_WORK = 4  # an answer's token takes an engine about as long as this many of a prompt's


class Account:
    def __init__(
        self,
        tenant: Tenant,
        base_model: str,
        tokens: int | None,
        output_limit: int,
        choices: int = 1,
    ) -> None:
        """Without `tokens`, the prompt has been paid for, and the output is charged at the end."""
        self._pays_prompt = tokens is not None
        output = min(output_limit or OUTPUT_TOKENS, OUTPUT_TOKENS)
        self.terms = TenantTerms(
            name=tenant.name,
            scope=xxhash.xxh32_hexdigest(base_model.encode()),
            tokens=0 if tokens is None else tokens + choices * output,
            work=(tokens or 0) + OUTPUT_WORK * output,
            share=tenant.share,
            priority=tenant.priority,
            max_inflight=tenant.max_inflight,
            requests_per_minute=tenant.requests_per_minute,
            tokens_per_minute=tenant.tokens_per_minute,
        )
        self.is_limited = False
        self._is_shared = False

    def placed(self, decoder: Charge) -> None:
        self._is_shared |= decoder.is_shared

    def settlement(self, prompt: int, cached: int, output: int) -> Settle | None:
        terms = self.terms
        prompt, cached = (prompt, cached) if self._pays_prompt else (0, 0)
        is_rated = terms.tokens_per_minute and not self.is_limited
        tokens = prompt + output - terms.tokens if is_rated else 0
        work = prompt - cached + OUTPUT_WORK * output - terms.work if self._is_shared else 0
        return Settle(terms.name, terms.scope, tokens, work) if tokens or work else None

    def refusal(self, limited: Limited) -> Failure:
        """With the headers by which OpenAI's and Anthropic's clients know how long to wait."""
        self.is_limited, terms = True, self.terms
        limits = {"requests": terms.requests_per_minute, "tokens": terms.tokens_per_minute}
        cause = f"over its {limited.rate}-per-minute of {limits[limited.rate]}"
        failure = Failure(Fault.NO_ROOM, 429, f"tenant `{terms.name}` is {cause}")
        failure.is_fleets_fault = False
        headers = {
            "retry-after": str(math.ceil(limited.wait_ms / 1000)),
            "retry-after-ms": str(limited.wait_ms),
        }
        for rate, left in (("requests", limited.requests), ("tokens", limited.tokens)):
            if limit := limits[rate]:
                headers[f"x-ratelimit-limit-{rate}"] = str(limit)
                headers[f"x-ratelimit-remaining-{rate}"] = str(max(0, left))
                headers[f"x-ratelimit-reset-{rate}"] = f"{max(0, 60 * (1 - left / limit)):.3f}s"
        failure.headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        return failure
