"""Scenarios for py-amqp, used directly and through kombu. usage: LAB_URL=amqp://... python3 pyamqp.py MODE"""

import os
import sys
import time
import uuid
from contextlib import suppress
from urllib.parse import urlsplit

import amqp
import kombu

URL = os.environ["LAB_URL"]


def create_connection(**options):
    url = urlsplit(URL)
    return amqp.Connection(f"{url.hostname}:{url.port}", url.username, url.password, **options)


def run_work_queue():
    with create_connection(heartbeat=2, confirm_publish=True) as connection:
        publish_channel = connection.channel()
        channel = connection.channel()
        publish_channel.queue_declare("crawl", durable=True, auto_delete=False)
        channel.basic_qos(0, 5, False)
        channel.basic_consume("crawl", callback=lambda message: channel.basic_ack(message.delivery_tag))
        for idle_seconds in (4.7, 4.7, 0.3):
            for index in range(4):
                message = amqp.Message(f"page {index}", delivery_mode=2, message_id=str(uuid.uuid4()))
                publish_channel.basic_publish(message, routing_key="crawl")
            deadline = time.monotonic() + idle_seconds
            while time.monotonic() < deadline:
                connection.heartbeat_tick()
                with suppress(TimeoutError):
                    connection.drain_events(timeout=0.25)


def run_amqplain_login():
    try:
        create_connection(login_method="AMQPLAIN").connect()
    except amqp.AccessRefused as error:
        print(error)


def run_kombu_app():
    media_exchange = kombu.Exchange("media", "direct")
    queues = [kombu.Queue(media_type, media_exchange, routing_key=media_type) for media_type in ("video", "image")]
    with kombu.Connection(URL) as consumer_connection, kombu.Connection(URL) as producer_connection:
        with consumer_connection.Consumer(queues, callbacks=[lambda _, message: message.ack()], prefetch_count=4):
            producer = producer_connection.Producer()
            for index in range(10):
                queue = queues[index % 2]
                options = {"compression": "zlib"} if index > 7 else {}
                producer.publish(
                    {"file": index}, queue.routing_key, exchange=media_exchange, declare=[queue], **options
                )
                consumer_connection.drain_events(timeout=5)


MODES = {
    "work-queue": run_work_queue,
    "amqplain-login": run_amqplain_login,
    "kombu-app": run_kombu_app,
}

MODES[sys.argv[1]]()
