"""How an engine was started, as far as it says. vLLM does only with VLLM_SERVER_DEV_MODE=1."""

from typing import Literal

import msgspec

from proxy.core.backend import NO_CONNECTOR, Role, Setup
from proxy.protocol.body import decode_or

PATH = "/server_info?config_format=json"
MAX_NAME_CHARACTERS = 64

_ROLES: dict[str | None, Role | Literal[""]] = {
    "kv_producer": "prefill",
    "kv_consumer": "decode",
    "prefill": "prefill",
    "decode": "decode",
}


class _Extra(msgspec.Struct):
    connectors: list["_Transfer"] = []  # of a MultiConnector


class _Transfer(msgspec.Struct):
    kv_connector: str | None = None
    kv_role: str | None = None
    kv_connector_module_path: str | None = None
    kv_connector_extra_config: _Extra = msgspec.field(default_factory=_Extra)


class _Config(msgspec.Struct):
    kv_transfer_config: _Transfer | None


class _Info(msgspec.Struct):
    vllm_config: _Config | None = None
    disaggregation_mode: str | None = None  # SGLang's


def read_setup(page: str) -> Setup:
    info = decode_or(_Info(), page.encode(), _Info)
    if mode := info.disaggregation_mode:
        return Setup("SGLang" if mode in _ROLES else NO_CONNECTOR, _ROLES.get(mode, ""))
    if not info.vllm_config:
        return Setup()
    transfer = info.vllm_config.kv_transfer_config or _Transfer()
    names = [_name_of(each) for each in transfer.kv_connector_extra_config.connectors or [transfer]]
    return Setup(" ".join(names)[: 4 * MAX_NAME_CHARACTERS], _ROLES.get(transfer.kv_role, ""))


def _name_of(transfer: _Transfer) -> str:
    # vllm-ascend's own class of this name speaks another handshake than vLLM's.
    is_ascends = "ascend" in (transfer.kv_connector_module_path or "")
    if is_ascends and transfer.kv_connector == "MooncakeConnector":
        return "MooncakeConnectorV1"
    return (transfer.kv_connector or NO_CONNECTOR)[:MAX_NAME_CHARACTERS]
