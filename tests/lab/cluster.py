"""Runs a RabbitMQ cluster on a private network, with a network namespace for each host.

usage: cluster.py NODE_COUNT COMMAND...

COMMAND runs on the host `client`, whose interface is eth0. The nodes are `rabbit1`, `rabbit2` and so on. They have the
management plugin, the user `app`, and otherwise default settings, so each announces its own `cluster_name`.
"""

import base64
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

from recorder import PASSWORD, run_command

SUBNET_PREFIX = "10.77.0."
STARTUP_TIMEOUT_SECONDS = 600
# This variable is set in the process that runs inside the private namespaces.
STATE_VARIABLE = "LAB_CLUSTER_STATE"


def enter_private_namespaces() -> Path:
    """Runs this program again in new network, mount and PID namespaces, and returns its state directory there.

    The outer process exits with the inner one's code. The end of the PID namespace kills every process that is left.
    """
    if STATE_VARIABLE in os.environ:
        return Path(os.environ[STATE_VARIABLE])
    command = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command += [] if os.geteuid() == 0 else ["--map-root-user"]
    with tempfile.TemporaryDirectory() as state_directory:
        environment = os.environ | {STATE_VARIABLE: state_directory}
        sys.exit(subprocess.run([*command, sys.executable, *sys.argv], env=environment).returncode)


def wait_until(condition: Callable[[], object], description: str) -> None:
    """Polls `condition` until it is true. An OSError, such as a refused connection, counts as false."""
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            if condition():
                return
        except OSError:
            pass
        time.sleep(0.5)
    sys.exit(f"timed out after {STARTUP_TIMEOUT_SECONDS} s while waiting for {description}")


def call_management_api(host_name: str, path: str, body: dict | None = None, user: str = "app"):
    """Sends a GET, or a PUT of `body`, to /api/`path`. Returns the parsed response, or None if it is empty."""
    credentials = base64.b64encode(f"{user}:{PASSWORD}".encode()).decode()
    request = urllib.request.Request(
        f"http://{host_name}:15672/api/{path}",
        data=None if body is None else json.dumps(body).encode(),
        headers={"Authorization": f"Basic {credentials}", "Content-Type": "application/json"},
        method="GET" if body is None else "PUT",
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
        return json.loads(response.read() or "null")


class Network:
    """A bridge and a private /etc/hosts. It must be created after `enter_private_namespaces`."""

    def __init__(self, state_directory: Path):
        self.state_directory = state_directory
        self.hosts_file = state_directory / "hosts"
        self.hosts_file.write_text("127.0.0.1 localhost\n")
        self.host_count = 0
        run_command("mount", "--bind", self.hosts_file, "/etc/hosts")
        run_command("ip", "link", "add", "bridge0", "up", "type", "bridge")
        run_command("ip", "address", "add", f"{SUBNET_PREFIX}254/24", "dev", "bridge0")

    def create_host(self, name: str) -> list[str]:
        """Connects a new host to the bridge, and returns the command prefix that runs a program on it."""
        self.host_count += 1
        address = f"{SUBNET_PREFIX}{self.host_count}"
        script = 'hostname "$0" && echo && exec sleep infinity'
        holder = subprocess.Popen(["unshare", "--net", "--uts", "sh", "-c", script, name], stdout=subprocess.PIPE)
        assert holder.stdout.readline(), f"cannot create the namespaces of host {name}"
        prefix = ["nsenter", "--target", str(holder.pid), "--net", "--uts"]
        link = f"veth{self.host_count}"
        run_command("ip", "link", "add", link, "type", "veth", "peer", "name", "eth0", "netns", str(holder.pid))
        run_command("ip", "link", "set", link, "up", "master", "bridge0")
        run_command(*prefix, "ip", "address", "add", f"{address}/24", "dev", "eth0")
        for interface in "lo", "eth0":
            run_command(*prefix, "ip", "link", "set", interface, "up")
        with self.hosts_file.open("a") as hosts:
            print(address, name, file=hosts)
        return prefix


class Node:
    """A running RabbitMQ node. Its `process` leads a process group."""

    def __init__(self, network: Network, name: str, cluster_members: list[str]):
        self.name = name
        self.prefix = network.create_host(name)
        directory = network.state_directory / name
        directory.mkdir()
        settings = {"default_user": "app", "default_pass": PASSWORD}
        settings["cluster_formation.peer_discovery_backend"] = "classic_config"
        for number, member in enumerate(cluster_members, 1):
            settings[f"cluster_formation.classic_config.nodes.{number}"] = f"rabbit@{member}"
        (directory / "rabbitmq.conf").write_text("".join(f"{key} = {value}\n" for key, value in settings.items()))
        (directory / "plugins").write_text("[rabbitmq_management].\n")
        self.environment = os.environ | {
            "HOME": str(directory),
            "RABBITMQ_NODENAME": f"rabbit@{name}",
            "RABBITMQ_MNESIA_BASE": str(directory / "data"),
            "RABBITMQ_LOG_BASE": str(directory / "log"),
            "RABBITMQ_CONFIG_FILE": str(directory / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(directory / "plugins"),
            "RABBITMQ_CTL_ERL_ARGS": "-setcookie lab",
            # One scheduler without busy waiting lets several nodes share a small machine.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-setcookie lab +S 1 +sbwt none +sbwtdcpu none +sbwtdio none",
        }
        self.log_path = directory / "output"
        with self.log_path.open("w") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
            self.process = subprocess.Popen([*self.prefix, "rabbitmq-server"], env=self.environment, **options)

    def is_ready(self) -> bool:
        log = self.log_path.read_text()
        assert self.process.poll() is None, f"node {self.name} exited:\n{log}"
        return "completed with" in log

    def run_rabbitmqctl(self, *arguments: str) -> str:
        return run_command(*self.prefix, "rabbitmqctl", *arguments, env=self.environment)


def start_cluster(network: Network, node_count: int) -> list[Node]:
    """Starts the nodes, and returns them when they have formed one cluster."""
    names = [f"rabbit{number}" for number in range(1, node_count + 1)]
    nodes = [Node(network, name, names) for name in names]
    wait_until(lambda: all(node.is_ready() for node in nodes), "the nodes to start")
    wait_until(lambda: len(call_management_api(names[0], "nodes")) == node_count, "the nodes to form a cluster")
    return nodes


def main() -> None:
    if len(sys.argv) < 3 or not sys.argv[1].isdigit():
        sys.exit(__doc__)
    network = Network(enter_private_namespaces())
    start_cluster(network, int(sys.argv[1]))
    sys.exit(subprocess.run([*network.create_host("client"), *sys.argv[2:]]).returncode)


if __name__ == "__main__":
    main()
