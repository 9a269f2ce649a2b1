"""Which pods have a role, the few fields that are read of them, and what those mean."""

import ipaddress
from typing import NamedTuple

import msgspec

from proxy.config.settings import Settings
from proxy.core.address import join_host_port
from proxy.core.backend import Role
from proxy.fleet.pods import Pod, Precedence

GROUP_LABEL = "openfuyao.com/pdGroupID"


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


class Selection(NamedTuple):
    namespace: str
    role: Role
    labels: str
    container: str
    port_name: str
    usual_port: int

    @property
    def name(self) -> str:
        """Replicas share a selection only if they would make the same of its pods."""
        return f"{self.role} {self.namespace} {self.container}/{self.port_name} {self.labels}"

    def read(self, pod: PodObject) -> Pod:
        precedence, problem = _judge(pod)
        address = ""
        # A pod that has ended still shows the IP that it has given back.
        if pod.status.pod_ip and precedence != Precedence.ENDED:
            host = str(ipaddress.ip_address(pod.status.pod_ip))
            address = join_host_port(host, self.port_of(pod)[0])
        return Pod(
            name=pod.metadata.name,
            uid=pod.metadata.uid,
            version=pod.metadata.resource_version,
            created=pod.metadata.creation_timestamp or "",
            role=self.role,
            group=pod.metadata.labels.get(GROUP_LABEL, ""),
            address=address,
            precedence=precedence,
            problem=problem,
        )

    def port_of(self, pod: PodObject) -> tuple[int, list[str]]:
        """The engine's port, and the names that were looked for in vain."""
        containers = pod.spec.containers
        container = next((each for each in containers if each.name == self.container), None)
        ports = (container or containers[0]).ports
        named = [port for port in ports if port.name == self.port_name]
        missing = [] if container else [f"container {self.container}"]
        missing += [] if named else [f"port {self.port_name}"]
        return (named or ports)[0].container_port if ports else self.usual_port, missing


def selections_of(settings: Settings, namespace: str) -> list[Selection]:
    def select(
        role: Role, labels: str | None, container: str | None, port_name: str | None, port: int
    ) -> Selection:
        names = container or f"{role}-engine", port_name or f"{role}-port"
        return Selection(namespace, role, labels or f"app={role}", *names, port)

    s = settings
    return [
        select("prefill", s.prefiller_labels, s.prefiller_container, s.prefiller_port_name, 8100),
        select("decode", s.decoder_labels, s.decoder_container, s.decoder_port_name, 8200),
        select("mixed", s.mixed_labels, s.mixed_container, s.mixed_port_name, 8000),
    ]


def _judge(pod: PodObject) -> tuple[Precedence, str]:
    status = pod.status
    ready = next((each.status for each in status.conditions if each.type == "Ready"), "Unknown")
    if status.phase in ("Succeeded", "Failed"):
        return Precedence.ENDED, status.phase
    if pod.metadata.deletion_timestamp:  # it stays Ready until its kubelet says otherwise
        return Precedence.TERMINATING, "Terminating"
    if status.phase != "Running":
        return Precedence.UNREADY, status.phase
    if ready != "True":
        return Precedence.UNREADY, f"Ready={ready}"
    return (Precedence.READY, "") if status.pod_ip else (Precedence.UNREADY, "no IP")
