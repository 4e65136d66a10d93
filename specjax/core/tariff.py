"""This module defines `Tariff`, the costs that a call's controller goes by from start to end."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tariff:
    """A `Tariff` holds the costs from which a controller's `Price` is made.

    They steer how much is drafted, and so which text a seed gives. They are therefore fixed when a
    call starts, and a saved state keeps them. Costs are in passes of the target without drafts.

    Attributes:
        rows: The rows that the call asked for, or None if the costs do not depend on that.
        abreast: How many of those rows share a pass, which is fewer if replicas divide them.
        depth: The most drafts on one path that the controller will ever choose. At 0 the drafter
            never runs.
        verify: What verifying 1, 2, 3 and so on drafts in each row adds. If it is empty, `row` and
            `cliff` say that.
        row: What one more draft in each row adds on average, apart from the cliff.
        cliff: A number of tokens in a row, and what a pass over at least that many adds.
        draft: The factor by which a draft's cost exceeds what `Drafter.cost` says.
        upkeep: Likewise for the drafter's reading one token of the text as it catches up.
        target_bytes: The bytes of weights that the target reads for one token, or 0 if unknown.
    """

    rows: int | None
    abreast: int = 1
    depth: int
    verify: tuple[float, ...] = ()
    row: float
    cliff: tuple[int, float] = (0, 0.0)
    draft: float = 1.0
    upkeep: float = 0.0
    target_bytes: float = 0.0

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        """Returns the tariff that `dataclasses.asdict` wrote, or raises ValueError."""
        try:
            own = cls(**{**record, **{name: tuple(record[name]) for name in ("verify", "cliff")}})
            edge, extra = own.cliff
            counts = own.rows or 0, own.abreast, own.depth, edge
            costs = *own.verify, own.row, extra, own.draft, own.upkeep, own.target_bytes
            if all(type(n) is int and n >= 0 for n in counts) and all(map(math.isfinite, costs)):
                return own
        except (KeyError, TypeError, ValueError):
            pass
        raise ValueError(f"the manifest's tariff is damaged: {record!r:.200}")
