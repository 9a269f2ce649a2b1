from starlette.requests import Request

from proxy.api.errors import AdminError
from proxy.config.flags import switch


def is_on(request: Request, name: str, default: bool = False) -> bool:
    """Reads a parameter such as ?engines=false. Its name alone turns it on."""
    given = request.query_params.get(name)
    try:
        return default if given is None else switch(given or "true")
    except ValueError as problem:
        raise AdminError(400, f"{name}: {problem}") from None
