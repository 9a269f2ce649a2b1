"""A stepped replica that is told which pods it has found."""

from proxy.core.address import parse_address
from proxy.fleet.pods import Pod, Pods, Precedence
from tests.support.stepped import Stepped

PROBLEMS = {"READY": "", "UNREADY": "Ready=False", "TERMINATING": "Terminating", "ENDED": "Failed"}


def pod(name, address, precedence="READY", role="decode", version=1, created="2026", group="g"):
    rank, problem = Precedence[precedence], PROBLEMS[precedence]
    return Pod(name, f"uid-{name}", str(version), created, role, group, address, rank, problem)


class Discoverer(Stepped):
    def __init__(self, server, name, flags="", selections=("decode", "prefill")):
        super().__init__(server, name, flags)
        self.pods = Pods(self.link, self.heartbeat, self.view, self.ledger.fallback)
        for selection in selections:
            self.pods.declare(selection)

    async def report(self, version, *pods, selection="decode", outdates=None):
        self.pods.found(selection, str(version), pods, outdates)
        await self.pods.send()

    async def serve(self, version, *pods):
        await self.report(version, *pods)
        for each in pods:
            await self.membership.report_health(each.address, None, ("m",))
        await self.heartbeat.beat()

    async def fleet(self):
        await self.heartbeat.beat()
        return {address: (b.pod, b.state) for address, b in self.view.backends.items()}

    async def add(self, address, role="decode", **options):
        await self.membership.add(role, [parse_address(address)], 3600, **options)
