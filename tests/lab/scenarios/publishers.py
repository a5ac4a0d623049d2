"""Publishers whose messages are returned, nacked, duplicated or delayed."""

import os
import socket

from pika import BasicProperties

from recorder import register_scenario, run_rabbitmqctl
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


@register_scenario(PIKA, must=["unroutable"], fault_frame=("basic.return", 0))
def unroutable():
    """A mandatory message with a mistyped routing key comes back."""
    with open_connection() as connection:
        channel = connection.channel()
        recreate_queue(channel, "invoices")
        channel.queue_bind("invoices", "amq.direct", "invoice.created")
        channel.confirm_delivery()
        channel.basic_publish(
            "amq.direct", "invoices.created", build_order_body(1), BasicProperties(delivery_mode=2), True
        )


@register_scenario(PIKA, must=["publish-nacked"], fault_frame=("basic.nack", 0))
def publish_nacked():
    """The third message overflows a queue that holds two and rejects publishes."""
    with open_connection() as connection:
        fill_queue(connection, "small", 3, **{"x-max-length": 2, "x-overflow": "reject-publish"})


@register_scenario(PIKA, must=["unconfirmed-at-close"], may=["abrupt-close"])
def exit_before_confirms():
    """A script publishes five messages on a confirm channel and exits without waiting for the confirms."""
    child_pid = os.fork()
    if not child_pid:
        connection = create_connection("cron-job")
        channel = connection.channel()
        recreate_queue(channel, "orders", **{"x-queue-type": "quorum"})
        channel.confirm_delivery()
        get_socket(connection).sendall(
            b"".join(
                frame
                for index in range(5)
                for frame in encode_message_frames(channel, build_order_body(index).encode())
            )
        )
        get_socket(connection).shutdown(socket.SHUT_RDWR)
        os._exit(0)
    os.waitpid(child_pid, 0)


@register_scenario(PIKA, must=["duplicate-publish"], fault_frame=("basic.publish", 1))
def duplicate_publish():
    """The same message, with the same id, is published twice to the same place."""
    with open_connection() as connection:
        channel = connection.channel()
        recreate_queue(channel, "emails")
        channel.confirm_delivery()
        for _ in range(2):
            publish_messages(channel, "emails", message_id="welcome-1042")


@register_scenario(PIKA, must=["durability-mismatch", "no-confirms"])
def durability_mismatch():
    """Transient messages go, unconfirmed, to a durable queue."""
    with open_connection() as connection:
        channel = connection.channel()
        recreate_queue(channel, "tasks")
        publish_messages(channel, "tasks", 3, delivery_mode=None)


@register_scenario(PIKA, must=["ttl-head-of-line"])
def ttl_head_of_line():
    """In a delay queue, a message that expires in 0.1 s waits behind one that expires in 2 s."""
    with open_connection() as connection:
        fill_queue(connection, "due", 0)
        publish_channel = connection.channel()
        recreate_queue(publish_channel, "delay", **{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "due"})
        publish_channel.confirm_delivery()
        channel, deliveries = start_consumer(connection, "due")
        for expiration in ("2000", "100"):
            publish_messages(publish_channel, "delay", expiration=expiration)
        channel.basic_ack(receive_tags(connection, deliveries, 2)[-1], multiple=True)


@register_scenario(PIKA, must=["connection-blocked"], fault_frame=("connection.blocked", 0))
def connection_blocked():
    """A memory alarm blocks a publisher for some seconds, and clears."""
    with open_connection("api") as connection:
        channel = connection.channel()
        recreate_queue(channel, "events")
        run_rabbitmqctl("set_vm_memory_high_watermark", "0.000001")
        try:
            connection.sleep(1)
            publish_messages(channel, "events", 3)
            connection.sleep(2)
        finally:
            run_rabbitmqctl("set_vm_memory_high_watermark", "0.6")
        connection.sleep(1.5)
