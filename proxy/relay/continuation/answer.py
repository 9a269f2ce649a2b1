"""When an interrupted answer goes on, and when it starts again. This holds for every route."""

import abc

from proxy.protocol import sse
from proxy.protocol.errors import Failure, Fault
from proxy.protocol.request import Request
from proxy.relay.answer import Answer, Ask, Recovery

FALSE_FINISHES = (Fault.EVICTED, Fault.ABORTED)
# By --continuation, the faults after which an answer goes on.
_CONTINUED = {"always": tuple(Fault), "planned": (Fault.EVICTED, Fault.MOVED), "never": ()}


class ContinuableAnswer(Answer, abc.ABC):
    """A subclass adapts it to one route's events. Each attempt's part is a segment."""

    def __init__(self, request: Request, continuation: str) -> None:
        super().__init__(request)
        self._first = request
        self._continued_after = _CONTINUED[continuation]
        self._start_over()

    def can_move(self) -> bool:
        return not self.has_output or bool(self._continued_after and self._is_sure_to_go_on())

    def take_events(self, events: bytes) -> None:
        for event in sse.split_events(events):
            false_finish = self._take_event(event, sse.data_of(event))
            if self.is_complete:
                return
            if false_finish:
                raise false_finish

    async def recover(self, failure: Failure, ask: Ask) -> Recovery:
        is_our_fault = failure.fault is Fault.REJECTED and self._give_up_method()
        if not (is_our_fault or failure.can_retry):
            return Recovery.GIVE_UP
        if not (is_our_fault or self._has_progressed):
            self._begin_segment()
            return Recovery.START_AGAIN
        if (is_our_fault or failure.fault in self._continued_after) and await self._go_on(ask):
            return Recovery.GO_ON
        if self.has_output:
            return Recovery.GIVE_UP
        self._start_over()
        return Recovery.START_AGAIN

    @abc.abstractmethod
    def _take_event(self, event: bytes, data: bytes) -> Failure | None:
        """Passes on what the answer could go on from. Returns the event's `_false_finish_in`."""

    @abc.abstractmethod
    async def _go_on(self, ask: Ask) -> bool:
        """Sets `request` and begins a segment, or completes the answer. False if it cannot."""

    @abc.abstractmethod
    def _is_sure_to_go_on(self) -> bool: ...

    def _give_up_method(self) -> bool:
        """Whether an engine has rejected a way of going on, rather than the client's request."""
        return False

    def _start_over(self) -> None:
        self.request = self._first
        self._begin_segment()

    def _begin_segment(self) -> None:
        self.has_token = self._has_progressed = False

    def _false_finish_in(self, data: bytes) -> Failure | None:
        """An event with one may still have tokens. Any other bad end is raised."""
        try:
            if self.request.route.has_sign(data):
                self._kind_of(data)
        except Failure as failure:
            if failure.fault in FALSE_FINISHES:
                return failure
            raise
        return None
