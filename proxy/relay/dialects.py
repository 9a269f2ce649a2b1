"""Respells a request for an engine that would read it otherwise than vLLM does."""

from collections.abc import Iterable

from proxy.core.backend import Backend
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Request
from proxy.telemetry.trace import Logged


def in_dialect_of(
    decoder: Backend, request: Request, model: str | None, earlier_attempts: Iterable[Logged]
) -> Request:
    capabilities, body = decoder.capabilities, request.body
    # SGLang lists an adapter by its own name, but answers that name with the base model.
    if capabilities.takes_adapter_after_base and model in decoder.models[1:]:
        if request.route.stores_answers:
            problem = "SGLang would answer /v1/responses without the adapter"
            raise Failure(Fault.REJECTED, 400, problem)
        body = body.changed(model=f"{decoder.base_model}:{model}")
    # A tenant's has been taken out of the body, and must stay out.
    if (
        capabilities.puts_high_priority_first
        and request.hints.priority
        and "priority" in body.fields
    ):
        body = body.changed(priority=-request.hints.priority)
    if capabilities.refuses_ids_in_use and any(
        each.decode == decoder.address for each in earlier_attempts
    ):
        body = body.changed(without=("rid", "request_id"))
    return request if body is request.body else request.with_body(body)
