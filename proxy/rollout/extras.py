import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as missing:
        message = f"{missing.name} is not installed; run: pip install 'pd-proxy[{extra}]'"
        raise ModuleNotFoundError(message, name=missing.name) from missing
