"""Requests that the broker refuses, inefficient usage patterns and transport faults."""

import select
import socket
import subprocess
import threading
import time
from contextlib import suppress

from pika import BasicProperties
from pika.exceptions import AMQPError

from recorder import URL, register_scenario
from scenarios.support import (
    PIKA,
    build_order_body,
    create_connection,
    encode_message_frames,
    fill_queue,
    get_socket,
    open_connection,
    publish_messages,
    receive_tags,
    recreate_queue,
    start_consumer,
)


@register_scenario(PIKA, must=["declare-mismatch"], fault_frame=("queue.declare", -1))
def declare_mismatch():
    """Two services declare one queue with different arguments."""
    with open_connection("billing") as connection:
        recreate_queue(connection.channel(), "invoices", **{"x-message-ttl": 60000})
    with open_connection("shipping") as connection:
        connection.channel().queue_declare("invoices", durable=True, arguments={"x-message-ttl": 30000})


@register_scenario(PIKA, must=["channel-error", "publishes-discarded"], fault_frame=("basic.publish", 2))
def missing_exchange():
    """The third of eight pipelined publishes names no exchange that exists; the five good ones after it are lost."""
    with open_connection() as connection:
        channel = connection.channel()
        recreate_queue(channel, "orders")
        for exchange in ["", "", "ordres", "", "", "", "", ""]:
            get_socket(connection).sendall(b"".join(encode_message_frames(channel, b"order", exchange)))
        connection.sleep(0.2)


@register_scenario(PIKA, must=["channel-error"], fault_frame=("queue.declare", -1))
def exclusive_queue_locked():
    """A second connection declares an exclusive queue that the first still holds."""
    with open_connection("old") as first_connection, open_connection("new") as second_connection:
        for connection in (first_connection, second_connection):
            connection.channel().queue_declare("node-7", exclusive=True)


@register_scenario(PIKA, must=["unlimited-prefetch"])
def prefetch_on_other_channel():
    """The prefetch is set on one channel and the consumer runs on another."""
    with open_connection() as connection:
        fill_queue(connection, "jobs", 30)
        connection.channel().basic_qos(prefetch_count=5)
        channel, deliveries = start_consumer(connection, "jobs", 0)
        for tag in receive_tags(connection, deliveries, 30):
            channel.basic_ack(tag)


@register_scenario("amqplib 2.4.4 (Node.js)", must=["handshake-failed"], fault_frame=("connection.tune-ok", 0))
def frame_max_refused():
    """The client asks for a frame_max of 4096, under this broker's minimum, and is dropped without a word."""
    subprocess.run(
        ["node", "-e", "require('amqplib').connect(process.argv[1]).catch(() => {})", URL + "?frameMax=4096"],
        check=True,
    )


@register_scenario(PIKA, must=["nagle-delay"])
def nagle_delay():
    """With TCP_NODELAY off and a write for each frame, each confirmed publish waits 40 ms for a delayed TCP ACK."""
    with open_connection() as connection:
        get_socket(connection).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 0)
        channel = connection.channel()
        recreate_queue(channel, "orders")
        channel.confirm_delivery()
        for index in range(30):
            for frame in encode_message_frames(channel, build_order_body(index).encode()):
                get_socket(connection).sendall(frame)
            select.select([get_socket(connection)], [], [])
            get_socket(connection).recv(21)


@register_scenario(PIKA, must=["tcp-zero-window"])
def zero_window():
    """An auto-ack consumer stops reading for six seconds, and its TCP window closes."""
    with open_connection("api") as producer, open_connection() as consumer:
        get_socket(consumer).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        publish_channel = producer.channel()
        recreate_queue(publish_channel, "frames")
        publish_channel.confirm_delivery()
        _, deliveries = start_consumer(consumer, "frames", 0, auto_ack=True)
        for index in range(12):
            publish_channel.basic_publish("", "frames", bytes([index]) * 20_000, BasicProperties(delivery_mode=2))
        time.sleep(6)
        receive_tags(consumer, deliveries, 12)


@register_scenario(PIKA, must=["idle-cut", "heartbeats-disabled"], may=["abrupt-close"])
def idle_cut():
    """With heartbeats off, a proxy cuts three connections after the same four idle seconds. Both legs are captured."""

    def relay_connections(listener):
        while True:
            with listener.accept()[0] as client, socket.create_connection(("::1", 5672)) as broker:
                while readable := select.select([client, broker], [], [], 4)[0]:
                    for source in readable:
                        destination = broker if source is client else client
                        destination.sendall(source.recv(65536))

    threading.Thread(target=relay_connections, args=[socket.create_server(("127.0.0.2", 5672))], daemon=True).start()
    for _ in range(3):
        with open_connection(heartbeat=0, host="127.0.0.2") as connection:
            start_consumer(connection, "jobs")
            connection.sleep(6)


@register_scenario(PIKA, must=["connection-refused"])
def connection_refused():
    """Three attempts at an address where no broker listens."""
    with suppress(AMQPError):
        create_connection(host="127.0.0.3", connection_attempts=3, retry_delay=0.5)


@register_scenario(PIKA, must=["auth-failed"])
def auth_failed():
    """A wrong password."""
    with suppress(AMQPError):
        create_connection(password="wrong-horse-battery")


@register_scenario(PIKA, must=["connection-error"], fault_frame=("connection.open", 0))
def missing_vhost():
    """A virtual host that does not exist."""
    with suppress(AMQPError):
        create_connection(virtual_host="production")


@register_scenario(PIKA, must=["connection-churn"])
def connection_churn():
    """A new connection for each of 40 messages."""
    for _ in range(40):
        with open_connection("web") as connection:
            channel = connection.channel()
            channel.queue_declare("clicks", durable=True)
            publish_messages(channel, "clicks")


@register_scenario(PIKA, must=["channel-churn"])
def channel_churn():
    """A new channel for each of 120 messages."""
    with open_connection("web") as connection:
        fill_queue(connection, "clicks", 0)
        for _ in range(120):
            with connection.channel() as channel:
                publish_messages(channel, "clicks")


@register_scenario(PIKA, must=["channel-leak"])
def channel_leak():
    """A new channel for each of 150 messages, and none is closed until the end."""
    with open_connection("web") as connection:
        fill_queue(connection, "clicks", 0)
        for _ in range(150):
            publish_messages(connection.channel(), "clicks")
