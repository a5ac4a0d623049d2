"""Consumers that stall, loop, lose messages or miss their heartbeats."""

import os
import time

from recorder import register_scenario
from scenarios.support import (
    PIKA,
    create_connection,
    fill_queue,
    open_connection,
    publish_messages,
    receive_delivery,
    receive_tags,
    recreate_queue,
    start_consumer,
)


@register_scenario(PIKA, must=["heartbeat-timeout"], may=["heartbeat-gap"])
def heartbeat_timeout():
    """A handler blocks the I/O loop for ten seconds under a two-second heartbeat; the broker drops the client."""
    with open_connection("slow-worker", heartbeat=2) as connection:
        fill_queue(connection, "reports", 1)
        channel, deliveries = start_consumer(connection, "reports", 1)
        tags = receive_tags(connection, deliveries, 1)
        time.sleep(10)
        channel.basic_ack(*tags)
        connection.sleep(0.2)


@register_scenario(PIKA, must=["heartbeat-gap"])
def heartbeat_gap():
    """The client falls silent for 7 s under a four-second heartbeat, and comes back before the broker gives up."""
    with open_connection("slow-worker", heartbeat=4) as connection:
        fill_queue(connection, "reports", 1)
        channel, deliveries = start_consumer(connection, "reports", 1)
        tags = receive_tags(connection, deliveries, 1)
        time.sleep(7)
        channel.basic_ack(*tags)
        connection.sleep(5)


@register_scenario(PIKA, must=["requeue-loop"])
def requeue_loop():
    """A poison message is requeued 60 times at once. Its queue has a dead-letter exchange that it never reaches."""
    with open_connection("mailer") as connection:
        fill_queue(connection, "emails", 1, **{"x-dead-letter-exchange": "amq.fanout"})
        channel, deliveries = start_consumer(connection, "emails", 1)
        for _ in range(60):
            channel.basic_nack(*receive_tags(connection, deliveries, 1), requeue=True)
        channel.basic_ack(*receive_tags(connection, deliveries, 1))


@register_scenario(PIKA, must=["retry-fanout"])
def retry_fanout():
    """The mailer's retry queue dead-letters to the main exchange, so the CRM, which had succeeded, gets the
    message again."""
    with open_connection("mailer") as mailer, open_connection("crm") as crm:
        publish_channel = mailer.channel()
        publish_channel.exchange_declare("signups", "fanout", durable=True)
        for queue in ("signups.mail", "signups.crm"):
            recreate_queue(publish_channel, queue)
            publish_channel.queue_bind(queue, "signups")
        recreate_queue(publish_channel, "signups.mail.retry", **{"x-dead-letter-exchange": "signups"})
        publish_channel.confirm_delivery()
        mail_channel, mail_deliveries = start_consumer(mailer, "signups.mail")
        crm_channel, crm_deliveries = start_consumer(crm, "signups.crm")
        publish_messages(publish_channel, "", 1, "signups")
        for delay in ("100", "200", None):
            crm_channel.basic_ack(*receive_tags(crm, crm_deliveries, 1))
            method, properties, body = receive_delivery(mailer, mail_deliveries)
            if delay:
                properties.expiration = delay
                publish_channel.basic_publish("", "signups.mail.retry", body, properties)
            mail_channel.basic_ack(method.delivery_tag)


@register_scenario(PIKA, must=["message-dropped"], fault_frame=("basic.nack", 0))
def message_dropped():
    """A nack without requeue, on a queue declared with no dead-letter exchange."""
    with open_connection() as connection:
        fill_queue(connection, "payments", 1)
        channel, deliveries = start_consumer(connection, "payments")
        channel.basic_nack(*receive_tags(connection, deliveries, 1), requeue=False)


@register_scenario(PIKA, must=["stuck-delivery"])
def stuck_delivery():
    """An exception handler forgets tag 2, which stays unsettled for 35 s while later tags are acked."""
    with open_connection() as connection:
        fill_queue(connection, "thumbnails", 8)
        channel, deliveries = start_consumer(connection, "thumbnails")
        for tag in receive_tags(connection, deliveries, 8):
            if tag != 2:
                channel.basic_ack(tag)
        for _ in range(7):
            connection.sleep(5)
            publish_messages(channel, "thumbnails")
            channel.basic_ack(*receive_tags(connection, deliveries, 1))


@register_scenario(PIKA, must=["prefetch-stall"])
def prefetch_stall():
    """A consumer with prefetch 3 never acks; for 35 s nothing more is delivered from a queue of ten."""
    with open_connection() as connection:
        fill_queue(connection, "thumbnails", 10)
        start_consumer(connection, "thumbnails", 3)
        connection.sleep(35)


@register_scenario(PIKA, must=["consumer-timeout"])
def consumer_timeout():
    """A delivery outlasts the queue's acknowledgement timeout, and the broker closes the channel."""
    with open_connection() as connection:
        fill_queue(connection, "videos", 1, **{"x-consumer-timeout": 2000})
        start_consumer(connection, "videos")
        connection.sleep(5)


@register_scenario(PIKA, must=["consumer-cancelled"], fault_frame=("basic.cancel", 0))
def consumer_cancelled():
    """Another connection deletes the queue under a consumer."""
    with open_connection() as connection, open_connection("admin") as admin:
        fill_queue(connection, "doomed", 0)
        start_consumer(connection, "doomed")
        admin.channel().queue_delete("doomed")
        connection.sleep(0.3)


@register_scenario(PIKA, must=["out-of-order"])
def out_of_order():
    """Two competing consumers finish two updates with one routing key in the wrong order."""
    with (
        open_connection("api") as producer,
        open_connection("worker-1") as slow_worker,
        open_connection("worker-2") as fast_worker,
    ):
        publish_channel = producer.channel()
        recreate_queue(publish_channel, "user.status")
        publish_channel.queue_bind("user.status", "amq.topic", "user.*")
        publish_channel.confirm_delivery()
        slow_channel, slow_deliveries = start_consumer(slow_worker, "user.status", 1)
        fast_channel, fast_deliveries = start_consumer(fast_worker, "user.status", 1)
        publish_messages(publish_channel, "user.42", 2, "amq.topic", headers={"user_id": 42})
        slow_tags = receive_tags(slow_worker, slow_deliveries, 1)
        fast_tags = receive_tags(fast_worker, fast_deliveries, 1)
        fast_channel.basic_ack(*fast_tags)
        time.sleep(0.1)
        slow_channel.basic_ack(*slow_tags)


@register_scenario(PIKA, must=["duplicate-delivery", "abrupt-close"])
def duplicate_delivery():
    """A worker is killed while it holds a message, which is then delivered to a second worker."""
    with open_connection("api") as producer:
        fill_queue(producer, "emails", 1)
    child_pid = os.fork()
    if not child_pid:
        child_connection = create_connection("worker-1")
        receive_delivery(child_connection, start_consumer(child_connection, "emails")[1])
        os._exit(1)
    os.waitpid(child_pid, 0)
    with open_connection("worker-2") as connection:
        channel, deliveries = start_consumer(connection, "emails")
        channel.basic_ack(*receive_tags(connection, deliveries, 1))


@register_scenario(PIKA, must=["queue-backlog"])
def queue_backlog():
    """For 35 s a producer sends 20 messages a second to a queue whose one consumer settles four."""
    with open_connection("api") as producer, open_connection() as consumer:
        publish_channel = producer.channel()
        recreate_queue(publish_channel, "exports")
        publish_channel.confirm_delivery()
        channel, deliveries = start_consumer(consumer, "exports", 2)
        for _ in range(140):
            publish_messages(publish_channel, "exports", 5)
            channel.basic_ack(*receive_tags(consumer, deliveries, 1))
            time.sleep(0.24)


@register_scenario(PIKA, must=["polling"])
def polling():
    """basic.get in a tight loop on an empty queue."""
    with open_connection() as connection:
        fill_queue(connection, "quiet", 0)
        channel = connection.channel()
        for _ in range(300):
            channel.basic_get("quiet")
