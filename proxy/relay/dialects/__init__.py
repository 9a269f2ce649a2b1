"""What differs between KV connectors: the bodies of the two legs, and their order."""

from proxy.relay.dialects.ascend import Ascend
from proxy.relay.dialects.base import Dialect
from proxy.relay.dialects.mooncake import Mooncake
from proxy.relay.dialects.nixl import Nixl
from proxy.relay.dialects.sglang import Sglang

DIALECTS: dict[str, type[Dialect]] = {
    "nixl": Nixl,
    "ascend": Ascend,
    "mooncake": Mooncake,
    "sglang": Sglang,
}
