"""GET /ui. The page holds no data, so it needs no key: it asks for one if /status does."""

import base64
import hashlib
from importlib import resources

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response


class Page:
    def __init__(self) -> None:
        folder = resources.files("proxy.telemetry") / "page"
        html, style, charts, script = (
            (folder / name).read_text(encoding="utf-8")
            for name in ("page.html", "page.css", "charts.js", "page.js")
        )
        script = charts + script
        self._html = html.replace("<style>", f"<style>{style}").replace(
            "<script>", f"<script>{script}"
        )
        # The browser then runs nothing but this script, and talks to nobody but the replica.
        policy = (
            f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
            "connect-src 'self'; img-src data:; form-action 'none'; base-uri 'none'"
        )
        self._headers = {"content-security-policy": policy, "cache-control": "no-cache"}

    async def page(self, request: Request) -> Response:
        return HTMLResponse(self._html, headers=self._headers)


async def point_to_page(request: Request) -> Response:
    return RedirectResponse("ui")  # relative, so that it works under a balancer's path prefix


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
