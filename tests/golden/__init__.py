"""What transformers says. `make.py` writes these files."""

import json
from pathlib import Path


def read(name):
    return json.loads(Path(__file__).with_name(f"{name}.json").read_text())
