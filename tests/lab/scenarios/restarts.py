"""Restarts of the broker under several clients that recover in different ways."""

import threading
import time
from contextlib import suppress

from pika.exceptions import AMQPError

from recorder import register_scenario, run_rabbitmqctl
from scenarios.support import PIKA, create_connection, fill_queue, open_connection, publish_messages, start_consumer

RESTART_COUNT = 3
RETRY_INTERVAL_SECONDS = 1
UPTIME_SECONDS = 8


def hold_deliveries(connection, _):
    """Consumes from `invoices` with a prefetch of 3 on every connection, and acks nothing."""
    start_consumer(connection, "invoices", prefetch=3)


def subscribe_once(connection, connection_index):
    """Consumes from `emails` on the first connection only."""
    if connection_index == 0:
        start_consumer(connection, "emails")


def publish_message(connection, _):
    """Publishes one message in confirm mode."""
    channel = connection.channel()
    channel.confirm_delivery()
    publish_messages(channel, "audit")


def run_client(name, set_up, max_connections, stop_event):
    """Calls `set_up` on each of up to `max_connections` consecutive connections, until `stop_event` is set."""
    connection_index = 0
    while connection_index < max_connections and not stop_event.is_set():
        with suppress(AMQPError):
            connection = create_connection(name)
            connection_index += 1
            set_up(connection, connection_index - 1)
            while not stop_event.is_set():
                connection.process_data_events(0.1)
            connection.close()
        stop_event.wait(RETRY_INTERVAL_SECONDS)


def run_clients_during(disrupt):
    """Runs the clients of `node_restarts` for as long as `disrupt` takes."""
    with open_connection("setup") as connection:
        for queue, count in ("invoices", 3), ("emails", 0), ("audit", 0), ("reports", 0):
            fill_queue(connection, queue, count)
    stop_event = threading.Event()
    clients = [
        ("billing", hold_deliveries, RESTART_COUNT + 1),
        ("mailer", subscribe_once, RESTART_COUNT + 1),
        ("api", publish_message, RESTART_COUNT + 1),
        ("reporter", lambda connection, _: start_consumer(connection, "reports"), 1),
    ]
    threads = [threading.Thread(target=run_client, args=(*client, stop_event)) for client in clients]
    for thread in threads:
        thread.start()
    try:
        time.sleep(1)
        disrupt()
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()


@register_scenario(PIKA, group="clients", must=["connection-error", "connection-refused"])
def node_restarts():
    """The node is stopped and started three times. `billing` holds three deliveries and subscribes again, `mailer`
    reconnects without subscribing, `api` only publishes, and `reporter` does not reconnect."""

    def restart_node():
        for _ in range(RESTART_COUNT):
            run_rabbitmqctl("stop_app")
            run_rabbitmqctl("start_app")
            time.sleep(UPTIME_SECONDS)

    run_clients_during(restart_node)
