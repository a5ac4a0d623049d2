"""The input files of the benchmark. Each is created on first use and cached in $BENCH_DIR."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import workloads
from capture_writer import CaptureWriter, copy_with_loss
from network import ROOT, start_broker

INPUT_DIRECTORY = Path(os.environ.get("BENCH_DIR", ROOT / "target/bench"))
TINY_CAPTURE = ROOT / "fixtures/amqp091/double-ack.pcap"
LOAD_NAMES = ["small", "chatty", "large", "wide", "deep"]

Workload = Callable[[CaptureWriter, int], None]

# Each table has a description, a workload and its size.
SCALING_WORKLOADS: list[tuple[str, Workload, int]] = [
    ("messages", workloads.write_steady_flow, 2_000_000),
    ("distinct routing keys", workloads.write_distinct_keys, 1_000_000),
    ("unsettled tags, acked at random", workloads.write_unsettled_tags, 1_000_000),
    ("copies pending in a second queue", workloads.write_pending_copies, 1_000_000),
    ("connections open at once", workloads.write_concurrent_connections, 50_000),
]
TRAFFIC_PATTERNS: list[tuple[str, Workload, int]] = [
    ("a connection for each message", workloads.write_connection_churn, 30_000),
    ("a channel for each message", workloads.write_channel_churn, 100_000),
    ("messages over 10,000 queues", workloads.write_many_queues, 150_000),
    ("messages that fan out to 100 queues", workloads.write_fan_out, 3_000),
    ("messages to a fast and a slow subscriber", workloads.write_slow_subscriber, 200_000),
    ("requeues of ten messages", workloads.write_requeue_loop, 300_000),
    ("polls of an empty queue", workloads.write_polling, 300_000),
    ("remote calls", workloads.write_rpc_calls, 60_000),
    ("returned messages", workloads.write_returned_messages, 150_000),
    ("dead letters", workloads.write_dead_letters, 100_000),
]


def get_recorded_load(name: str) -> Path:
    """Returns the capture of scenario `load-NAME`. If it is missing, all loads are recorded from a real broker."""
    path = INPUT_DIRECTORY / f"load-{name}.pcap"
    if not path.exists():
        with start_broker() as prefix:
            subprocess.run([*prefix, ROOT / "tests/lab/record", INPUT_DIRECTORY, "load"], check=True, stdout=sys.stderr)
    return path


def get_cached_file(file_name: str, write_file: Callable[[Path], object]) -> Path:
    """Calls `write_file` with a temporary path, so that an interrupted run leaves no truncated input."""
    path = INPUT_DIRECTORY / file_name
    if not path.exists():
        INPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = INPUT_DIRECTORY / "temporary"
        write_file(temporary_path)
        temporary_path.rename(path)
    return path


def get_synthetic_capture(workload: Workload, size: int) -> Path:
    def write_capture(path: Path) -> None:
        with path.open("wb") as output:
            workload(CaptureWriter(output), size)

    return get_cached_file(f"{workload.__name__.removeprefix('write_')}-{size}.pcap", write_capture)


def convert_small_load(file_name: str, script: str) -> Path:
    """Runs the shell `script` with the load `small` as $1 and the output path as $2."""
    input_path = get_recorded_load("small")
    return get_cached_file(
        file_name, lambda path: subprocess.run(["sh", "-c", script, "sh", input_path, path], check=True)
    )


def list_other_inputs() -> list[tuple[str, Path]]:
    """Returns inputs in other formats and protocols. An input that needs a key log has one with the suffix `.keys`."""
    small_load = get_recorded_load("small")
    return [
        ("pcapng", convert_small_load("small.pcapng", 'editcap -F pcapng "$1" "$2"')),
        ("gzip", convert_small_load("small.pcap.gz", 'gzip -c "$1" > "$2"')),
        ("zstd", convert_small_load("small.pcap.zst", 'zstd -qc "$1" > "$2"')),
        ("1% of packets lost", get_cached_file("lossy.pcap", lambda path: copy_with_loss(small_load, path, 0.01))),
        ("99% other traffic", get_synthetic_capture(workloads.write_other_traffic, 5_000)),
        ("TLS", get_recorded_load("tls")),
        ("AMQP 1.0", get_recorded_load("amqp10")),
    ]
