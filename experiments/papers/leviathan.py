"""Leviathan et al., Fast Inference from Transformers via Speculative Decoding (2211.17192)."""

import sys

import exhibits
import leviathan_pairs
import leviathan_runs
import leviathan_theory

EXHIBITS = [*leviathan_theory.EXHIBITS, *leviathan_runs.EXHIBITS, *leviathan_pairs.EXHIBITS]

if __name__ == "__main__":
    sys.exit(exhibits.main(__doc__, EXHIBITS))
