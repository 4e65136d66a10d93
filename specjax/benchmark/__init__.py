"""Methods timed against plain decoding on the same engine, by Spec-Bench's protocol."""

from specjax.benchmark.api import bench
from specjax.benchmark.machine import hardware
from specjax.benchmark.questions import Question, read_questions
from specjax.benchmark.records import Sample, Setting
from specjax.benchmark.result import Benchmark
from specjax.benchmark.scoring import Answer
from specjax.benchmark.summary import Interval, Row

__all__ = [
    "Answer",
    "Benchmark",
    "Interval",
    "Question",
    "Row",
    "Sample",
    "Setting",
    "bench",
    "hardware",
    "read_questions",
]
