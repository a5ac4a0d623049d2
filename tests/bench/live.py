"""The benchmarks of live capture: packet loss in a burst, and memory over twenty minutes."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from inputs import get_recorded_load
from measurement import BINARY, print_header, print_row
from network import NO_STDIO, ROOT, create_namespace, start_broker

SOAK_MINUTES = 20


@dataclass
class CaptureResult:
    """Yielded by a listener, which sets `packet_count` when it stops."""

    packet_count: int = 0


@contextmanager
def run_listener(command: list[str], parse_packet_count: Callable[[str], int]) -> Iterator[CaptureResult]:
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.stdout and "listening" in process.stdout.readline(), f"{command} did not start listening"
    result = CaptureResult()
    try:
        yield result
    finally:
        process.send_signal(signal.SIGINT)
        output = process.communicate()[0]
    result.packet_count = parse_packet_count(output)


def run_tcpdump(prefix: list[str]) -> AbstractContextManager[CaptureResult]:
    command = [*prefix, "tcpdump", "-Z", "root", "-i", "in", "-B", "65536", "-w", "/dev/null"]
    return run_listener(command, lambda output: int(re.findall(r"(\d+) packets captured", output)[0]))


def run_report(prefix: list[str]) -> AbstractContextManager[CaptureResult]:
    command = [*prefix, BINARY, "report", "--json", "-i", "in"]
    return run_listener(command, lambda output: json.loads(output)["capture"]["packets"])


@contextmanager
def run_ui(prefix: list[str], saves_packets: bool = False) -> Iterator[CaptureResult]:
    """Runs the UI in tmux, and reads the packet count from its status line."""
    tmux = ["tmux", "-L", f"bench-{os.getpid()}"]
    result = CaptureResult()
    with tempfile.TemporaryDirectory() as output_directory:
        command = [*prefix, BINARY, "-i", "in", *(["-w", f"{output_directory}/saved.pcap"] if saves_packets else [])]
        subprocess.run([*tmux, "new", "-d", "-x", "200", "-y", "60", *command])
        time.sleep(1)
        try:
            yield result
            screen = subprocess.run([*tmux, "capture-pane", "-p"], check=True, capture_output=True, text=True).stdout
            result.packet_count = int(re.findall(r"([\d,]+) packets · history", screen)[0].replace(",", ""))
        finally:
            subprocess.run([*tmux, "send-keys", "q"], check=True)
            while subprocess.run([*tmux, "has-session"], **NO_STDIO).returncode == 0:
                time.sleep(0.1)


def benchmark_replay() -> None:
    """Replays each load at top speed over a veth pair between two namespaces, to each listener in turn."""
    print_header("Load", "Listener", "Packets a second", "Sent", "Lost")
    listeners = {
        "tcpdump": run_tcpdump,
        "`report`": run_report,
        "the UI": run_ui,
        "the UI, with `-w`": partial(run_ui, saves_packets=True),
    }
    with create_namespace("from") as sender, create_namespace("to") as receiver:
        subprocess.run([*sender, "ip", "link", "add", "out", "type", "veth", "peer", "in", "netns", receiver[-1]])
        for prefix, interface in (sender, "out"), (receiver, "in"):
            subprocess.run([*prefix, "sysctl", "-qw", f"net.ipv6.conf.{interface}.disable_ipv6=1"], check=True)
            subprocess.run([*prefix, "ip", "link", "set", interface, "up"], check=True)
        for load_name in "small", "chatty", "large":
            command = [*sender, "tcpreplay", "-K", "--topspeed", "-i", "out", get_recorded_load(load_name)]
            for description, start_listener in listeners.items():
                with start_listener(receiver) as result:
                    summary = subprocess.run(command, check=True, capture_output=True, text=True).stdout
                    time.sleep(2)
                sent_count = int(re.findall(r"(\d+) packets \(", summary)[0])
                rate = float(re.findall(r"([\d.]+) pps", summary)[0])
                print_row(
                    load_name, description, f"{rate:,.0f}", f"{sent_count:,}", f"{sent_count - result.packet_count:,}"
                )


def benchmark_soak() -> None:
    """Runs loads against a real broker, and prints the analyzer's resident memory every two minutes."""
    print_header("Minute", "Resident memory")
    with start_broker() as prefix, tempfile.TemporaryDirectory() as output_directory:
        load_command = [*prefix, ROOT / "tests/lab/record", output_directory, "load-chatty", "load-wide", "load-small"]
        analyzer_command = [*prefix, BINARY, "report", "--json", "-i", "lo", "--port", "5672"]
        analyzer = subprocess.Popen(analyzer_command, stdout=subprocess.PIPE)
        start_time = time.monotonic()
        next_sample_minute = 0
        while (minutes := (time.monotonic() - start_time) / 60) < SOAK_MINUTES:
            subprocess.run(load_command, env={**os.environ, "SCALE": "0.05"}, **NO_STDIO)
            if minutes >= next_sample_minute:
                kilobytes = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{analyzer.pid}/status").read_text())[0]
                print_row(f"{(time.monotonic() - start_time) / 60:.0f}", f"{int(kilobytes) / 1000:.0f} MB")
                next_sample_minute += 2
            time.sleep(5)
        analyzer.send_signal(signal.SIGINT)
        capture = json.loads(analyzer.communicate()[0])["capture"]
    print(", ".join(f"{capture[key]:,} {key}" for key in ("packets", "dropped_packets", "connections", "messages")))
