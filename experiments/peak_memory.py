"""Measures a process's peak memory on a CPU, for one long prompt alone and among short ones.

python experiments/peak_memory.py
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import sys

import specjax as sj

SHORT_TOKENS, NEW_TOKENS = 30, 16


def peak_bytes(target: str, lengths: list[int]) -> int:
    """Generates from prompts of these lengths, and returns this process's peak resident bytes."""
    prompts = [[100 + i % 1000 for i in range(length)] for length in lengths]
    sj.generate(sj.load(target, progress=False), prompts, max_new_tokens=NEW_TOKENS, progress=False)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def main() -> None:
    """Prints a Markdown table of the peaks, each from a process of its own."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000, help="the long prompt's length")
    parser.add_argument("--short", type=int, default=15, help="the number of short prompts")
    arguments = parser.parse_args()

    among = [SHORT_TOKENS] * arguments.short
    among.insert(len(among) // 2, arguments.tokens)
    runs = {"The long prompt alone": [arguments.tokens], "Among short ones": among}
    print("| Prompts | Peak (MB) | Over the first |\n|---|---|---|")
    peaks, fresh = [], multiprocessing.get_context("spawn")
    for name, lengths in runs.items():
        with concurrent.futures.ProcessPoolExecutor(1, fresh) as process:
            peaks.append(process.submit(peak_bytes, arguments.target, lengths).result())
        print(f"| {name} | {peaks[-1] / 1e6:,.0f} | {peaks[-1] / peaks[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
