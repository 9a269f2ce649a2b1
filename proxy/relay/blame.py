"""Whom a request holds its failures against."""

from proxy.relay.failure import Failure, Fault
from proxy.scheduler.placement import Charge
from proxy.scheduler.suspicions import Suspicions

_SIGNS_OF_DEATH = (Fault.ERROR, Fault.DISCONNECTED, Fault.STALLED)
_SIGNS_OF_ILLNESS = (*_SIGNS_OF_DEATH, Fault.UNREACHABLE)


class Blame:
    def __init__(self, suspicions: Suspicions) -> None:
        self.failed: set[str] = set()  # avoided by this request, while others are left
        self.ill_prefillers: set[str] = set()
        self.fallen: set[str] = set()  # failed while they had the request, so maybe because of it
        self.was_admitted = False
        self._suspicions = suspicions

    def assign(
        self, failure: Failure, prefiller: Charge | None, decoder: Charge, has_token: bool
    ) -> None:
        fault = failure.fault
        if fault in (Fault.REJECTED, Fault.PARKED):
            return
        reporter = prefiller if prefiller and failure.is_prefillers else decoder
        involved = [reporter]  # the likeliest cause first
        # A decoder that cannot pull the KV answers with an error, or waits.
        if prefiller and reporter is decoder and not has_token:
            if fault is Fault.ERROR:
                involved = [prefiller, decoder]
            elif fault is Fault.STALLED:
                involved = [decoder, prefiller]
        addresses = [charge.backend for charge in involved]

        self.failed.update(addresses)
        if fault in _SIGNS_OF_DEATH:
            self.fallen.add(reporter.backend)
        if fault in _SIGNS_OF_ILLNESS:
            self._suspicions.suspect(addresses[0], stalled=fault is Fault.STALLED)
            self._suspicions.to_probe.update(addresses)
            if involved[0] is prefiller:
                self.ill_prefillers.add(addresses[0])
        if fault is Fault.ERROR:
            for address in addresses:
                self._suspicions.count_error(address)
