"""This module turns a back end's costs into a call's `Tariff`, and into the widths to compile."""

import dataclasses
import math

from specjax.controllers import Fixed, Price
from specjax.controllers.tariffs import padded_verify, pass_costs, tariff_of
from specjax.core import State
from specjax.core.tariff import Tariff
from specjax.decoder.decoder import Decoder
from specjax.decoder.narrowing import takes_any_width
from specjax.drafters import Stepwise

# A width is compiled only if the next wider one costs so many times as much. Width 1 needs less of
# a reason, since an idle drafter leaves every round at it.
_STEP, _FIRST_STEP = 1.3, 1.05
# Kernels that skip padding still leave its logits to be processed. That shows from so many on.
_MANY_LOGITS = 2**17


def tariff_for(decoder: Decoder, rows: int) -> Tariff | None:
    """Returns the tariff of a call that asks for `rows` rows, or None if nothing would read it.

    `rows` must not depend on the free memory, since a seed's sampled text depends on it.
    """
    if not decoder.controller.reads_price:
        return None
    drafter, target, depth = decoder.drafter, decoder.target, decoder.extent.depth
    tariff = tariff_of(drafter, target, depth, rows)
    reach = _reach(decoder, tariff)
    if not target.backend.skips_padding:  # a draft costs what the width that it is padded to does
        widths = _widths(decoder, tariff.abreast, reach)
        padded = (min((w for w in widths if w > n), default=n + 1) for n in range(1, decoder.k + 1))
        tariff = dataclasses.replace(
            tariff, verify=padded_verify(target, tariff.abreast, [*padded])
        )
        reach = reach if _reach(decoder, tariff) else 0  # the padding may leave nothing to gain
    return dataclasses.replace(tariff, depth=reach)


def _reach(decoder: Decoder, tariff: Tariff) -> int:
    """Returns the most drafts on one path that the controller would choose at these costs."""
    target, depth = decoder.target, decoder.extent.depth
    prices = (Price.of(each, target, depth, tariff) for each in decoder.drafter.members)
    return min(depth, max(map(decoder.controller.reach, prices)))


def depth_under(decoder: Decoder, tariff: Tariff | None) -> int:
    """Returns the most drafts that one path can have under a tariff."""
    return decoder.extent.depth if tariff is None else min(tariff.depth, decoder.extent.depth)


def never_drafts(decoder: Decoder, tariff: Tariff | None) -> bool:
    """Returns whether the drafter is left out under a tariff, so that it reads nothing either.

    A user's rule may rely on the form of the drafter's drafts, so it goes on getting empty ones.
    """
    return not depth_under(decoder, tariff) and takes_any_width(decoder.rule)


def widths_for(decoder: Decoder, state: State) -> tuple[int, ...]:
    """Returns the widths among which the verification of `state` switches, narrowest first.

    They go by the rows in flight on one device. They change no token, beyond near-ties in rounding.
    """
    return _widths(decoder, len(state.length), depth_under(decoder, state.tariff))


def widths_to_decide(decoder: Decoder, state: State) -> tuple[int, ...]:
    """Returns the widths among which the rule and the log switch, narrowest first."""
    if not takes_any_width(decoder.rule):
        return (decoder.k + 1,)
    widths = widths_for(decoder, state)
    # Each branch of a switch must have a draft to index, even if that is only padding.
    return widths if len(widths) == 1 else (2, *(width for width in widths if width > 2))


def _widths(decoder: Decoder, rows: int, depth: int) -> tuple[int, ...]:
    """Returns up to four widths for drafts of up to `depth`. Each compiles the target once more."""
    top, target = 1 + (decoder.k if depth and decoder.extent.branches else depth), decoder.target
    always_fills = type(decoder.controller) is Fixed and isinstance(decoder.drafter, Stepwise)
    if top == 1 or always_fills:
        return (top,)
    if target.backend.skips_padding:
        logits = rows * (top - 1) * target.card.vocab_size
        return (1, top) if decoder.controller.reads_price and logits >= _MANY_LOGITS else (top,)
    costs = pass_costs(target, rows, top)
    if costs[-1] < _FIRST_STEP:
        return (top,)
    kept, step = [top], max(_STEP, costs[-1] ** (1 / 3))
    for width in (1 + 2**n for n in reversed(range(math.ceil(math.log2(top - 1))))):
        if len(kept) < 3 and step * costs[width - 1] <= costs[kept[-1] - 1]:
            kept.append(width)
    return (1, *reversed(kept))
