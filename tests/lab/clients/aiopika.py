"""Scenarios for aio-pika. usage: LAB_URL=amqp://... python3 aiopika.py MODE"""

import asyncio
import gzip
import json
import os
import sys

import aio_pika
import cbor2
import msgpack


async def publish_message(channel, queue, body, **properties):
    await channel.default_exchange.publish(aio_pika.Message(body, delivery_mode=2, **properties), queue)


async def fill_queue(connection, queue, count, arguments=None):
    """Declares `queue` and publishes `count` messages to it on a new channel. Returns the channel."""
    channel = await connection.channel()
    await channel.declare_queue(queue, durable=True, arguments=arguments)
    for index in range(count):
        await publish_message(channel, queue, b"reading %d" % index)
    return channel


async def start_consumer(connection, queue, prefetch=5):
    """Consumes `queue` on a new channel. Returns the channel and an asyncio.Queue of its deliveries."""
    channel = await connection.channel()
    deliveries = asyncio.Queue()
    await channel.set_qos(prefetch)
    await (await channel.get_queue(queue)).consume(deliveries.put)
    return channel, deliveries


async def run_work_queue(connection):
    publish_channel = await fill_queue(connection, "readings", 0)
    _, deliveries = await start_consumer(connection, "readings")
    for idle_seconds in (4.7, 4.7, 0.1):
        await asyncio.gather(
            *(publish_message(publish_channel, "readings", b"reading %d" % index) for index in range(4))
        )
        for _ in range(4):
            await (await deliveries.get()).ack()
        await asyncio.sleep(idle_seconds)


async def run_batch_ack(connection):
    publish_channel = await fill_queue(connection, "readings", 0)
    _, deliveries = await start_consumer(connection, "readings", 100)
    for index in range(1, 43):
        await publish_message(publish_channel, "readings", b"reading %d" % index)
        message = await deliveries.get()
        await asyncio.sleep(2.5)
        if index % 14 == 0:
            await message.ack(multiple=True)


async def run_body_formats(connection):
    publish_channel = await fill_queue(connection, "readings", 0)
    _, deliveries = await start_consumer(connection, "readings")
    value = {"sensor": "kühlraum-7", "celsius": -18.5, "ok": True, "history": [1, 2, 3], "fault": None}
    for body, content_type, encoding in [
        (json.dumps(value).encode(), "application/json", None),
        (gzip.compress(json.dumps(value).encode()), "application/json", "gzip"),
        (msgpack.packb(value), "application/msgpack", None),
        (cbor2.dumps(value), "application/cbor", None),
    ]:
        await publish_message(publish_channel, "readings", body, content_type=content_type, content_encoding=encoding)
        await (await deliveries.get()).ack()


async def run_stale_ack_reopen(connection):
    await fill_queue(connection, "readings", 4)
    channel, deliveries = await start_consumer(connection, "readings", 1)
    for _ in range(2):
        await (await deliveries.get()).ack()
    stale_delivery = await deliveries.get()
    await channel.close()
    reopened_channel = await connection.channel(channel_number=2)
    await reopened_channel.set_qos(1)
    await (await reopened_channel.get_queue("readings")).consume(deliveries.put)
    await deliveries.get()
    await (await reopened_channel.get_underlay_channel()).basic_ack(stale_delivery.delivery_tag)


async def run_consumer_timeout(connection):
    await fill_queue(connection, "reports", 3, {"x-queue-type": "quorum", "x-consumer-timeout": 2000})
    _, deliveries = await start_consumer(connection, "reports", 2)
    await (await deliveries.get()).ack()
    await asyncio.sleep(5)


async def run_large_message(connection):
    try:
        await publish_message(await fill_queue(connection, "scans", 1), "scans", bytes(30_000))
    except aio_pika.AMQPException as error:
        print(error)


MODES = {
    "work-queue": run_work_queue,
    "batch-ack": run_batch_ack,
    "body-formats": run_body_formats,
    "stale-ack-reopen": run_stale_ack_reopen,
    "consumer-timeout": run_consumer_timeout,
    "large-message": run_large_message,
}


async def main(mode):
    heartbeat = {"work-queue": 2, "batch-ack": 10}.get(mode, 60)
    async with await aio_pika.connect(f"{os.environ['LAB_URL']}?name=telemetry&heartbeat={heartbeat}") as connection:
        await MODES[mode](connection)
        await asyncio.sleep(0.2)


asyncio.run(main(sys.argv[1]))
