"""`pd-proxy sim`."""

import logging
import socket
from collections.abc import Mapping, Sequence

import uvicorn
from starlette.types import ASGIApp

from proxy.config.flags import Parser, read_flags
from proxy.core.address import join_host_port
from proxy.server.processes import BACKLOG, interrupt_on_sigterm, listen
from proxy.sim.app import SimApp
from proxy.sim.engine import Engine, SimSettings
from proxy.telemetry.logs import configure_logging, hide_cancellations

logger = logging.getLogger(__name__)


def main(argv: Sequence[str], environ: Mapping[str, str]) -> None:
    parser = Parser("pd-proxy sim", "Runs a simulated engine, which can take any role.")
    parser.add_flags(SimSettings)
    settings = read_flags(SimSettings, parser.parse(argv), environ, "PD_PROXY_SIM_")
    configure_logging("INFO")
    interrupt_on_sigterm()
    with listen(settings.host, settings.port) as listener:
        address = join_host_port(settings.host, settings.port)
        logger.info("simulating the model %r on http://%s", settings.model, address)
        run_engine(settings, listener)


def run_engine(settings: SimSettings, listener: socket.socket) -> None:
    hide_cancellations()
    uvicorn.Server(server_config(SimApp(Engine(settings)))).run([listener])


def server_config(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        loop="uvloop",
        ws="none",
        log_config=None,
        access_log=False,
        backlog=BACKLOG,
        timeout_keep_alive=5,  # as vLLM's
        timeout_graceful_shutdown=1,
    )
