"""Measures and draws the figures of every paper. docs/gallery.md shows them.

Run it as `python experiments/papers/figures.py --quick`.
"""

import sys

import article
import block_verification
import chen
import leviathan
import specinfer_sequoia
import stern
from common import exhibits

PAPERS = (article, leviathan, chen, stern, specinfer_sequoia, block_verification)
EXHIBITS = [each for paper in PAPERS for each in paper.EXHIBITS]

if __name__ == "__main__":
    sys.exit(exhibits.main(__doc__, EXHIBITS))
