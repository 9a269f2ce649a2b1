"""The data-parallel ranks that this replica doubts. One may hang while its engine looks well.

Requests raise the doubts, and fleet/ranks.py clears each by having the rank generate a token.
"""

import dataclasses

from proxy.core.placement import Charge

RankId = tuple[str, int]  # an engine's address, and a rank's number


@dataclasses.dataclass
class Doubt:
    ranks: int  # that its engine has
    is_avoided: bool = False
    is_hung: bool = False  # it has failed a test, so nobody waits for it


class RankHealth:
    def __init__(self) -> None:
        self.doubts: dict[RankId, Doubt] = {}  # at most one for each rank of the fleet

    def doubt(self, charge: Charge, avoid: bool) -> None:
        """Where the engine has chosen the rank, all are tested."""
        for rank in _ranks_of(charge):
            doubt = self.doubts.setdefault(rank, Doubt(charge.ranks))
            doubt.is_avoided |= avoid and charge.rank is not None

    def may_be_hung(self, charge: Charge) -> bool:
        return any(each.is_hung for each in filter(None, map(self.doubts.get, _ranks_of(charge))))

    def is_hung(self, charge: Charge) -> bool:
        return charge.rank is not None and self.may_be_hung(charge)

    def avoided(self) -> list[RankId]:
        return sorted(rank for rank, doubt in self.doubts.items() if doubt.is_avoided)

    def undoubted(self, address: str) -> int | None:
        """A rank by which to test an engine, if the engine's own choice might be a hung one."""
        doubts = {rank: each for (its, rank), each in self.doubts.items() if its == address}
        count = max((each.ranks for each in doubts.values()), default=0)
        return next((rank for rank in range(count) if rank not in doubts), None)

    def causes(self) -> dict[str, str]:
        """By backend, for the operator."""
        hung = (rank for rank, doubt in self.doubts.items() if doubt.is_hung)
        return {address: f"its rank {rank} does not generate" for address, rank in hung}


def name_of(address: str, rank: int | None) -> str:
    """As in lua/lib/fleet/ranks.lua."""
    return f"{address}#{rank}"


def _ranks_of(charge: Charge) -> list[RankId]:
    """That may have the request. An engine with only one is tested as a whole."""
    numbers = range(charge.ranks) if charge.rank is None else [charge.rank]
    return [(charge.backend, each) for each in numbers if charge.ranks > 1]
