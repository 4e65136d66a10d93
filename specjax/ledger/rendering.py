"""This module lays out the tables of a printed ledger. It is given numbers and computes none."""

from collections.abc import Iterator, Mapping, Sequence

from specjax.ledger.counts import Counts
from specjax.support.console import columns, visible

_BAR = 30  # characters in the histogram's longest bar
_DIGITS = {"k": 0, "tokens/round": 3, "break-even": 3}  # all other columns of `by_k` have 2


def by_k(rows: Sequence[Mapping[str, float | None]]) -> str:
    """Returns a table with a line for each mapping, and with their keys as its header."""
    lines = ([_number(x, _DIGITS.get(name, 2)) for name, x in row.items()] for row in rows)
    return columns([list(rows[0]), *lines])


def accepted_lengths(
    acceptance: Sequence[float | None],
    survival: Sequence[float],
    shares: Sequence[float],
    counts: Counts | None,
) -> str:
    """Returns a table with a line and a histogram bar for each number of accepted drafts."""
    table = {
        "a": map(str, range(len(shares))),
        "accepted if reached": map(_number, (None, *acceptance)),
        "P(A >= a)": map(_number, survival),
        "P(A = a)": map(_number, shares),
        **({"rounds": (f"{n:,.0f}" for n in counts.histogram)} if counts else {}),
        "": ("#" * round(_BAR * share / max(shares)) for share in shares),
    }
    return columns([list(table), *zip(*table.values(), strict=True)], remarks=True)


def rates(title: str, groups: Mapping[str, Counts]) -> Iterator[str]:
    """Yields a table of each group's acceptance by position, unless there are no groups."""
    rows = [
        [visible(name), f"{counts.rounds:,.0f}", *map(_number, counts.acceptance)]
        for name, counts in groups.items()
    ]
    if rows:
        positions = [f"position {i}" if i == 1 else str(i) for i in range(1, len(rows[0]) - 1)]
        yield columns([[title, "rounds", *positions], *rows], labels=1)


def _number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}f}"
