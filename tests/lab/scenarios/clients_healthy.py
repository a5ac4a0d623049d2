"""Healthy traffic from many client libraries. Any error or warning is a false positive."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from recorder import URL, run_rabbitmqctl
from scenarios.programs import (
    AIO_PIKA,
    AMQP_TOOLS,
    AMQPLIB,
    BUNNY,
    CELERY,
    GO,
    JAVA,
    KOMBU,
    PHP,
    PY_AMQP,
    V3_10,
    V3_13,
    V4_1,
    V4_2,
    configure_broker,
    register_client_scenario,
)
from scenarios.support import PIKA, fill_queue, open_connection, receive_tags, start_consumer


def create_backlog(count):
    """Returns a scenario `setup` that publishes `count` messages to the queue `videos`."""

    @contextmanager
    def fill_video_queue():
        with open_connection() as connection:
            fill_queue(connection, "videos", count)
        yield

    return fill_video_queue


@register_client_scenario(GO, V4_1)
def go_healthy_work_queue():
    """A work queue with confirms and prefetch, twice idle for 4.7 s under a two-second heartbeat."""
    GO.run("work-queue")


@register_client_scenario(JAVA, V3_10)
def java_healthy_work_queue():
    """A work queue with confirms and prefetch, twice idle for 4.7 s under a two-second heartbeat."""
    JAVA.run("work-queue")


@register_client_scenario(BUNNY, V3_13)
def bunny_healthy_work_queue():
    """A work queue with confirms and prefetch, twice idle for 4.7 s under a two-second heartbeat."""
    BUNNY.run("work-queue")


@register_client_scenario(AIO_PIKA, V4_2)
def aio_pika_healthy_work_queue():
    """A work queue with confirms and prefetch, twice idle for 4.7 s under a two-second heartbeat."""
    AIO_PIKA.run("work-queue")


@register_client_scenario(PY_AMQP, V4_1)
def py_amqp_healthy_work_queue():
    """A work queue with confirms and prefetch, twice idle for 4.7 s under a two-second heartbeat."""
    PY_AMQP.run("work-queue")


@register_client_scenario(AMQPLIB, V3_13)
def amqplib_healthy_work_queue():
    """A work queue with confirms and prefetch, twice idle for 4.7 s under a two-second heartbeat."""
    AMQPLIB.run("work-queue")


@register_client_scenario(PHP, V3_10)
def php_healthy_work_queue():
    """A work queue with confirms and prefetch, twice idle for 4.7 s under a two-second heartbeat."""
    PHP.run("work-queue")


@register_client_scenario(AMQP_TOOLS, V4_2)
def amqp_tools_healthy_work_queue():
    """amqp-consume, under a two-second heartbeat, serves three runs of amqp-publish that are 4.7 s apart."""
    AMQP_TOOLS.run("work-queue")


@register_client_scenario(CELERY, V4_2)
def celery_healthy_tasks():
    """A worker starts, runs six tasks, retries one after a second, returns the results over rpc:// and shuts down. The
    caller exits without closing its connections."""
    CELERY.run()


@register_client_scenario(KOMBU, V3_10)
def kombu_healthy_app():
    """Ten JSON messages, two of them compressed, go through a direct exchange to two queues."""
    KOMBU.run()


@register_client_scenario("RabbitMQ shovel and pika 1.5.2", V3_13)
def shovel_healthy_dynamic():
    """A dynamic shovel moves ten messages, ids unchanged, from one queue to another, acking each once it is
    confirmed."""
    shovel_definition = {"src-uri": URL + "%2f", "src-queue": "outbox", "dest-uri": URL + "%2f", "dest-queue": "inbox"}
    with open_connection() as connection:
        fill_queue(connection, "inbox", 0)
        fill_queue(connection, "outbox", 10)
        channel, deliveries = start_consumer(connection, "inbox")
        run_rabbitmqctl("set_parameter", "shovel", "mover", json.dumps(shovel_definition))
        try:
            for _ in range(10):
                channel.basic_ack(*receive_tags(connection, deliveries, 1))
        finally:
            run_rabbitmqctl("clear_parameter", "shovel", "mover")


@register_client_scenario(GO, V4_2)
def go_healthy_quorum():
    """Twenty messages pass through a quorum queue."""
    GO.run("quorum")


@register_client_scenario(GO, V3_13, never=["duplicate-delivery"])
def go_healthy_stream():
    """Two readers in turn consume and ack the same fifteen messages of a stream, from its first offset."""
    GO.run("stream")


@register_client_scenario(GO, V4_1)
def go_healthy_update_secret():
    """The client renews its secret with connection.update-secret, which no output may show."""
    GO.run("update-secret")


@register_client_scenario(GO, V3_10, setup=create_backlog(3))
def go_healthy_slow_jobs_prefetch_1():
    """Three jobs take 36 to 38 s each, with prefetch 1, while heartbeats go on."""
    GO.run("slow-jobs")


@register_client_scenario(JAVA, V4_2, setup=create_backlog(5))
def java_healthy_slow_jobs_prefetch_3():
    """Five jobs take 35 to 39 s each, one after the other, with prefetch 3, while heartbeats go on."""
    JAVA.run("slow-jobs")


def run_threaded_worker(name, job_count):
    """Runs `job_count` jobs of 40 s in a thread, while the calling thread services the connection."""
    with open_connection(name, heartbeat=10) as connection:
        channel, deliveries = start_consumer(connection, "videos", 1)

        def run_job(tag):
            time.sleep(40)
            connection.add_callback_threadsafe(partial(channel.basic_ack, tag))

        for _ in range(job_count):
            thread = threading.Thread(target=run_job, args=receive_tags(connection, deliveries, 1))
            thread.start()
            while thread.is_alive():
                connection.process_data_events(0.1)
        connection.sleep(0.2)


@register_client_scenario(PIKA, V4_2, setup=create_backlog(6))
def pika_healthy_slow_workers():
    """Two workers with prefetch 1 each do three jobs of 40 s in a thread, while the main thread keeps a ten-second
    heartbeat."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(run_threaded_worker, ["video-worker-1", "video-worker-2"], [3, 3]))


@register_client_scenario(PIKA, V4_2, never=["duplicate-delivery"])
def pika_healthy_recover():
    """Of three deliveries, one is acked. basic.recover brings the other two again, and they are acked by their new
    tags."""
    with open_connection("orders-worker") as connection:
        fill_queue(connection, "orders", 3)
        channel, deliveries = start_consumer(connection, "orders")
        channel.basic_ack(receive_tags(connection, deliveries, 3)[0])
        channel.basic_recover(requeue=True)
        for tag in receive_tags(connection, deliveries, 2):
            channel.basic_ack(tag)
        channel.basic_qos(prefetch_count=10)


@register_client_scenario(JAVA, V3_13)
def java_healthy_transactions():
    """Each transaction publishes one message and acks another. One is rolled back, and both its publish and its ack are
    sent again."""
    JAVA.run("transactions")


@register_client_scenario(JAVA, V4_1, never=["out-of-order"])
def java_healthy_routing():
    """Messages cross an exchange-to-exchange binding into a priority queue, which reorders them; a mandatory one that
    matches no binding goes to the alternate exchange."""
    JAVA.run("routing")


@register_client_scenario(BUNNY, V4_2, never=["duplicate-delivery"])
def bunny_healthy_fanout_same_bodies():
    """Twelve identical bodies with no ids go through a fanout to two queues, and each copy is acked."""
    BUNNY.run("fanout")


@register_client_scenario(AIO_PIKA, V4_1)
def aio_pika_healthy_batch_ack():
    """A message arrives every 2.5 s, and the consumer acks with multiple every 35 s, three times."""
    AIO_PIKA.run("batch-ack")


@register_client_scenario(AIO_PIKA, V3_13)
def aio_pika_healthy_body_formats():
    """One value as JSON, gzipped JSON, MessagePack and CBOR."""
    AIO_PIKA.run("body-formats")


DEAD_LETTER_POLICY = (
    ["set_policy", "dlx", "^emails$", '{"dead-letter-exchange": "amq.fanout"}'],
    ["clear_policy", "dlx"],
)


@register_client_scenario(AMQPLIB, V4_2, never=["message-dropped"], setup=configure_broker(DEAD_LETTER_POLICY))
def amqplib_healthy_dead_letter_policy():
    """Two messages are nacked without requeue on a queue declared with no arguments. A policy dead-letters them, and
    they are consumed from the other queue."""
    AMQPLIB.run("dead-letter")
