"""The synthetic workloads of the benchmark. Each function writes one traffic pattern of a given size."""

import random
import struct

from capture_writer import (
    ACK,
    BROKER,
    CLIENT,
    FIN,
    NORMAL_CLOSE_FIELDS,
    AmqpConnection,
    CaptureWriter,
    TcpFlow,
    encode_ack,
    encode_content,
    encode_deliver,
    encode_long_string,
    encode_method,
    encode_numbered_content,
    encode_publish,
    encode_short_string,
    encode_string_entry,
)


def write_steady_flow(capture: CaptureWriter, message_count: int, distinct_keys: bool = False) -> None:
    connection = AmqpConnection(capture, 0, prefetch=100)
    for _ in range(message_count // 100):
        connection.ack_tags(connection.transfer_messages(100, distinct_keys))
    connection.close()


def write_distinct_keys(capture: CaptureWriter, message_count: int) -> None:
    write_steady_flow(capture, message_count, distinct_keys=True)


def write_unsettled_tags(capture: CaptureWriter, message_count: int) -> None:
    """Delivers every message before the first ack, and then acks them in random order."""
    connection = AmqpConnection(capture, 0, prefetch=0)
    tags = [tag for _ in range(message_count // 100) for tag in connection.transfer_messages(100)]
    random.Random(1).shuffle(tags)
    for start in range(0, message_count, 50):
        connection.ack_tags(tags[start : start + 50])
    connection.close()


def write_concurrent_connections(capture: CaptureWriter, connection_count: int) -> None:
    connections = [AmqpConnection(capture, index, prefetch=10) for index in range(connection_count)]
    for connection in connections:
        connection.ack_tags(connection.transfer_messages(3))
    for connection in connections:
        connection.close()


def write_other_traffic(capture: CaptureWriter, flow_count: int) -> None:
    """One packet in a hundred is AMQP. Odd flows are HTTP, and even flows are random bytes."""
    connection = AmqpConnection(capture, 0, prefetch=100)
    noise = random.Random(1).randbytes(1448 * 30)
    for index in range(1, flow_count + 1):
        flow = TcpFlow(capture, index, port=8080)
        flow.send_bytes(CLIENT, b"GET / HTTP/1.1\r\nHost: shop\r\n\r\n" if index % 2 else noise[index % 900 :][:400])
        flow.send_bytes(BROKER, (b"HTTP/1.1 200 OK\r\n\r\n" if index % 2 else b"") + noise[index % 1400 :])
        flow.write_segment(CLIENT, FIN | ACK)
        if index % 9 == 0:
            connection.ack_tags(connection.transfer_messages(3))
    connection.close()


def write_connection_churn(capture: CaptureWriter, connection_count: int) -> None:
    for index in range(connection_count):
        connection = AmqpConnection(capture, index, prefetch=10)
        connection.ack_tags(connection.transfer_messages(1))
        connection.close()
        capture.time_micros += 1000


def write_channel_churn(capture: CaptureWriter, channel_count: int) -> None:
    """Opens a channel, declares a queue, publishes once and closes the channel, `channel_count` times."""
    connection = AmqpConnection(capture, 0, prefetch=10)
    queue = encode_short_string(b"jobs")
    declare = encode_method(3, 50, 10, bytes(2) + queue + b"\x02" + bytes(4))
    for index in range(channel_count):
        connection.send_request(encode_method(3, 20, 10, bytes(1)), encode_method(3, 20, 11, bytes(4)))
        connection.send_request(declare, encode_method(3, 50, 11, queue + bytes(8)))
        publish = encode_publish(3, b"", b"jobs") + encode_numbered_content(3, index)
        connection.send_request(publish + encode_method(3, 20, 40, NORMAL_CLOSE_FIELDS), encode_method(3, 20, 41))


def open_queue_consumers(capture: CaptureWriter, queue_count: int) -> tuple[AmqpConnection, list[bytes]]:
    """Returns a connection that consumes `queue_count` queues, and their names."""
    connection = AmqpConnection(capture, 0, prefetch=10)
    queues = [b"q-%d" % index for index in range(queue_count)]
    for queue in queues:
        connection.add_consumer(queue)
    return connection, queues


def write_many_queues(capture: CaptureWriter, message_count: int) -> None:
    connection, queues = open_queue_consumers(capture, 10_000)
    for tag in range(1, message_count + 1):
        queue = queues[tag * 7 % len(queues)]
        publish = encode_publish(1, b"", queue) + encode_numbered_content(1, tag)
        delivery = encode_deliver(queue, tag, b"", queue) + encode_numbered_content(2, tag)
        connection.send_request(publish, encode_ack(1, tag) + delivery)
        connection.ack_tags([tag])


def write_fan_out(capture: CaptureWriter, message_count: int) -> None:
    connection, queues = open_queue_consumers(capture, 100)
    for index in range(message_count):
        tags = range(index * len(queues) + 1, (index + 1) * len(queues) + 1)
        deliveries = (
            encode_deliver(queue, tag, b"all", b"") + encode_numbered_content(2, index)
            for queue, tag in zip(queues, tags, strict=True)
        )
        publish = encode_publish(1, b"all", b"") + encode_numbered_content(1, index)
        connection.send_request(publish, encode_ack(1, index + 1) + b"".join(deliveries))
        connection.ack_tags(tags)


def open_fan_out(capture: CaptureWriter) -> tuple[AmqpConnection, AmqpConnection]:
    """Binds the queues `jobs` and `slow` to the fanout exchange `events`. Returns a connection that consumes each."""
    fast, slow = (AmqpConnection(capture, index, 100, queue) for index, queue in enumerate([b"jobs", b"slow"]))
    exchange = encode_short_string(b"events")
    # Both declarations end with the `durable` flag and an empty table of arguments.
    durable = b"\x02" + bytes(4)
    declare_exchange = encode_method(1, 40, 10, bytes(2) + exchange + encode_short_string(b"fanout") + durable)
    fast.send_request(declare_exchange, encode_method(1, 40, 11))
    for queue in map(encode_short_string, [b"jobs", b"slow"]):
        declare_queue = encode_method(1, 50, 10, bytes(2) + queue + durable)
        fast.send_request(declare_queue, encode_method(1, 50, 11, queue + bytes(8)))
        fast.send_request(encode_method(1, 50, 20, bytes(2) + queue + exchange + bytes(6)), encode_method(1, 50, 21))
    return fast, slow


def consume_fan_out_copies(connection: AmqpConnection, count: int) -> None:
    """Delivers and acks the next `count` of the messages that `transfer_messages` published on another connection."""
    tags = range(connection.last_tag + 1, connection.last_tag + count + 1)
    connection.last_tag += count
    deliveries = (encode_deliver(b"c", tag, b"events", b"user.7") + encode_numbered_content(2, tag - 1) for tag in tags)
    connection.send_bytes(BROKER, b"".join(deliveries))
    connection.ack_tags(tags)


def write_pending_copies(capture: CaptureWriter, message_count: int) -> None:
    """One queue acks each message at once. A second one delivers its copies only after the last publish."""
    fast, slow = open_fan_out(capture)
    for _ in range(message_count // 100):
        fast.ack_tags(fast.transfer_messages(100))
    for _ in range(message_count // 100):
        consume_fan_out_copies(slow, 100)


def write_slow_subscriber(capture: CaptureWriter, message_count: int) -> None:
    """Two queues receive 1,000 messages a second, and the consumer of one handles half of them."""
    fast, slow = open_fan_out(capture)
    start_micros = capture.time_micros
    for batch_index in range(message_count // 100):
        capture.time_micros = start_micros + batch_index * 100_000
        fast.ack_tags(fast.transfer_messages(100))
        consume_fan_out_copies(slow, 50)


def write_requeue_loop(capture: CaptureWriter, delivery_count: int) -> None:
    """Ten messages are delivered and rejected with `requeue` in turn."""
    connection = AmqpConnection(capture, 0, prefetch=10)
    for tag in range(1, delivery_count + 1):
        deliver = encode_deliver(b"c", tag, b"", b"jobs", redelivered=tag > 10)
        connection.send_bytes(BROKER, deliver + encode_numbered_content(2, tag % 10))
        connection.send_bytes(CLIENT, encode_method(2, 60, 90, struct.pack(">QB", tag, True)))


def write_polling(capture: CaptureWriter, poll_count: int) -> None:
    connection = AmqpConnection(capture, 0, prefetch=10)
    basic_get = encode_method(1, 60, 70, bytes(2) + encode_short_string(b"idle") + bytes(1))
    for _ in range(poll_count):
        connection.send_request(basic_get, encode_method(1, 60, 72, bytes(1)))


def write_rpc_calls(capture: CaptureWriter, call_count: int) -> None:
    caller = AmqpConnection(capture, 0, prefetch=10)
    server = AmqpConnection(capture, 1, prefetch=10)
    caller.add_consumer(b"replies")
    for tag in range(1, call_count + 1):
        correlation_id = encode_short_string(b"%d" % tag)
        # Each is the property flags and the properties: `correlation_id`, and for a request also `reply_to`.
        request = 0x0600, correlation_id + encode_short_string(b"replies")
        reply = 0x0400, correlation_id
        caller.send_request(encode_publish(1, b"", b"jobs") + encode_content(1, *request), encode_ack(1, tag))
        server.send_bytes(BROKER, encode_deliver(b"c", tag, b"", b"jobs") + encode_content(2, *request))
        publish_reply = encode_publish(1, b"", b"replies") + encode_content(1, *reply)
        server.send_request(publish_reply + encode_ack(2, tag), encode_ack(1, tag))
        caller.send_bytes(BROKER, encode_deliver(b"replies", tag, b"", b"replies") + encode_content(2, *reply))
        caller.ack_tags([tag])


def write_returned_messages(capture: CaptureWriter, message_count: int) -> None:
    connection = AmqpConnection(capture, 0, prefetch=10)
    fields = struct.pack(">H", 312) + b"".join(map(encode_short_string, [b"NO_ROUTE", b"events", b"lost"]))
    basic_return = encode_method(1, 60, 50, fields)
    for tag in range(1, message_count + 1):
        content = encode_numbered_content(1, tag)
        connection.send_request(
            encode_publish(1, b"events", b"lost") + content, basic_return + content + encode_ack(1, tag)
        )


def write_dead_letters(capture: CaptureWriter, message_count: int) -> None:
    """Each message expires in the queue `wait` and is delivered from `jobs` with an `x-death` header."""
    entry = encode_short_string(b"count") + b"l" + struct.pack(">Q", 1)
    for name, value in (b"reason", b"expired"), (b"queue", b"wait"), (b"exchange", b""):
        entry += encode_string_entry(name, value)
    entry += encode_short_string(b"routing-keys") + b"A" + encode_long_string(b"S" + encode_long_string(b"wait"))
    x_death = encode_short_string(b"x-death") + b"A" + encode_long_string(b"F" + encode_long_string(entry))
    connection = AmqpConnection(capture, 0, prefetch=10)
    for tag in range(1, message_count + 1):
        publish = encode_publish(1, b"", b"wait") + encode_numbered_content(1, tag)
        delivery = encode_deliver(b"c", tag, b"", b"jobs") + encode_numbered_content(2, tag, x_death)
        connection.send_request(publish, encode_ack(1, tag) + delivery)
        connection.ack_tags([tag])
