"""This module defines a job, and what a job is told about the run.

A job's function takes a `Setup`, a `Turn` and its own keywords, and yields records. It first
compiles what it needs, while other jobs do the same. Before it times anything or fills the memory,
it calls the `Turn`, which returns when it has the device to itself.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from support.model_configs import LLAMA_1B, LLAMA_8B, llama

#: A record has a "name" and a "status": "passed", "timed", "wrong", "failed" or "not run".
Record = dict[str, Any]
Turn = Callable[[], None]

K = 4  # the drafts in a round, unless a job says otherwise
_TINY = {"vocab_size": 300, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}


@dataclasses.dataclass(frozen=True)
class Job:
    """A `Job` is the work of one process.

    Attributes:
        name: Its stage, a slash and its own name.
        function: Where its function is, as "module:name".
        keywords: That function's own arguments, which JSON must be able to hold.
        seconds: Its deadline before its turn, and again once its turn has begun.
    """

    name: str
    function: str
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)
    seconds: float = 120

    @property
    def stage(self) -> str:
        """Returns the name of the job's stage."""
        return self.name.partition("/")[0]


@dataclasses.dataclass(frozen=True)
class Setup:
    """A `Setup` holds the command's options, and what the first job found out about the machine.

    Attributes:
        files: The folder for what is kept beside the report.
        work: The folder for compiled programs.
    """

    files: str
    work: str
    tiny: bool = False
    kernels: list[str] = dataclasses.field(default_factory=list)
    backend: str = "auto"
    quantize: str | None = None
    machine: Record = dataclasses.field(default_factory=dict)

    @property
    def model_backend(self) -> str:
        """Returns the models' back end. On a CPU, XLA stands in for the device's own."""
        is_cpu = self.machine["platform"] == "cpu"
        return "xla" if is_cpu and self.backend == "auto" else self.backend

    def config(self, role: str) -> dict[str, Any]:
        """Returns the config of the "target" or of the "draft"."""
        if self.tiny:
            return llama(1 if role == "draft" else 2, 128, 64, tied=role == "draft", **_TINY)
        return LLAMA_1B if role == "draft" else LLAMA_8B

    def context(self, batch: int) -> int:
        """Returns the tokens before the timed ones: fewer where the cache would not fit."""
        return 8 if self.tiny else 1000 if batch <= 64 else 240
