"""The data-parallel ranks that this replica doubts. One may hang while its engine looks well.

Requests raise the doubts, and fleet/ranks.py settles each by having the rank generate a token.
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
        if charge.rank is not None:
            doubt = self.doubts.setdefault((charge.backend, charge.rank), Doubt(charge.ranks))
            doubt.is_avoided |= avoid

    def is_hung(self, charge: Charge) -> bool:
        doubt = charge.rank is not None and self.doubts.get((charge.backend, charge.rank))
        return bool(doubt and doubt.is_hung)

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
