"""Network namespaces, and a RabbitMQ node inside one."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NO_STDIO = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@contextmanager
def create_namespace(label: str) -> Iterator[list[str]]:
    """Yields the command prefix that runs a program in a new namespace. Its last word is the namespace's name."""
    name = f"bench-{label}-{os.getpid()}"
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        prefix = ["ip", "netns", "exec", name]
        subprocess.run([*prefix, "ip", "link", "set", "lo", "up", "mtu", "1500"], check=True)
        subprocess.run([*prefix, "ethtool", "-K", "lo", "tso", "off", "gso", "off"], check=True, **NO_STDIO)
        yield prefix
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


@contextmanager
def start_broker() -> Iterator[list[str]]:
    """Starts RabbitMQ in a new namespace, and yields the command prefix of that namespace."""
    script = ROOT / "tests/lab/broker"
    with create_namespace("broker") as prefix, tempfile.TemporaryDirectory() as state_directory:
        os.environ["LAB_STATE"] = state_directory
        server = subprocess.Popen([*prefix, script, state_directory], start_new_session=True, **NO_STDIO)
        try:
            while subprocess.run([*prefix, script, state_directory, "ctl", "await_startup"], **NO_STDIO).returncode:
                assert server.poll() is None, "the broker exited during startup; check that rabbitmq-server is on PATH"
            yield prefix
        finally:
            os.killpg(server.pid, signal.SIGTERM)
            server.wait()
            subprocess.run([*prefix, "epmd", "-kill"], **NO_STDIO)
