"""Runs the programs in clients/, and prepares the broker for them."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from recorder import URL, get_broker_pid, get_namespace_prefix, register_scenario, run_rabbitmqctl

CLIENTS_DIRECTORY = Path(__file__).parent.parent / "clients"
JAVA_CLASSPATH = ":".join(f"/usr/share/java/{name}.jar" for name in ("amqp-client", "slf4j-api", "slf4j-nop"))
GO_ENVIRONMENT = {"GO111MODULE": "off", "GOPATH": "/usr/share/gocode"}
WRONG_PASSWORD_URL = URL.replace("correct", "wrong")
V3_10 = "3.10.8"
V3_13 = "3.13.7"
V4_1 = "4.1.3"
V4_2 = "4.2.5"


@dataclass
class Client:
    """A client program. `label` identifies its library in NAME.json."""

    label: str
    command: list

    @contextmanager
    def start_process(self, *arguments, url=URL, namespace=None):
        """Runs the program concurrently with the `with` block, then waits for it and asserts exit code 0."""
        command = [*get_namespace_prefix(namespace), *self.command, *arguments]
        environment = os.environ | GO_ENVIRONMENT | {"LAB_URL": url}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, process_group=0) as process:
            try:
                yield process
                for line in process.communicate(timeout=300)[0].splitlines():
                    print(f"  {line}", flush=True)
            except BaseException:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                raise
        assert process.returncode == 0, f"{self.label} failed with exit code {process.returncode}"

    def run(self, *arguments, **options):
        """Runs the program to completion. `options` are those of `start_process`."""
        with self.start_process(*arguments, **options):
            pass

    @contextmanager
    def start_until_ready(self, mode):
        """Starts the program in `mode`, and enters the `with` block after it prints `ready`."""
        # The first call runs rabbitmqctl, which is slow. Cache the result before the time-critical block.
        get_broker_pid()
        with self.start_process(mode) as process:
            assert process.stdout.readline() == "ready\n", f"{self.label} did not print `ready` in mode {mode}"
            yield


GO = Client("amqp091-go 1.5.0", ["go", "run", CLIENTS_DIRECTORY / "amqp091.go"])
JAVA = Client("RabbitMQ Java client 5.0.0", ["java", "-cp", JAVA_CLASSPATH, CLIENTS_DIRECTORY / "Client.java"])
BUNNY = Client("Bunny 2.19.0", ["ruby", CLIENTS_DIRECTORY / "bunny.rb"])
AMQPLIB = Client("amqplib 2.4.6 (Node.js)", ["node", CLIENTS_DIRECTORY / "amqplib.js"])
PHP = Client("php-amqplib 3.5.3", ["php", "-d", "error_reporting=1", CLIENTS_DIRECTORY / "phpamqplib.php"])
AIO_PIKA = Client("aio-pika 10.2.1", [sys.executable, CLIENTS_DIRECTORY / "aiopika.py"])
PY_AMQP = Client("py-amqp 5.4.2", [sys.executable, CLIENTS_DIRECTORY / "pyamqp.py"])
KOMBU = Client("kombu 5.7.0", [sys.executable, CLIENTS_DIRECTORY / "pyamqp.py", "kombu-app"])
CELERY = Client("Celery 5.7.0", [sys.executable, CLIENTS_DIRECTORY / "celery_app.py"])
AMQP_TOOLS = Client("rabbitmq-c 0.11.0 (amqp-tools)", [CLIENTS_DIRECTORY / "amqp_tools.sh"])
RHEA = Client("rhea 3.0.5 (Node.js)", ["node", CLIENTS_DIRECTORY / "rhea.js"])
PROTON = Client("Qpid Proton 0.40.0 (Python)", [sys.executable, CLIENTS_DIRECTORY / "qpid.py"])
SERIAL_WRAPAROUND = Client("a socket", [sys.executable, CLIENTS_DIRECTORY / "serial_wraparound.py"])
RABBITMQ_AMQP = Client("rabbitmq-amqp-python-client 1.0.1", [sys.executable, CLIENTS_DIRECTORY / "rabbitmq_amqp.py"])


def register_client_scenario(
    client: Client | str, broker_version: str, *, group="clients", setup=nullcontext, **options
):
    """Like `register_scenario`, but deletes all of the broker's queues before `setup` runs."""

    @contextmanager
    def delete_queues_and_set_up():
        run_rabbitmqctl(
            "eval", '[rabbit_amqqueue:delete(Q, false, false, <<"lab">>) || Q <- rabbit_amqqueue:list()], ok.'
        )
        with setup():
            yield

    label = client if isinstance(client, str) else client.label
    return register_scenario(
        label, group=group, broker_version=broker_version, setup=delete_queues_and_set_up, **options
    )


def configure_broker(*changes: tuple[list[str], list[str] | None]):
    """Returns a scenario `setup` that runs rabbitmqctl. Each change is (apply arguments, revert arguments or None)."""

    @contextmanager
    def apply_changes():
        with ExitStack() as stack:
            for apply_arguments, revert_arguments in changes:
                run_rabbitmqctl(*apply_arguments)
                if revert_arguments:
                    stack.callback(run_rabbitmqctl, *revert_arguments)
            yield

    return apply_changes
