"""Five different client bugs that the broker reports with the same error text: "unknown delivery tag"."""

from recorder import PASSWORD, register_scenario
from scenarios.support import (
    PIKA,
    fill_queue,
    open_connection,
    publish_messages,
    receive_delivery,
    receive_tags,
    start_consumer,
)


@register_scenario(PIKA, must=["double-ack"], fault_frame=("basic.ack", -1))
def double_ack(**options):
    """Tag 3 is acked twice."""
    with open_connection("orders-worker", **options) as connection:
        fill_queue(connection, "orders", 3)
        channel, deliveries = start_consumer(connection, "orders")
        for tag in receive_tags(connection, deliveries, 3):
            channel.basic_ack(tag)
        connection.sleep(0.05)
        channel.basic_ack(3)
        channel.basic_qos(prefetch_count=10)


@register_scenario(PIKA, must=["double-ack"], fault_frame=("basic.nack", 0))
def double_ack_after_multiple():
    """An ack of tag 5 with multiple covers tag 2, which a slower handler then nacks."""
    with open_connection() as connection:
        fill_queue(connection, "orders", 5)
        channel, deliveries = start_consumer(connection, "orders")
        channel.basic_ack(receive_tags(connection, deliveries, 5)[-1], multiple=True)
        channel.basic_nack(2)
        channel.basic_qos(prefetch_count=10)


@register_scenario(PIKA, must=["double-ack"], fault_frame=("basic.ack", -1))
def double_ack_odd_names():
    """A double ack where names hold terminal escapes and markup, and a header holds a token. All must stay text."""
    name = "\x1b[2J<img src=x onerror=alert(1)>]]>\u202e"
    with open_connection(name) as connection:
        fill_queue(connection, name, 0)
        channel, deliveries = start_consumer(connection, name, consumer_tag=name)
        publish_messages(channel, name, headers={"Authorization": f"Bearer {PASSWORD}", name: name})
        (tag,) = receive_tags(connection, deliveries, 1)
        channel.basic_ack(tag)
        channel.basic_ack(tag)
        channel.basic_qos(prefetch_count=10)


@register_scenario(PIKA, must=["ack-wrong-channel"], fault_frame=("basic.ack", -1))
def ack_wrong_channel():
    """A delivery from one channel is acked on another."""
    with open_connection() as connection:
        fill_queue(connection, "orders", 1)
        _, deliveries = start_consumer(connection, "orders")
        other_channel = connection.channel()
        other_channel.basic_ack(*receive_tags(connection, deliveries, 1))
        other_channel.basic_qos(prefetch_count=10)


@register_scenario(PIKA, must=["ack-auto-ack"], fault_frame=("basic.ack", -1))
def ack_auto_ack():
    """The consumer is in automatic-acknowledgement mode and acks anyway."""
    with open_connection() as connection:
        fill_queue(connection, "orders", 1)
        channel, deliveries = start_consumer(connection, "orders", auto_ack=True)
        channel.basic_ack(*receive_tags(connection, deliveries, 1))
        channel.basic_qos(prefetch_count=10)


@register_scenario(PIKA, must=["stale-ack"], fault_frame=("basic.ack", -1))
def stale_ack():
    """The client reconnects, and then acks tag 4 of its former connection on the new one."""
    with open_connection() as connection:
        fill_queue(connection, "orders", 4)
        channel, deliveries = start_consumer(connection, "orders")
        channel.basic_ack(receive_tags(connection, deliveries, 4)[2], multiple=True)
    with open_connection() as connection:
        channel, deliveries = start_consumer(connection, "orders")
        receive_delivery(connection, deliveries)
        channel.basic_ack(4)
        channel.basic_qos(prefetch_count=10)


@register_scenario(PIKA, must=["unknown-tag"], fault_frame=("basic.ack", -1))
def unknown_tag():
    """Tag 57 is acked, though no channel ever delivered it."""
    with open_connection() as connection:
        fill_queue(connection, "orders", 1)
        channel, deliveries = start_consumer(connection, "orders")
        receive_delivery(connection, deliveries)
        channel.basic_ack(57)
        channel.basic_qos(prefetch_count=10)
