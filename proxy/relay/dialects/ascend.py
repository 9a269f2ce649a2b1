from proxy.relay.dialects.nixl import Nixl


class Ascend(Nixl):
    """vllm-ascend's pulling connectors. A decoder may have freed its prefill weights."""

    decoders_can_prefill = False
