"""Measures commands, and prints the results as Markdown tables."""

import os
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from network import NO_STDIO, ROOT

BINARY = os.environ.get("AMQPSCOPE", str(ROOT / "target/release/amqpscope"))

Command = list[str | Path]


@dataclass
class Measurement:
    seconds: float
    peak_megabytes: float

    def format_time(self) -> str:
        return format_seconds(self.seconds)

    def format_memory(self) -> str:
        return f"{self.peak_megabytes:.0f} MB"


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.1f} ms"


def time_command(command: Command) -> float:
    """Returns the wall time of one run, in seconds. Exit code 1 is a result of `check` and `diff`, not an error."""
    start_time = time.perf_counter()
    exit_code = subprocess.run(command, **NO_STDIO).returncode
    elapsed_seconds = time.perf_counter() - start_time
    assert exit_code in (0, 1), f"{command} exited with code {exit_code}"
    return elapsed_seconds


def measure_peak_megabytes(command: Command) -> float:
    """Uses GNU time, because `getrusage` would attribute this interpreter's memory to the forked child."""
    result = subprocess.run(["time", "-f", "%M", *command], **{**NO_STDIO, "stderr": subprocess.PIPE}, text=True)
    return int(result.stderr.split()[-1]) / 1000


def measure_command(command: Command, run_count: int = 7) -> Measurement:
    """Returns the peak resident memory of a first run, which warms the cache, and the median of `run_count` more."""
    peak_megabytes = measure_peak_megabytes(command)
    return Measurement(statistics.median(time_command(command) for _ in range(run_count)), peak_megabytes)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")
