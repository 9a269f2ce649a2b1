"""Without Redis, a replica follows its own watch on the pods, and keeps the commands it knows."""

import msgspec

from proxy.core.backend import Backend, Intent
from proxy.fleet.pod import Pod
from proxy.store.view import View


def assume_pods(view: View, selection: str, pods: list[Pod]) -> None:
    pods.sort(key=lambda pod: (pod.standing, pod.created))
    holders = {pod.address: pod for pod in pods if pod.address}
    backends = {
        address: backend
        for address, backend in view.backends.items()
        if backend.pod_selection != selection or address in holders or _is_by_hand(backend)
    }
    for address, pod in holders.items():
        backend = backends.get(address)
        if backend and backend.pod_uid != pod.uid and not _is_by_hand(backend):
            if pod.problem and backend.pod_selection != selection:
                continue
            backend = None
        backends[address] = view.rules.with_state(
            msgspec.structs.replace(
                backend or _new_backend(view, pod),
                by_kubernetes=True,
                pod=pod.name,
                pod_uid=pod.uid,
                pod_problem=pod.problem,
                pod_selection=selection,
            )
        )
    view.assume(backends)


def _new_backend(view: View, pod: Pod) -> Backend:
    """An operator's command is about the pod, and moves with it to a new address."""
    intents = {
        record["intent"]
        for record in view.memory.records.values()
        if (record.get("pod_uid"), record["role"]) == (pod.uid, pod.role)
    }
    intent: Intent = "remove" if "remove" in intents else "drain" if "drain" in intents else "serve"
    return Backend(pod.address, f"http://{pod.address}", pod.role, intent=intent, group=pod.group)


def _is_by_hand(backend: Backend) -> bool:
    return backend.by_flags or backend.by_api
