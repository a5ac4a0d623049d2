"""A pika test suite for a shop: producers, competing workers and an RPC client and server, each in its own thread.

usage: shop.py [REGRESSION]

The ids, the timing, the order count and the assignment of orders to workers differ in every run.
"""

import os
import random
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pika
from pika.exceptions import ChannelClosedByBroker

REGRESSION = sys.argv[1] if len(sys.argv) > 1 else None
PRODUCER_COUNT = 2
WORKER_COUNT = 3
ORDERS_PER_PRODUCER = random.randint(20, 30)
processed_ids = set()
all_processed = threading.Event()


def create_connection(name):
    return pika.BlockingConnection(
        pika.ConnectionParameters(
            "127.0.0.1",
            int(os.environ.get("AMQP_PORT", "5672")),
            credentials=pika.PlainCredentials("app", "correct-horse-battery"),
            client_properties={"connection_name": name},
            heartbeat=0 if REGRESSION == "no-heartbeat" and name.startswith("worker") else 30,
        )
    )


def declare_topology():
    with create_connection(f"setup-{os.getpid()}") as connection:
        channel = connection.channel()
        channel.exchange_declare("shop", "topic", durable=True)
        ttl_ms = 5_000 if REGRESSION == "short-ttl" else 600_000
        for queue, arguments in {"shop.orders": {"x-message-ttl": ttl_ms}, "shop.prices": {}}.items():
            channel.queue_delete(queue)
            channel.queue_declare(queue, durable=True, arguments=arguments)
        channel.queue_bind("shop.orders", "shop", "order.#")
        if REGRESSION != "lost-binding":
            channel.queue_bind("shop.orders", "shop", "refund.#")


def run_producer():
    with create_connection(f"api-{uuid.uuid4().hex[:12]}") as connection:
        channel = random.choice([connection.channel(), connection.channel()])
        if REGRESSION != "no-confirms":
            channel.confirm_delivery()
        for index in range(ORDERS_PER_PRODUCER):
            headers = {"attempts": 2 if index == 0 else 1, "traceparent": uuid.uuid4().hex}
            if REGRESSION == "lost-header":
                del headers["traceparent"]
            properties = pika.BasicProperties(
                content_type="text/plain" if REGRESSION == "content-type" else "application/json",
                delivery_mode=1 if REGRESSION == "transient" else 2,
                message_id=str(uuid.uuid4()),
                timestamp=int(time.time()),
                headers=headers,
            )
            channel.basic_publish("shop", f"order.{random.randrange(1000)}.created", b"{}", properties)
            time.sleep(random.random() / 100)


def run_worker(index):
    def handle_delivery(channel, delivery, properties, _):
        time.sleep(random.random() / 200)
        should_fail = properties.headers["attempts"] > 1
        if REGRESSION == "auto-ack":
            pass
        elif should_fail and REGRESSION == "drops-failures":
            channel.basic_reject(delivery.delivery_tag, requeue=False)
        elif should_fail and not delivery.redelivered:
            channel.basic_nack(delivery.delivery_tag)
            return
        else:
            channel.basic_ack(delivery.delivery_tag)
        processed_ids.add(properties.message_id)
        if len(processed_ids) == PRODUCER_COUNT * ORDERS_PER_PRODUCER:
            all_processed.set()

    with create_connection(f"worker-{index}") as connection:
        channel = connection.channel()
        channel.basic_qos(prefetch_count=500 if REGRESSION == "large-prefetch" else 5)
        channel.basic_consume("shop.orders", handle_delivery, auto_ack=REGRESSION == "auto-ack")
        while not all_processed.is_set():
            connection.process_data_events(0.02)


def serve_price_request():
    with create_connection("pricing") as connection:
        channel = connection.channel()
        channel.basic_qos(prefetch_count=1)
        delivery, request, _ = next(channel.consume("shop.prices"))
        channel.basic_publish("", request.reply_to, b"7", pika.BasicProperties(correlation_id=request.correlation_id))
        channel.basic_ack(delivery.delivery_tag)
        if REGRESSION == "double-ack":
            with suppress(ChannelClosedByBroker):
                channel.basic_ack(delivery.delivery_tag)
                channel.queue_declare("shop.prices", passive=True)


def request_price():
    with create_connection("checkout") as connection:
        channel = connection.channel()
        reply_queue = channel.queue_declare("", exclusive=True).method.queue
        request = pika.BasicProperties(reply_to=reply_queue, correlation_id=uuid.uuid4().hex)
        channel.basic_publish("", "shop.prices", b"?", request)
        next(channel.consume(reply_queue, auto_ack=True))


if __name__ == "__main__":
    declare_topology()
    jobs = [run_producer] * PRODUCER_COUNT + [partial(run_worker, index) for index in range(WORKER_COUNT)]
    jobs += [serve_price_request, request_price]
    random.shuffle(jobs)
    with ThreadPoolExecutor(len(jobs)) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()
