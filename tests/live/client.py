"""A pika client for the live tests.

usage: client.py SCENARIO [--tls] [--host HOST] [--count N] [--size BYTES]
"""

import argparse
import base64
import http.client
import json
import os
import select
import socket
import ssl

import pika
from pika.exceptions import ChannelClosedByBroker

QUEUE = "orders"


def create_connection(options, **parameters):
    if options.tls:
        # The default context writes its secrets to SSLKEYLOGFILE, if that is set.
        context = ssl.create_default_context(cafile=os.environ["LAB_STATE"] + "/cert.pem")
        parameters |= {"port": 5671, "ssl_options": pika.SSLOptions(context, "localhost")}
    credentials = pika.PlainCredentials("app", "correct-horse-battery")
    client_properties = {"connection_name": options.scenario}
    return pika.BlockingConnection(
        pika.ConnectionParameters(
            options.host, credentials=credentials, client_properties=client_properties, **parameters
        )
    )


def process_messages(connection, options):
    """Publishes, consumes and acks `options.count` messages. Returns the channel and the last delivery tag."""
    channel = connection.channel()
    channel.queue_delete(QUEUE)
    channel.queue_declare(QUEUE, durable=True)
    channel.confirm_delivery()
    for index in range(options.count):
        properties = pika.BasicProperties(delivery_mode=2, message_id=f"order-{index}")
        channel.basic_publish("", QUEUE, b"x" * options.size, properties)
    channel.basic_qos(prefetch_count=10)
    for delivery, _, _ in channel.consume(QUEUE):
        channel.basic_ack(delivery.delivery_tag)
        if delivery.delivery_tag == options.count:
            return channel, delivery.delivery_tag


def run_healthy(options):
    with create_connection(options) as connection:
        process_messages(connection, options)


def run_double_ack(options):
    with create_connection(options) as connection:
        channel, tag = process_messages(connection, options)
        try:
            channel.basic_ack(tag)
            channel.queue_declare(QUEUE, passive=True)
        except ChannelClosedByBroker:
            return
        raise SystemExit(f"the broker did not close the channel after a second ack of delivery tag {tag}")


def miss_heartbeats(options):
    """Sends no heartbeats, like a client with a blocking handler, until the broker closes the connection."""
    connection = create_connection(options, heartbeat=1)
    poller = select.poll()
    poller.register(connection._impl._transport._sock, select.POLLRDHUP)
    assert poller.poll(60_000), "the broker did not close the connection within 60 s without heartbeats"
    os._exit(0)


def declare_parcels_queue(options):
    """Recreates the queue that the AMQP 1.0 clients in tests/lab use."""
    with create_connection(options) as connection:
        channel = connection.channel()
        channel.queue_delete("parcels")
        channel.queue_declare("parcels", durable=True)


def create_monitor(options):
    """Creates the user `monitor`, which may only read the management API, and a policy for the queue `attached`."""
    password = "correct-horse-battery"
    authorization = "Basic " + base64.b64encode(f"app:{password}".encode()).decode()
    api = http.client.HTTPConnection(options.host, 15672)
    for path, body in [
        ("users/monitor", {"password": password, "tags": "monitoring"}),
        ("permissions/%2F/monitor", {"configure": "^$", "write": "^$", "read": "^$"}),
        ("policies/%2F/long-jobs", {"pattern": "^attached$", "definition": {"consumer-timeout": 600_000}}),
    ]:
        api.request("PUT", f"/api/{path}", json.dumps(body), {"authorization": authorization})
        response = api.getresponse()
        text = response.read()
        assert response.status in (201, 204), f"PUT /api/{path} returned {response.status}: {text}"


def keep_consuming(options):
    """Publishes and consumes ten messages a second, until it is killed or ten minutes have passed."""
    with create_connection(options, heartbeat=20) as connection:
        channel = connection.channel()
        channel.queue_declare("attached", durable=True, arguments={"x-queue-type": "quorum"})
        channel.queue_bind("attached", "amq.topic", "attached.#")
        channel.confirm_delivery()
        channel.basic_qos(prefetch_count=7)
        channel.basic_consume("attached", lambda _, delivery, *rest: channel.basic_ack(delivery.delivery_tag))
        for index in range(6_000):
            channel.basic_publish("amq.topic", "attached.new", str(index))
            connection.sleep(0.1)


def send_http_request(options):
    """Generates a TCP conversation that is not AMQP."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        client.sendall(b"GET /chatter HTTP/1.1\r\n\r\n")
        with server.accept()[0] as peer:
            peer.sendall(peer.recv(100))
        client.recv(100)


SCENARIOS = {
    "healthy": run_healthy,
    "double-ack": run_double_ack,
    "miss-heartbeats": miss_heartbeats,
    "declare-parcels": declare_parcels_queue,
    "create-monitor": create_monitor,
    "keep-consuming": keep_consuming,
    "chatter": send_http_request,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("scenario", choices=SCENARIOS)
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--count", type=int, default=3)
    parser.add_argument("--size", type=int, default=20)
    arguments = parser.parse_args()
    SCENARIOS[arguments.scenario](arguments)
