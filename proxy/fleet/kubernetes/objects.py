"""The few fields that discovery reads of Kubernetes' objects."""

import msgspec


class _Object(msgspec.Struct, frozen=True, rename="camel"):
    pass


class Metadata(_Object, frozen=True):
    resource_version: str
    name: str = ""
    uid: str = ""
    labels: dict[str, str] = {}
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None


class Port(_Object, frozen=True):
    container_port: int
    name: str = ""


class Container(_Object, frozen=True):
    name: str
    ports: tuple[Port, ...] = ()


class Spec(_Object, frozen=True):
    containers: tuple[Container, ...]


class Condition(_Object, frozen=True):
    type: str
    status: str


class PodStatus(_Object, frozen=True):
    phase: str = "Pending"
    pod_ip: str = msgspec.field(name="podIP", default="")
    conditions: tuple[Condition, ...] = ()


class PodObject(_Object, frozen=True):
    metadata: Metadata
    spec: Spec
    status: PodStatus = PodStatus()


class PodList(_Object, frozen=True):
    metadata: Metadata
    items: tuple[PodObject, ...] | None = None


class Event(_Object, frozen=True):
    type: str
    object: msgspec.Raw


class Refusal(_Object, frozen=True):
    """Kubernetes calls it Status."""

    code: int
    message: str = ""
