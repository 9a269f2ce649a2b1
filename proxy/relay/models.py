"""Which of the fleet's models a request is for."""

from proxy.protocol.body import Body
from proxy.protocol.failure import Failure, Fault
from proxy.store.view import View

MAX_NAMED = 50


def model_of(body: Body, view: View) -> str | None:
    """None stands for any backend: the fleet has one model, or some engines keep theirs secret."""
    model: str | None = body.get("model", None, str)
    if model in view.models:
        return model
    base, _, adapter = (model or "").partition(":")
    if adapter and any(
        each.capabilities.takes_adapter_after_base and base in each.models
        for each in view.backends.values()
    ):
        return adapter if adapter in view.models else base
    if not view.models or view.has_unlisted_models or not (model or view.has_several_models):
        return None
    if model and view.may_return(model):
        raise Failure(
            Fault.NO_BACKEND,
            503,
            f"no decode backend serves `{model[:200]}` at present",
            "the model has no decoder",
        )
    known = sorted(view.models)
    listing = ", ".join(known[:MAX_NAMED]) + (", ..." if len(known) > MAX_NAMED else "")
    if model:
        message = f"the model `{model[:200]}` does not exist; this fleet serves {listing}"
        raise Failure(Fault.REJECTED, 404, message, "unknown model")
    raise Failure(Fault.REJECTED, 400, f"name a model; this fleet serves {listing}", "no model")
