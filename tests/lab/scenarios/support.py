"""Connection, publisher and consumer helpers for the pika scenarios."""

import json
import os
import ssl
import time
import uuid
import warnings
from contextlib import contextmanager, suppress

import pika
from pika import BasicProperties, spec
from pika.exceptions import AMQPError

from recorder import PASSWORD

PIKA = f"pika {pika.__version__}"
DELIVERY_TIMEOUT_SECONDS = 10

# The scenarios use BlockingConnection on purpose: it stops sending heartbeats while a handler blocks.
warnings.simplefilter("ignore", DeprecationWarning)


def create_connection(name="worker", password=PASSWORD, host="127.0.0.1", **options):
    """Connects as the user `app` with the connection name `name`. `options` are pika connection parameters."""
    return pika.BlockingConnection(
        pika.ConnectionParameters(
            host,
            credentials=pika.PlainCredentials("app", password),
            client_properties={"connection_name": name},
            **options,
        )
    )


@contextmanager
def open_connection(name="worker", **options):
    """Yields a connection and closes it on exit. Suppresses AMQPError, which most scenarios provoke."""
    connection = create_connection(name, **options)
    with suppress(AMQPError):
        yield connection
    with suppress(AMQPError):
        connection.close()


def get_socket(connection):
    return connection._impl._transport._sock


def recreate_queue(channel, name, **arguments):
    channel.queue_delete(name)
    channel.queue_declare(name, durable=True, arguments=arguments or None)


def build_order_body(order_id):
    return json.dumps({"order": order_id, "customer": f"customer-{order_id % 7}@example.com"})


def publish_messages(channel, routing_key, count=1, exchange="", **properties):
    """Publishes `count` persistent JSON messages with random ids. `properties` override these defaults."""
    for index in range(count):
        defaults = {"delivery_mode": 2, "content_type": "application/json", "message_id": str(uuid.uuid4())}
        channel.basic_publish(exchange, routing_key, build_order_body(index), BasicProperties(**defaults | properties))


def fill_queue(connection, queue, count, **arguments):
    """Recreates `queue` and publishes `count` messages to it on a temporary channel in confirm mode."""
    with connection.channel() as channel:
        recreate_queue(channel, queue, **arguments)
        channel.confirm_delivery()
        publish_messages(channel, queue, count)


def start_consumer(connection, queue, prefetch=10, **options):
    """Consumes `queue` on a new channel. A `prefetch` of 0 omits basic.qos.

    Returns the channel and a list to which each delivery is appended as (method, properties, body).
    """
    channel = connection.channel()
    deliveries = []
    if prefetch:
        channel.basic_qos(prefetch_count=prefetch)
    channel.basic_consume(queue, lambda _, *delivery: deliveries.append(delivery), **options)
    return channel, deliveries


def receive_delivery(connection, deliveries):
    """Processes I/O until `deliveries` is not empty, then removes and returns its first element."""
    deadline = time.time() + DELIVERY_TIMEOUT_SECONDS
    while not deliveries:
        assert time.time() < deadline, f"no delivery received within {DELIVERY_TIMEOUT_SECONDS} s"
        connection.process_data_events(0.005)
    return deliveries.pop(0)


def receive_tags(connection, deliveries, count):
    """Receives `count` deliveries and returns their delivery tags."""
    return [receive_delivery(connection, deliveries)[0].delivery_tag for _ in range(count)]


def send_raw_bytes(connection, data):
    """Writes `data` directly to the socket, then processes the broker's response for 1 s."""
    get_socket(connection).sendall(data)
    connection.sleep(1)


def encode_message_frames(channel, body, exchange=""):
    """Returns the method, header and body frames of a basic.publish with the routing key "orders"."""
    channel_number = channel.channel_number
    return [
        pika.frame.Method(channel_number, spec.Basic.Publish(0, exchange, "orders")).marshal(),
        pika.frame.Header(channel_number, len(body), BasicProperties(delivery_mode=2)).marshal(),
        pika.frame.Body(channel_number, body).marshal(),
    ]


def create_tls_options(version=None, ciphers=None):
    """Returns options that trust the broker's certificate. Setting `version` also enables the key log."""
    context = ssl.create_default_context(cafile=os.environ["LAB_STATE"] + "/cert.pem")
    if version:
        context.minimum_version = context.maximum_version = version
        context.keylog_filename = os.environ["LAB_KEYLOG"]
    if ciphers:
        context.set_ciphers(ciphers)
    return pika.SSLOptions(context, "localhost")
