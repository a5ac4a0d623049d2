"""Refused connections, missed heartbeats and lost connections."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager

from recorder import URL, CaptureConfig, get_broker_pid, require_namespace, run_broker_script, run_rabbitmqctl
from scenarios.programs import (
    AMQPLIB,
    BUNNY,
    GO,
    JAVA,
    PHP,
    PY_AMQP,
    V3_10,
    V3_13,
    V4_1,
    V4_2,
    WRONG_PASSWORD_URL,
    register_client_scenario,
)


@contextmanager
def suspend_broker():
    """Stops the broker's process for the duration of the `with` block. The kernel still acknowledges TCP segments."""
    os.kill(get_broker_pid(), signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(get_broker_pid(), signal.SIGCONT)


@contextmanager
def drop_packets():
    """Drops all AMQP packets as observed on the client's host: only the client's packets are captured."""
    require_namespace()
    rules = """table ip black_hole {
        chain to_broker { type filter hook input priority 0; tcp dport 5672 drop; }
        chain from_broker { type filter hook output priority 0; tcp sport 5672 drop; }
    }"""
    subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)
    try:
        yield
    finally:
        subprocess.run(["nft", "delete", "table", "ip", "black_hole"], check=True)


@contextmanager
def enable_management_plugin():
    run_broker_script("plugins", "enable", "rabbitmq_management")
    try:
        yield
    finally:
        run_broker_script("plugins", "disable", "rabbitmq_management")


@register_client_scenario(AMQPLIB, V4_2, must=["heartbeat-timeout"], may=["heartbeat-gap"])
def amqplib_heartbeat_timeout():
    """A handler blocks the event loop for 8 s under a two-second heartbeat, and the broker drops the client."""
    AMQPLIB.run("busy-loop")


@register_client_scenario(PHP, V3_10, must=["heartbeat-timeout"], may=["heartbeat-gap"])
def php_heartbeat_timeout():
    """A callback sleeps for 8 s under a two-second heartbeat, and the broker drops the client."""
    PHP.run("sleep")


@register_client_scenario(BUNNY, V3_13, must=["heartbeat-gap"])
def bunny_frozen_broker_gap():
    """The broker's process is stopped for 6.8 s under a four-second heartbeat. Its host still answers TCP, and the
    connection survives."""
    with BUNNY.start_until_ready("resume-after-idle"), suspend_broker():
        time.sleep(6.8)


@register_client_scenario(JAVA, V4_1, must=["heartbeat-timeout"], may=["heartbeat-gap"])
def java_frozen_broker_timeout():
    """The broker's process is stopped for 8 s under a two-second heartbeat. Its host still answers TCP, and the client
    gives up."""
    with JAVA.start_until_ready("wait-for-disconnect"), suspend_broker():
        time.sleep(8)


@register_client_scenario(GO, V4_2, must=["heartbeat-timeout"], may=["heartbeat-gap"])
def go_frozen_broker_timeout():
    """The broker's process is stopped for 6 s under a two-second heartbeat. This client gives up after 1.5 heartbeats,
    sooner than others."""
    with GO.start_until_ready("wait-for-disconnect"), suspend_broker():
        time.sleep(6)


@register_client_scenario(JAVA, V3_13, must=["heartbeat-gap"])
def java_black_hole():
    """The network drops every packet for 9 s under a two-second heartbeat. The client's heartbeats are retransmitted
    and never acknowledged. It gives up, but its FIN waits behind them, so no end is seen."""
    with JAVA.start_until_ready("wait-for-disconnect"):
        time.sleep(1.5)
        with drop_packets():
            time.sleep(9)


@register_client_scenario(JAVA, V4_2, must=["connection-error"], fault_frame=("connection.close", 0))
def java_forced_close():
    """An operator closes the connection of a consumer that holds a delivery."""
    with JAVA.start_until_ready("wait-for-disconnect"):
        run_rabbitmqctl("close_all_connections", "maintenance window")


@register_client_scenario(GO, V3_10, must=["abrupt-close"], kills_broker=True)
def go_broker_killed():
    """The broker is killed under a consumer that holds a delivery."""
    with GO.start_until_ready("wait-for-disconnect"):
        time.sleep(1.3)
        os.kill(get_broker_pid(), signal.SIGKILL)


@register_client_scenario(GO, V4_2, must=["auth-failed"])
def go_auth_failed_no_close():
    """A wrong password from a client that does not announce authentication_failure_close: the broker drops it with no
    close frame."""
    GO.run("login", url=WRONG_PASSWORD_URL)


@register_client_scenario(AMQPLIB, V3_10, must=["auth-failed"])
def amqplib_auth_failed():
    """A wrong password from a client that announces authentication_failure_close."""
    AMQPLIB.run("login", url=WRONG_PASSWORD_URL)


@register_client_scenario(PY_AMQP, V3_13, must=["auth-failed"])
def py_amqp_auth_failed_amqplain():
    """A wrong password, sent by the AMQPLAIN mechanism."""
    PY_AMQP.run("amqplain-login", url=WRONG_PASSWORD_URL)


@register_client_scenario(
    AMQPLIB,
    V3_13,
    must=["wrong-protocol"],
    count_frames=False,
    setup=enable_management_plugin,
    capture_config=CaptureConfig(capture_filter="tcp port 15672"),
)
def amqplib_to_http_port():
    """The client is pointed at the management port, which hangs up without an answer."""
    AMQPLIB.run("login", url=URL.replace("5672", "15672"))
