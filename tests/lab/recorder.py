"""Records scenarios against the lab broker, and writes the expected results next to each capture.

The contents of NAME.json are independent of amqpscope: the scenario declares the expected findings,
the broker supplies the error texts, and tshark counts the frames.
"""

import json
import os
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

PASSWORD = "correct-horse-battery"
URL = f"amqp://app:{PASSWORD}@127.0.0.1:5672/"
# Maps an AMQP 0-9-1 class id to the class name and the method names by method id.
# fmt: off
CLASSES = {
    10: ("connection", {10: "start", 11: "start-ok", 20: "secure", 21: "secure-ok", 30: "tune", 31: "tune-ok",
                        40: "open", 41: "open-ok", 50: "close", 51: "close-ok", 60: "blocked", 61: "unblocked",
                        70: "update-secret", 71: "update-secret-ok"}),
    20: ("channel", {10: "open", 11: "open-ok", 20: "flow", 21: "flow-ok", 40: "close", 41: "close-ok"}),
    30: ("access", {10: "request", 11: "request-ok"}),
    40: ("exchange", {10: "declare", 11: "declare-ok", 20: "delete", 21: "delete-ok", 30: "bind", 31: "bind-ok",
                      40: "unbind", 51: "unbind-ok"}),
    50: ("queue", {10: "declare", 11: "declare-ok", 20: "bind", 21: "bind-ok", 30: "purge", 31: "purge-ok",
                   40: "delete", 41: "delete-ok", 50: "unbind", 51: "unbind-ok"}),
    60: ("basic", {10: "qos", 11: "qos-ok", 20: "consume", 21: "consume-ok", 30: "cancel", 31: "cancel-ok",
                   40: "publish", 50: "return", 60: "deliver", 70: "get", 71: "get-ok", 72: "get-empty", 80: "ack",
                   90: "reject", 100: "recover-async", 110: "recover", 111: "recover-ok", 120: "nack"}),
    85: ("confirm", {10: "select", 11: "select-ok"}),
    90: ("tx", {10: "select", 11: "select-ok", 20: "commit", 21: "commit-ok", 30: "rollback", 31: "rollback-ok"}),
}
# fmt: on
FRAME_TYPES = {"1": "method", "2": "header", "3": "body", "8": "heartbeat"}
# Maps an AMQP 1.0 descriptor code to the performative name.
PERFORMATIVES = dict(enumerate("open begin attach flow transfer disposition detach end close".split(), 16))
REPLY_SUCCESS = 200
SOCKET_CLOSE_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class CaptureConfig:
    """The tcpdump settings of a scenario."""

    interface: str = "lo"
    namespace: str | None = None
    # Runs tcpdump in a namespace that has no name.
    command_prefix: tuple[str, ...] = ()
    capture_filter: str = "tcp port 5672 or tcp port 5671"
    # 2048 bytes cover a complete packet at an MTU of 1500. A larger value reduces the kernel ring's slot count.
    snaplen: int = 2048
    # The display filter for counting frames. It must select one copy of each packet.
    count_filter: str = "amqp"


@dataclass
class Scenario:
    """A function that generates traffic, and the expected results for its capture."""

    run: Callable[[], None]
    # The name and version of the client library.
    client: str
    # The directory under fixtures/.
    group: str = "amqp091"
    # The required RabbitMQ version, or None for any version.
    broker_version: str | None = None
    # The ids of the rules that must be reported. `must`, `may` and `never` are the keys in NAME.json.
    must: list[str] = field(default_factory=list)
    # The ids of additional errors and warnings that are allowed.
    may: list[str] = field(default_factory=list)
    # The ids of the notes that must not be reported; "*" matches every finding.
    never: list[str] = field(default_factory=list)
    # The frame that causes the fault: a method name and an index into the frames with that method.
    fault_frame: tuple[str, int] | None = None
    # Whether NAME.json includes tshark's frame and method counts.
    count_frames: bool = True
    # Display filters that must each match a packet, to verify that the capture has the intended content.
    required_filters: list[str] = field(default_factory=list)
    # Creates a context manager that is entered before the capture starts and exited after it stops.
    setup: Callable[[], AbstractContextManager] = nullcontext
    capture_config: CaptureConfig = CaptureConfig()
    # Whether the scenario terminates the broker, and must therefore be recorded last.
    kills_broker: bool = False


@dataclass
class CaptureSummary:
    """The contents of a capture according to tshark."""

    # The number of AMQP 0-9-1 frames by frame type.
    frame_counts: Counter
    # The name and packet number of every method or performative, in capture order.
    methods: list[tuple[str, int]]
    # The distinct error texts, in order of first occurrence.
    error_texts: list[str]


SCENARIOS: dict[str, Scenario] = {}


def register_scenario(client: str, **options):
    """Returns a decorator that registers a function as a `Scenario` with the fields in `options`.

    The function's name determines the fixture's file name, and its docstring becomes `about` in NAME.json.
    """

    def register_function(function):
        SCENARIOS[function.__name__.replace("_", "-")] = Scenario(function, client, **options)
        return function

    return register_function


def run_command(*command, **options) -> str:
    """Runs `command` and returns its stripped stdout. Raises CalledProcessError on a nonzero exit code."""
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


def run_broker_script(*arguments: str) -> str:
    return run_command(Path(__file__).with_name("broker"), os.environ["LAB_STATE"], *arguments)


def run_rabbitmqctl(*arguments: str) -> str:
    return run_broker_script("ctl", *arguments)


@cache
def get_broker_version() -> str:
    return run_rabbitmqctl("eval", "rabbit_misc:version().").strip('"')


@cache
def get_broker_pid() -> int:
    return int(run_rabbitmqctl("eval", "os:getpid().").strip('"'))


def get_namespace_prefix(namespace: str | None) -> list[str]:
    """Returns the arguments that run a command in `namespace`, or none for the current network namespace."""
    return ["ip", "netns", "exec", namespace] if namespace else []


def require_namespace() -> None:
    """Exits unless this process runs in a named network namespace."""
    if not run_command("ip", "netns", "identify"):
        raise SystemExit("this scenario changes links or packet filters: run it under `ip netns exec`")


def run_tshark(capture_path: Path, display_filter: str, fields: list[str]) -> list[str]:
    """Returns a tab-separated row of `fields` for each matching packet. Decrypts TLS if NAME.keys exists."""
    command = ["tshark", "-r", capture_path, "-Y", display_filter, "-T", "fields", "-E", "aggregator=|"]
    command += ["-o", "tcp.reassemble_out_of_order:TRUE"]
    key_log_path = capture_path.with_suffix(".keys")
    if key_log_path.exists():
        command += ["-o", f"tls.keylog_file:{key_log_path}", "-d", "tls.port==5671,amqp"]
    command += [argument for name in fields for argument in ("-e", name)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()


def summarize_capture(capture_path: Path, count_filter: str) -> CaptureSummary:
    """Summarizes the packets that match the display filter `count_filter`."""
    fields = ["frame.number", "amqp.type", "amqp.method.class", "amqp.method.method", "amqp.performative"]
    fields += ["amqp.method.arguments.reply_text", "amqp.method.arguments.reply_code"]
    frame_counts = Counter()
    methods = []
    error_texts = []
    for row in run_tshark(capture_path, count_filter, fields):
        (packet_number,), frame_types, class_ids, method_ids, performatives, reply_texts, reply_codes = (
            cell.split("|") if cell else [] for cell in row.split("\t")
        )
        # AMQP 1.0 assigns different numbers to its frame types.
        if "amqp10" not in capture_path.name:
            frame_counts.update(FRAME_TYPES[frame_type] for frame_type in frame_types)
        for class_id, method_id in zip(class_ids, method_ids, strict=False):
            class_name, method_names = CLASSES[int(class_id)]
            methods.append((f"{class_name}.{method_names[int(method_id)]}", int(packet_number)))
        methods += [(PERFORMATIVES[int(code)], int(packet_number)) for code in performatives]
        error_texts += [text for text, code in zip(reply_texts, reply_codes, strict=False) if int(code) > REPLY_SUCCESS]
    amqp10_error_filter = "amqp.error.description && tcp.srcport in {5671, 5672}"
    error_texts += run_tshark(capture_path, amqp10_error_filter, ["amqp.error.description"])
    return CaptureSummary(frame_counts, methods, list(dict.fromkeys(error_texts)))


def wait_for_sockets_to_close() -> None:
    """Waits for the previous scenario's sockets to close, so that the next capture has none of their packets."""
    deadline = time.monotonic() + SOCKET_CLOSE_TIMEOUT_SECONDS
    while run_command("ss", "-Htn", "( sport = :5672 or dport = :5672 )") and time.monotonic() < deadline:
        time.sleep(0.2)


@contextmanager
def capture_packets(capture_path: Path, config: CaptureConfig):
    """Runs tcpdump for the duration of the `with` block, and asserts that the kernel dropped no packets."""
    command = [*get_namespace_prefix(config.namespace), *config.command_prefix, "tcpdump", "-i", config.interface]
    command += ["-Z", "root", "-B", "262144", "-s", str(config.snaplen), "--immediate-mode"]
    command += ["-w", capture_path, config.capture_filter]
    tcpdump = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while "listening on" not in (line := tcpdump.stderr.readline()):
        assert line, f"tcpdump exited before it started capturing on {config.interface}"
    try:
        yield
    finally:
        time.sleep(0.5)
        tcpdump.send_signal(signal.SIGINT)
        _, statistics = tcpdump.communicate()
    assert "\n0 packets dropped by kernel" in statistics, statistics


def record_scenario(name: str, output_directory: Path) -> None:
    """Runs the scenario `name` and writes NAME.pcap and, except in the group `load`, NAME.json."""
    scenario = SCENARIOS[name]
    # The version is queried first because a scenario may kill the broker.
    broker_version = get_broker_version()
    capture_path = output_directory / f"{name}.pcap"
    key_log_path = capture_path.with_suffix(".keys")
    os.environ["LAB_KEYLOG"] = str(key_log_path)
    key_log_path.unlink(missing_ok=True)
    wait_for_sockets_to_close()
    with scenario.setup(), capture_packets(capture_path, scenario.capture_config):
        scenario.run()
    capture_size = capture_path.stat().st_size
    if scenario.group == "load":
        print(f"{name}: {capture_size} bytes", flush=True)
        return

    for display_filter in scenario.required_filters:
        matching_packets = run_tshark(capture_path, display_filter, ["frame.number"])
        assert matching_packets, f"no packet in {capture_path} matches the required filter {display_filter!r}"
    summary = summarize_capture(capture_path, scenario.capture_config.count_filter)
    expected = {
        "about": " ".join(scenario.run.__doc__.split()),
        "client": scenario.client,
        "broker": broker_version,
        "must": scenario.must,
        "may": scenario.may,
        "never": scenario.never,
        "broker_said": summary.error_texts,
    }
    if scenario.fault_frame:
        fault_method, index = scenario.fault_frame
        expected["packet"] = [packet for method, packet in summary.methods if method == fault_method][index]
    if scenario.count_frames:
        expected["frames"] = dict(summary.frame_counts)
        expected["methods"] = dict(sorted(Counter(method for method, _ in summary.methods).items()))
    capture_path.with_suffix(".json").write_text(json.dumps(expected, indent=1) + "\n")
    print(f"{name}: {capture_size} bytes, {len(summary.methods)} methods {summary.error_texts or ''}", flush=True)
