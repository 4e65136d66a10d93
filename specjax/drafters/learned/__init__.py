"""This package holds the drafters that are small networks, trained for one target.

`KINDS` maps each `kind` to its class. A drafter must be entered there to be saved and loaded.
"""

from specjax.drafters.learned.base import Learned
from specjax.drafters.learned.eagle import Eagle, Eagle3
from specjax.drafters.learned.heads import Blockwise, Medusa
from specjax.drafters.learned.masks import DFlash, SpecDec
from specjax.drafters.learned.mtp import MTP

KINDS: dict[str, type[Learned]] = {
    each.kind: each for each in (Blockwise, Medusa, Eagle, Eagle3, MTP, SpecDec, DFlash)
}

__all__ = ["KINDS", "MTP", "Blockwise", "DFlash", "Eagle", "Eagle3", "Learned", "Medusa", "SpecDec"]
