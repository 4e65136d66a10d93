"""A ledger as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from specjax.ledger.costs import STAGES
from specjax.ledger.counts import Counts
from specjax.support.console import columns, visible

if TYPE_CHECKING:
    from specjax.ledger.ledger import Ledger

_BAR = 30


def statement(ledger: "Ledger") -> str:
    parts = [_lengths(ledger), _tokens(ledger), *_times(ledger)]
    parts += _rates("sampling policy", ledger.by_policy)
    parts += _rates("prefix length", ledger.by_prefix)
    return "\n\n".join(parts)


def by_k(ledgers: Sequence["Ledger"]) -> str:
    """A line for each. Their times are in steps of plain decoding."""
    rows = [["k", "tokens/round", "wasted"]]
    for each in ledgers:
        rows.append([str(each.k), f"{each.committed:.3f}", f"{each.wasted:.2f}"])
        if each.costs:
            times, step = each.costs.at(each.k), each.costs.round_time(0)
            rows[0][3:] = [*STAGES, "speed-up", "break-even"]
            rows[-1] += [f"{times[stage] / step:.2f}" for stage in STAGES]
            rows[-1] += [f"{each.speedup:.2f}", _rate(each.break_even if each.k else None)]
    return columns(rows)


def _lengths(ledger: "Ledger") -> str:
    rates, shares = (None, *ledger.acceptance), ledger.lengths
    rows = [["a", "accepted if reached", "P(A >= a)", "P(A = a)"]]
    for a, values in enumerate(zip(rates, ledger.survival, shares, strict=True)):
        rows.append([str(a), *map(_rate, values)])
    if ledger.counts:
        seen = ["rounds", *(f"{n:,.0f}" for n in ledger.counts.histogram)]
        rows = [[*row, n] for row, n in zip(rows, seen, strict=True)]
    bars = ["", *("#" * round(_BAR * share / max(shares)) for share in shares)]
    lines = zip(columns(rows).splitlines(), bars, strict=True)
    return "\n".join(f"{line}  {bar}".rstrip() for line, bar in lines)


def _tokens(ledger: "Ledger") -> str:
    stops = f", if each token ends the text with chance {ledger.stop_rate:.2g}"
    return (
        f"A round accepts {ledger.accepted:.4f} of {ledger.k} drafts, wastes {ledger.wasted:.4f} "
        f"positions and commits {ledger.committed:.4f} tokens{stops if ledger.stop_rate else ''}."
    )


def _times(ledger: "Ledger") -> Iterator[str]:
    if ledger.costs:
        yield by_k([ledger.at(k) for k in range(ledger.k + 1)])
        best = f"The best k is {ledger.best_k}." if ledger.best_k else "No k pays."
        yield (
            f"A token takes {ledger.time_per_token:.4g}, against "
            f"{ledger.costs.round_time(0):.4g} in plain decoding. {best}"
        )


def _rates(title: str, groups: Mapping[str, Counts]) -> Iterator[str]:
    rows = [
        [visible(name), f"{counts.rounds:,.0f}", *map(_rate, counts.acceptance)]
        for name, counts in groups.items()
    ]
    if rows:
        positions = [f"position {i}" if i == 1 else str(i) for i in range(1, len(rows[0]) - 1)]
        yield columns([[title, "rounds", *positions], *rows], labels=1)


def _rate(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
