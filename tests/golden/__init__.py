"""Fixed references: what transformers says, and saved states. Scripts here write them."""

import json
from pathlib import Path


def read(name):
    return json.loads((Path(__file__).parent / f"{name}.json").read_text())
