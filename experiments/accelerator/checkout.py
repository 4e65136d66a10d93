"""This module lets the benchmark run from a clone in which specjax is not installed."""

import hashlib
import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ("specjax", "models/specjax_models", "pallas_kernels/specjax_kernels")


def put_on_path() -> None:
    """Makes the clone's packages importable, unless they are installed."""
    for package in (ROOT / name for name in PACKAGES):
        if importlib.util.find_spec(package.name) is None:
            sys.path.append(str(package.parent))


def digest() -> str:
    """Returns a digest of the clone's source, which tells runs apart where there is no git."""
    folders = (*PACKAGES, "experiments")
    paths = sorted(path for name in folders for path in (ROOT / name).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]
