"""This package holds the drafters, which make cheap guesses at the target's next tokens."""

from specjax.drafters.base import Drafter
from specjax.drafters.cross_tokenizer import CrossTokenizer
from specjax.drafters.early_exit import EarlyExit
from specjax.drafters.first_of import FirstOf
from specjax.drafters.learned import (
    KINDS,
    MTP,
    Blockwise,
    DFlash,
    Eagle,
    Eagle3,
    Learned,
    Medusa,
    SpecDec,
)
from specjax.drafters.lookahead import Lookahead
from specjax.drafters.lookup import Lookup
from specjax.drafters.model import ModelDrafter
from specjax.drafters.stepwise import Stepwise
from specjax.drafters.suffix import Suffix
from specjax.drafters.tables import Bigram, Unigram

__all__ = [
    "KINDS",
    "MTP",
    "Bigram",
    "Blockwise",
    "CrossTokenizer",
    "DFlash",
    "Drafter",
    "Eagle",
    "Eagle3",
    "EarlyExit",
    "FirstOf",
    "Learned",
    "Lookahead",
    "Lookup",
    "Medusa",
    "ModelDrafter",
    "SpecDec",
    "Stepwise",
    "Suffix",
    "Unigram",
]
