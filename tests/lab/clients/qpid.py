"""Scenarios for Qpid Proton. usage: LAB_URL=amqp://... qpid.py MODE [ARGUMENT...]"""

import json
import os
import sys
import time
from contextlib import closing, suppress

from proton import ConnectionException, Delivery, Message, Timeout
from proton.reactor import AtMostOnce, Container
from proton.utils import BlockingConnection, LinkDetached

QUEUE_ADDRESS = "/queues/parcels"


def open_connection(name, **options):
    container = Container()
    container.container_id = name
    url = os.environ["LAB_URL"]
    return closing(BlockingConnection(url, container=container, allowed_mechs="PLAIN", **options))


def process_events(seconds, *connections):
    """Processes I/O on `connections` for `seconds`."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for connection in connections:
            with suppress(Timeout):
                connection.wait(lambda: False, timeout=0.05)


def build_message(index, **fields):
    defaults = {"id": f"parcel-{index}", "durable": True, "properties": {"weight": 1.5}, "body": {"parcel": index}}
    return Message(**defaults | fields)


def fill_queue(count, options=None, **fields):
    """Sends `count` messages to the queue on a new connection. `fields` override the message defaults."""
    with open_connection("parcels-api") as connection:
        sender = connection.create_sender(QUEUE_ADDRESS, options=options)
        for index in range(count):
            sender.send(build_message(index, **fields))
        sender.close()


def accept_messages(receiver, count):
    for _ in range(count):
        receiver.receive()
        receiver.accept()


def run_work_queue():
    with (
        open_connection("parcels-api", heartbeat=4) as producer,
        open_connection("parcels-worker", heartbeat=4) as consumer,
    ):
        sender = producer.create_sender(QUEUE_ADDRESS)
        receiver = consumer.create_receiver(QUEUE_ADDRESS, credit=5)
        for index in range(12):
            if index in (4, 8):
                process_events(6, producer, consumer)
            sender.send(build_message(index))
            accept_messages(receiver, 1)
            process_events(0.01, consumer)
        sender.close()
        receiver.close()


def run_large_message():
    fill_queue(1, body=bytes(range(256)) * 120, inferred=True)
    fill_queue(1, id="parcel-1")
    with open_connection("parcels-worker", max_frame_size=4096) as consumer:
        accept_messages(consumer.create_receiver(QUEUE_ADDRESS, credit=5), 2)


def run_presettled():
    fill_queue(8, options=AtMostOnce())
    with open_connection("parcels-worker") as consumer:
        receiver = consumer.create_receiver(QUEUE_ADDRESS, credit=5, options=AtMostOnce())
        for _ in range(8):
            receiver.receive()
        process_events(35, consumer)


def run_batches():
    fill_queue(12)
    with open_connection("parcels-worker") as consumer:
        receiver = consumer.create_receiver(QUEUE_ADDRESS, credit=0)
        for _ in range(4):
            receiver.flow(3)
            consumer.wait(lambda: receiver.fetcher.has_message == 3)
            accept_buffered_messages(receiver)
            process_events(0.05, consumer)
        receiver.drain(3)
        consumer.wait(lambda: not receiver.draining())


def accept_buffered_messages(receiver):
    """Accepts the buffered messages. Unlike receive(), this grants no link credit."""
    while receiver.fetcher.has_message:
        receiver.fetcher.pop()
        receiver.accept()


def run_release_loop():
    fill_queue(1)
    with open_connection("parcels-worker") as consumer:
        receiver = consumer.create_receiver(QUEUE_ADDRESS, credit=5)
        for _ in range(30):
            receiver.receive()
            receiver.release(delivered=False)
        accept_messages(receiver, 1)


def run_modified_loop():
    fill_queue(1)
    with open_connection("parcels-worker") as consumer, suppress(Timeout):
        receiver = consumer.create_receiver(QUEUE_ADDRESS, credit=5)
        while receiver.receive(timeout=2):
            receiver.fetcher.unsettled[0].local.failed = True
            receiver.settle(Delivery.MODIFIED)


def run_overflow():
    with open_connection("parcels-api") as producer:
        sender = producer.create_sender(QUEUE_ADDRESS)
        print(*(sender.send(build_message(index), error_states=[]).remote_state for index in range(6)))


def run_missing_address():
    with open_connection("parcels-api") as producer:
        try:
            producer.create_sender("/exchanges/parcles/created")
        except LinkDetached as error:
            print(error)


def run_stuck_delivery():
    with open_connection("parcels-api") as producer, open_connection("parcels-worker") as consumer:
        sender = producer.create_sender(QUEUE_ADDRESS)
        receiver = consumer.create_receiver(QUEUE_ADDRESS, credit=5)
        for index in range(20):
            sender.send(build_message(index))
            receiver.receive()
            if index == 2:
                receiver.fetcher.unsettled.pop()
            else:
                receiver.accept()
            process_events(0.01, consumer)
            process_events(2.1 if index > 2 else 0, producer, consumer)


def run_blocked_handler():
    fill_queue(1)
    with suppress(ConnectionException), open_connection("parcels-worker", heartbeat=4) as consumer:
        receiver = consumer.create_receiver(QUEUE_ADDRESS, credit=5)
        receiver.receive()
        time.sleep(15)
        receiver.accept()
        process_events(1, consumer)


def send_data_sections(count, id_mode):
    """Sends `count` JSON messages as data sections, which a 0-9-1 consumer receives as the body.

    The messages have ids only if `id_mode` is "ids".
    """
    with open_connection("parcels-api") as producer:
        sender = producer.create_sender("/exchanges/amq.topic/parcel.created")
        for index in range(int(count)):
            fields = {"body": json.dumps({"parcel": index}).encode(), "content_type": "application/json"}
            sender.send(build_message(index, inferred=True, **fields, **({} if id_mode == "ids" else {"id": None})))


def send_value_sections():
    fill_queue(3)


def receive_messages(count):
    with open_connection("parcels-worker") as consumer:
        accept_messages(consumer.create_receiver(QUEUE_ADDRESS, credit=5), int(count))


MODES = {
    "work-queue": run_work_queue,
    "large-message": run_large_message,
    "presettled": run_presettled,
    "batches": run_batches,
    "release-loop": run_release_loop,
    "modified-loop": run_modified_loop,
    "overflow": run_overflow,
    "missing-address": run_missing_address,
    "stuck-delivery": run_stuck_delivery,
    "blocked-handler": run_blocked_handler,
    "send": send_data_sections,
    "send-values": send_value_sections,
    "receive": receive_messages,
}

MODES[sys.argv[1]](*sys.argv[2:])
