"""Fixed references: what transformers says, from `make.py`, and saved states, from `saved.py`."""

import json
from pathlib import Path


def read(name):
    return json.loads(Path(__file__).with_name(f"{name}.json").read_text())
