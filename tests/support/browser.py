import contextlib

from playwright.async_api import async_playwright

from tests.support.basics import program


@contextlib.asynccontextmanager
async def chromium():
    """The system's own, headless, and asking nothing of the network by itself."""
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    quiet += ["--disable-component-update", "--disable-sync", "--no-first-run"]
    async with async_playwright() as driver:
        yield await driver.chromium.launch(executable_path=program("chromium"), args=quiet)
