"""Healthy traffic. Any error or warning is a false positive."""

import datetime
import decimal
import subprocess
import time
import uuid
from contextlib import suppress

import pika
from pika import BasicProperties, spec
from pika.exceptions import AMQPError

from recorder import PASSWORD, URL, register_scenario
from scenarios.support import (
    PIKA,
    fill_queue,
    open_connection,
    publish_messages,
    receive_delivery,
    receive_tags,
    recreate_queue,
    send_raw_bytes,
    start_consumer,
)


@register_scenario(PIKA, never=["*"])
def healthy_work_queue():
    """A producer with confirms and a consumer with prefetch, acking singly and in batches."""
    with open_connection("orders-api") as producer, open_connection("orders-worker") as consumer:
        publish_channel = producer.channel()
        publish_channel.exchange_declare("orders", "topic", durable=True)
        recreate_queue(publish_channel, "orders.created")
        publish_channel.queue_bind("orders.created", "orders", "order.*.created")
        publish_channel.confirm_delivery()
        channel, deliveries = start_consumer(consumer, "orders.created")
        publish_messages(publish_channel, "order.eu.created", 40, "orders")
        for _ in range(20):
            channel.basic_ack(*receive_tags(consumer, deliveries, 1))
        for _ in range(4):
            channel.basic_ack(receive_tags(consumer, deliveries, 5)[-1], multiple=True)


@register_scenario(PIKA)
def healthy_every_field():
    """Every basic property, nested tables, an empty body, a body of three frames, and the rarer methods."""
    with open_connection() as connection:
        channel = connection.channel()
        channel.exchange_declare("outer", "fanout", durable=True)
        channel.exchange_declare("inner", "headers", durable=True, internal=True)
        channel.exchange_bind("inner", "outer")
        recreate_queue(channel, "größe.заказы", **{"x-max-priority": 5})
        channel.queue_bind("größe.заказы", "inner", arguments={"x-match": "any", "kind": "invoice"})
        headers = {
            "kind": "invoice",
            "yes": True,
            "negative": -7,
            "big": 2**40,
            "none": None,
            "raw": b"\xff\xce\x00",
            "price": decimal.Decimal("12.34"),
            "when": datetime.datetime(2026, 5, 4, 3, 2, 1),
            "list": [1, "two", {"three": 3}],
            "nested": {"deeper": {"emoji": "🐇"}},
        }
        properties = BasicProperties(
            content_type="text/plain",
            content_encoding="utf-8",
            headers=headers,
            delivery_mode=2,
            priority=3,
            correlation_id="corr-1",
            reply_to="replies",
            expiration="60000",
            message_id=None,
            timestamp=1777863721,
            type="invoice",
            user_id="app",
            app_id="billing",
        )
        channel.confirm_delivery()
        for body in (b"", b"\xce" * 300_000, b"\x08\x00\x00\x00\x00\x00\x00\xce" * 4):
            channel.basic_publish("outer", "", body, properties)
            channel.basic_ack(channel.basic_get("größe.заказы")[0].delivery_tag)
        channel.basic_get("größe.заказы")
        channel.queue_purge("größe.заказы")
        channel.queue_unbind("größe.заказы", "inner", arguments={"x-match": "any", "kind": "invoice"})
        channel.exchange_unbind("inner", "outer")
        channel.exchange_delete("inner")
        channel.flow(True)


@register_scenario(PIKA, never=["*"])
def healthy_idle():
    """A two-second heartbeat; the client sends one message, then idles for twelve seconds."""
    with open_connection(heartbeat=2) as connection:
        connection.sleep(1.1)
        fill_queue(connection, "idle", 1)
        connection.sleep(12)


@register_scenario(PIKA)
def healthy_rpc():
    """Request and reply over direct reply-to, matched by correlation id."""
    with open_connection("rpc-server") as server, open_connection("rpc-client") as client:
        recreate_queue(server.channel(), "prices")
        server_channel, requests = start_consumer(server, "prices", 1)
        client_channel, replies = start_consumer(client, "amq.rabbitmq.reply-to", 0, auto_ack=True)
        for _ in range(5):
            publish_messages(
                client_channel, "prices", reply_to="amq.rabbitmq.reply-to", correlation_id=str(uuid.uuid4())
            )
            method, properties, _ = receive_delivery(server, requests)
            time.sleep(0.02)
            publish_messages(server_channel, properties.reply_to, correlation_id=properties.correlation_id)
            server_channel.basic_ack(method.delivery_tag)
            receive_delivery(client, replies)


@register_scenario(PIKA)
def healthy_reply_shares_tag():
    """Direct replies and an ordinary delivery share a channel. Brokers before 4.2 give them all tag 1."""
    with open_connection("rpc-server") as server, open_connection("rpc-client") as client:
        recreate_queue(server.channel(), "prices")
        fill_queue(client, "notices", 0)
        server_channel, requests = start_consumer(server, "prices", 1)
        channel, deliveries = start_consumer(client, "amq.rabbitmq.reply-to", auto_ack=True)
        channel.basic_consume("notices", lambda _, *delivery: deliveries.append(delivery))
        for _ in range(2):
            publish_messages(channel, "prices", reply_to="amq.rabbitmq.reply-to")
            method, properties, _ = receive_delivery(server, requests)
            publish_messages(server_channel, properties.reply_to)
            server_channel.basic_ack(method.delivery_tag)
            receive_delivery(client, deliveries)
        publish_messages(server_channel, "notices")
        channel.basic_ack(*receive_tags(client, deliveries, 1))
        channel.basic_qos(prefetch_count=10)


@register_scenario(PIKA, never=["duplicate-delivery", "ttl-head-of-line"])
def healthy_retry_queue():
    """One message fails three times, waits out each in a TTL queue, and succeeds on its fourth delivery."""
    with open_connection("mailer") as connection:
        recreate_queue(
            connection.channel(),
            "emails.wait",
            **{"x-message-ttl": 200, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "emails"},
        )
        fill_queue(
            connection, "emails", 1, **{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "emails.wait"}
        )
        channel, deliveries = start_consumer(connection, "emails")
        for _ in range(3):
            channel.basic_nack(*receive_tags(connection, deliveries, 1), requeue=False)
        channel.basic_ack(*receive_tags(connection, deliveries, 1))


@register_scenario(PIKA)
def healthy_rollback_then_ack():
    """An ack is rolled back and sent again. The broker accepts it: this is no double ack."""
    with open_connection() as connection:
        fill_queue(connection, "ledger", 1)
        channel, deliveries = start_consumer(connection, "ledger")
        channel.tx_select()
        (tag,) = receive_tags(connection, deliveries, 1)
        channel.basic_ack(tag)
        channel.tx_rollback()
        channel.basic_ack(tag)
        channel.tx_commit()


@register_scenario(PIKA)
def healthy_same_tags():
    """Tag 1 is acked four times, all legal: on two channels, on a reopened channel, and by a broker's confirm."""
    with open_connection() as connection:
        for queue in ("left", "right"):
            fill_queue(connection, queue, 1)
        left_channel, left_deliveries = start_consumer(connection, "left")
        right_channel, right_deliveries = start_consumer(connection, "right")
        for channel, deliveries in [(left_channel, left_deliveries), (right_channel, right_deliveries)]:
            channel.basic_ack(*receive_tags(connection, deliveries, 1))
        left_channel.close()
        channel, deliveries = start_consumer(connection, "left")
        channel.confirm_delivery()
        publish_messages(channel, "left")
        channel.basic_ack(*receive_tags(connection, deliveries, 1))


@register_scenario(PIKA)
def healthy_ack_everything():
    """Acks out of order, an ack after basic.cancel, and tag 0 with multiple, which settles all that is left."""
    with open_connection() as connection:
        fill_queue(connection, "batch", 6)
        channel, deliveries = start_consumer(connection, "batch", consumer_tag="batcher")
        receive_tags(connection, deliveries, 6)
        channel.basic_ack(2)
        channel.basic_ack(3, multiple=True)
        channel.basic_cancel("batcher")
        channel.basic_ack(5)
        channel.basic_ack(0, multiple=True)
        channel.basic_qos(prefetch_count=10)


@register_scenario(PIKA)
def healthy_passive_probe():
    """A passive declare asks whether a queue exists; its 404 is an answer, and the client then declares it."""
    with open_connection() as connection:
        connection.channel().queue_delete("maybe")
        with suppress(AMQPError):
            connection.channel().queue_declare("maybe", passive=True)
        connection.channel().queue_declare("maybe", durable=True)


@register_scenario(PIKA)
def healthy_seven_opens():
    """Channels 6 to 12 are opened in one TCP segment of 91 bytes."""
    with open_connection() as connection:
        for _ in range(5):
            connection.channel()
        send_raw_bytes(
            connection,
            b"".join(
                pika.frame.Method(channel_number, spec.Channel.Open()).marshal() for channel_number in range(6, 13)
            ),
        )


@register_scenario("amqplib 2.4.4 (Node.js)")
def healthy_channel_burst():
    """Twelve channels opened at once, then 300 pipelined publishes that the broker confirms in batches."""
    subprocess.run(
        [
            "node",
            "-e",
            """
      (async () => {
        const connection = await require('amqplib').connect(process.argv[1]);
        const channels = await Promise.all([...Array(12)].map(() => connection.createConfirmChannel()));
        const [publishChannel, consumeChannel] = channels;
        await publishChannel.deleteQueue('burst');
        await publishChannel.assertQueue('burst', {durable: true});
        await consumeChannel.prefetch(50);
        let remaining = 300, resolveDone;
        const done = new Promise(resolve => resolveDone = resolve);
        await consumeChannel.consume('burst', message => {
          consumeChannel.ack(message);
          if (!--remaining) resolveDone();
        });
        for (let i = 0; i < 300; i++)
          publishChannel.sendToQueue('burst', Buffer.from(`job ${i}`), {persistent: true});
        await publishChannel.waitForConfirms();
        await done;
        for (const channel of channels) await channel.close();
        await connection.close();
      })()""",
            URL,
        ],
        check=True,
    )


@register_scenario("php-amqplib 3.5.3", never=["out-of-order", "durability-mismatch"])
def healthy_consistent_hash():
    """A consistent-hash exchange spreads 100 routing keys over five queues, each with one consumer."""
    subprocess.run(
        [
            "php",
            "-d",
            "error_reporting=1",
            "-r",
            r"""
      require 'PhpAmqpLib/autoload.php';
      $connection = new PhpAmqpLib\Connection\AMQPStreamConnection('127.0.0.1', 5672, 'app', $argv[1]);
      $channel = $connection->channel();
      $channel->exchange_declare('users', 'x-consistent-hash', false, true, false);
      $channel->basic_qos(0, 20, false);
      $remaining = 100;
      foreach (range(1, 5) as $index) {
        $channel->queue_delete("users.$index");
        $channel->queue_declare("users.$index", false, true, false, false);
        $channel->queue_bind("users.$index", 'users', '1');
        $channel->basic_consume("users.$index", '', false, false, false, false,
          function ($message) use (&$remaining) { $message->ack(); $remaining--; });
      }
      foreach (range(1, 100) as $user)
        $channel->basic_publish(
          new PhpAmqpLib\Message\AMQPMessage("user $user", ['delivery_mode' => 2]), 'users', "$user");
      while ($remaining) $channel->wait();
      $channel->close();
      $connection->close();""",
            PASSWORD,
        ],
        check=True,
    )
