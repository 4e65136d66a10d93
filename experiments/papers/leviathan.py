"""Reproduces the figures and tables of Leviathan et al. (arXiv 2211.17192)."""

import sys

from common import exhibits
from leviathan_parts import pairs, runs, theory

EXHIBITS = [*theory.EXHIBITS, *runs.EXHIBITS, *pairs.EXHIBITS]

if __name__ == "__main__":
    sys.exit(exhibits.main(__doc__, EXHIBITS))
