"""Names for the plain shapes that every layer passes around."""

from typing import Any

Json = dict[str, Any]
Headers = list[tuple[bytes, bytes]]
