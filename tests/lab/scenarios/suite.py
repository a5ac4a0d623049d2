"""Runs of one test suite. The first three differ only in random values; the last two contain regressions."""

import random
import time
import uuid

from recorder import register_scenario
from scenarios.support import (
    PIKA,
    open_connection,
    publish_messages,
    receive_tags,
    recreate_queue,
    start_consumer,
)

MESSAGE_COUNT = 12


def run_suite(confirms=True, prefetch=5, reject_last=False):
    """Runs a producer and a consumer with random connection order, channel numbers, ids and timing."""
    connection_names = random.sample(["api", "worker"], 2)
    with (
        open_connection(connection_names[0]) as first_connection,
        open_connection(connection_names[1]) as second_connection,
    ):
        producer, consumer = (
            (first_connection, second_connection)
            if connection_names[0] == "api"
            else (second_connection, first_connection)
        )
        publish_channel, reply_channel = random.sample([producer.channel(), producer.channel()], 2)
        publish_channel.exchange_declare("shop", "topic", durable=True)
        recreate_queue(publish_channel, "shop.orders")
        publish_channel.queue_bind("shop.orders", "shop", "order.#")
        reply_queue = reply_channel.queue_declare("", exclusive=True).method.queue
        temporary_queue = reply_channel.queue_declare(f"scratch.{uuid.uuid4()}", exclusive=True).method.queue
        reply_channel.queue_bind(temporary_queue, "shop", "audit.#")
        if confirms:
            publish_channel.confirm_delivery()
        channel, deliveries = start_consumer(consumer, "shop.orders", prefetch)
        for index in range(MESSAGE_COUNT):
            publish_messages(
                publish_channel,
                f"order.{uuid.uuid4()}.created",
                1,
                "shop",
                reply_to=reply_queue,
                timestamp=int(time.time()),
                correlation_id=uuid.uuid4().hex,
                headers={"traceparent": f"00-{uuid.uuid4().hex}-01"},
            )
            time.sleep(random.random() / 20)
            (tag,) = receive_tags(consumer, deliveries, 1)
            if reject_last and index == MESSAGE_COUNT - 1:
                channel.basic_reject(tag, requeue=False)
            else:
                channel.basic_ack(tag)


for run_id in "abc":

    def run_baseline():
        """A test suite's run; ports, ids, generated names, channel numbers and timing differ from the other runs."""
        run_suite()

    run_baseline.__name__ = f"suite_run_{run_id}"
    register_scenario(PIKA, group="suite")(run_baseline)


@register_scenario(PIKA, group="suite")
def suite_lost_confirms():
    """The suite, after a change that dropped publisher confirms and raised the prefetch from 5 to 500."""
    run_suite(confirms=False, prefetch=500)


@register_scenario(PIKA, group="suite", must=["message-dropped"])
def suite_rejects_one():
    """The suite, after a change that makes the worker discard one message."""
    run_suite(reject_last=True)
