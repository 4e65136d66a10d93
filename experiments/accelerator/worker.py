"""This module is the process of one job: `python -m accelerator.worker`.

It reads the job and the setup from its first line of input, and writes one line of JSON for each
message: a record, "ready" when it waits for its turn, and "done". A second line starts its turn.
"""

import faulthandler
import json
import os
import pkgutil
import queue
import signal
import sys
import threading
from typing import Any

from accelerator.jobs import Setup


def main() -> None:
    """Runs the job. An exception ends the process, and its traceback goes to the log."""
    messages = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # whatever a library prints goes to the log
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # the log then shows where a late job was
    lines: queue.Queue[str] = queue.Queue()

    def listen() -> None:
        for line in os.fdopen(os.dup(0), encoding="utf-8"):
            lines.put(line)
        os.killpg(0, signal.SIGKILL)  # the runner has gone, and nobody else would free the device

    def send(message: Any) -> None:
        print(json.dumps(message), file=messages, flush=True)

    def turn() -> None:
        send("ready")
        lines.get()

    threading.Thread(target=listen, daemon=True).start()
    function, keywords, setup = json.loads(lines.get())
    for record in pkgutil.resolve_name(function)(Setup(**setup), turn, **keywords):
        send(record)
    sys.stdout.flush()
    send("done")


if __name__ == "__main__":
    main()
