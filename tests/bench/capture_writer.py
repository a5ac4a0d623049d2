"""Writes AMQP 0-9-1 captures directly, for sizes that a real broker would take too long to produce."""

import random
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

CLIENT, BROKER = 0, 1
FIN, SYN, PSH, ACK = 0x01, 0x02, 0x08, 0x10
MAX_SEGMENT_SIZE = 1448
PUBLISH_CHANNEL, CONSUME_CHANNEL = 1, 2
PCAP_HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 262144, 1)
BODY = b'{"pad":"' + b"x" * 90 + b'"}'
# The fields of a close method with reply code 200, no text and no failing method.
NORMAL_CLOSE_FIELDS = struct.pack(">H", 200) + bytes(5)


def encode_short_string(text: bytes) -> bytes:
    return bytes([len(text)]) + text


def encode_long_string(text: bytes) -> bytes:
    return struct.pack(">I", len(text)) + text


def encode_string_entry(name: bytes, value: bytes) -> bytes:
    """Encodes a field table entry whose value is a long string."""
    return encode_short_string(name) + b"S" + encode_long_string(value)


def encode_frame(frame_type: int, channel: int, payload: bytes) -> bytes:
    return struct.pack(">BHI", frame_type, channel, len(payload)) + payload + b"\xce"


def encode_method(channel: int, class_id: int, method_id: int, fields: bytes = b"") -> bytes:
    return encode_frame(1, channel, struct.pack(">HH", class_id, method_id) + fields)


def encode_content(channel: int, property_flags: int, properties: bytes) -> bytes:
    """Encodes a content header frame and one body frame."""
    header = struct.pack(">HHQH", 60, 0, len(BODY), property_flags) + properties
    return encode_frame(2, channel, header) + encode_frame(3, channel, BODY)


def encode_numbered_content(channel: int, message_number: int, headers: bytes = b"") -> bytes:
    """Encodes persistent content whose message id and `tenant` header derive from `message_number`."""
    headers += encode_string_entry(b"tenant", b"t%d" % (message_number % 9))
    properties = encode_long_string(headers) + b"\x02" + encode_short_string(b"m%d" % message_number)
    return encode_content(channel, 0x3080, properties)


def encode_publish(channel: int, exchange: bytes, routing_key: bytes) -> bytes:
    fields = bytes(2) + encode_short_string(exchange) + encode_short_string(routing_key) + bytes(1)
    return encode_method(channel, 60, 40, fields)


def encode_deliver(
    consumer_tag: bytes, tag: int, exchange: bytes, routing_key: bytes, redelivered: bool = False
) -> bytes:
    fields = encode_short_string(consumer_tag) + struct.pack(">QB", tag, redelivered)
    fields += encode_short_string(exchange) + encode_short_string(routing_key)
    return encode_method(CONSUME_CHANNEL, 60, 60, fields)


def encode_ack(channel: int, tag: int, multiple: bool = False) -> bytes:
    return encode_method(channel, 60, 80, struct.pack(">QB", tag, multiple))


def encode_consume(queue: bytes, consumer_tag: bytes) -> bytes:
    fields = bytes(2) + encode_short_string(queue) + encode_short_string(consumer_tag) + bytes(5)
    return encode_method(CONSUME_CHANNEL, 60, 20, fields)


def encode_consume_ok(consumer_tag: bytes) -> bytes:
    return encode_method(CONSUME_CHANNEL, 60, 21, encode_short_string(consumer_tag))


class CaptureWriter:
    """Writes Ethernet packets to a pcap file, 10 microseconds apart."""

    def __init__(self, output: BinaryIO):
        self.output = output
        self.time_micros = 1_700_000_000 * 10**6
        self.message_count = 0
        output.write(PCAP_HEADER)

    def write_packet(self, ip_packet: bytes) -> None:
        self.time_micros += 10
        length = 14 + len(ip_packet)
        self.output.write(struct.pack("<IIII12xH", *divmod(self.time_micros, 10**6), length, length, 8) + ip_packet)


class TcpFlow:
    """A TCP connection whose client endpoint and initial sequence numbers derive from `flow_index`."""

    def __init__(self, capture: CaptureWriter, flow_index: int, port: int = 5672):
        self.capture = capture
        self.sequence_numbers = [flow_index * 7919 % 2**32, flow_index * 104729 % 2**32]
        self.endpoints = [(0x0A010000 + flow_index // 20_000, 33_000 + flow_index % 20_000), (0x0A000001, port)]
        self.write_segment(CLIENT, SYN)
        self.write_segment(BROKER, SYN | ACK)

    def write_segment(self, sender: int, flags: int, payload: bytes = b"") -> None:
        source_address, source_port = self.endpoints[sender]
        destination_address, destination_port = self.endpoints[1 - sender]
        sequence_number = self.sequence_numbers[sender]
        ack_number = self.sequence_numbers[1 - sender] if flags & ACK else 0
        ip_header = struct.pack(
            ">BxHxxHBBxxII", 0x45, 40 + len(payload), 0x4000, 64, 6, source_address, destination_address
        )
        tcp_header = struct.pack(
            ">HHIIBBH4x", source_port, destination_port, sequence_number, ack_number, 0x50, flags, 512
        )
        self.capture.write_packet(ip_header + tcp_header + payload)
        self.sequence_numbers[sender] = (sequence_number + len(payload) + bool(flags & (SYN | FIN))) % 2**32

    def send_bytes(self, sender: int, payload: bytes) -> None:
        for start in range(0, len(payload), MAX_SEGMENT_SIZE):
            end = start + MAX_SEGMENT_SIZE
            self.write_segment(sender, ACK | PSH if end >= len(payload) else ACK, payload[start:end])


class AmqpConnection(TcpFlow):
    """An open connection that publishes with confirms on channel 1, and consumes `queue` on channel 2."""

    def __init__(self, capture: CaptureWriter, flow_index: int, prefetch: int, queue: bytes = b"jobs"):
        super().__init__(capture, flow_index)
        self.last_tag = 0
        start = b"\x00\x09" + b"".join(map(encode_long_string, [b"", b"PLAIN", b"en_US"]))
        start_ok = encode_long_string(encode_string_entry(b"connection_name", b"worker")) + encode_short_string(
            b"PLAIN"
        )
        start_ok += encode_long_string(b"\0app\0x") + encode_short_string(b"en")
        tune = struct.pack(">HIH", 2047, 131072, 60)
        self.send_request(b"AMQP\x00\x00\x09\x01", encode_method(0, 10, 10, start))
        self.send_request(encode_method(0, 10, 11, start_ok), encode_method(0, 10, 30, tune))
        self.send_request(
            encode_method(0, 10, 31, tune) + encode_method(0, 10, 40, encode_short_string(b"/") + bytes(2)),
            encode_method(0, 10, 41, bytes(1)),
        )
        channels = PUBLISH_CHANNEL, CONSUME_CHANNEL
        confirm_select = encode_method(PUBLISH_CHANNEL, 85, 10, b"\x01")
        self.send_request(
            b"".join(encode_method(channel, 20, 10, bytes(1)) for channel in channels) + confirm_select,
            b"".join(encode_method(channel, 20, 11, bytes(4)) for channel in channels),
        )
        self.send_request(
            encode_method(CONSUME_CHANNEL, 60, 10, struct.pack(">IHB", 0, prefetch, 0)) + encode_consume(queue, b"c"),
            encode_method(CONSUME_CHANNEL, 60, 11) + encode_consume_ok(b"c"),
        )

    def send_request(self, request: bytes, response: bytes) -> None:
        self.send_bytes(CLIENT, request)
        self.send_bytes(BROKER, response)

    def add_consumer(self, queue: bytes) -> None:
        """Adds a consumer of `queue` whose tag is the queue's name."""
        self.send_request(encode_consume(queue, queue), encode_consume_ok(queue))

    def transfer_messages(self, count: int, distinct_keys: bool = False) -> range:
        """Publishes, confirms and delivers `count` messages, and returns their delivery tags."""
        tags = range(self.last_tag + 1, self.last_tag + count + 1)
        publishes, deliveries = [], []
        for message_number, tag in enumerate(tags, self.capture.message_count):
            routing_key = b"user.%d" % (message_number if distinct_keys else 7)
            publishes.append(encode_publish(PUBLISH_CHANNEL, b"events", routing_key))
            publishes.append(encode_numbered_content(PUBLISH_CHANNEL, message_number))
            deliveries.append(encode_deliver(b"c", tag, b"events", routing_key))
            deliveries.append(encode_numbered_content(CONSUME_CHANNEL, message_number))
        self.last_tag += count
        self.capture.message_count += count
        confirm = encode_ack(PUBLISH_CHANNEL, self.last_tag, multiple=True)
        self.send_request(b"".join(publishes), confirm + b"".join(deliveries))
        return tags

    def ack_tags(self, tags: Iterable[int]) -> None:
        self.send_bytes(CLIENT, b"".join(encode_ack(CONSUME_CHANNEL, tag) for tag in tags))

    def close(self) -> None:
        self.send_request(encode_method(0, 10, 50, NORMAL_CLOSE_FIELDS), encode_method(0, 10, 51))
        self.write_segment(CLIENT, FIN | ACK)


def read_records(path: Path) -> Iterator[bytes]:
    """Yields each record of the little-endian pcap file at `path`, with its header."""
    with path.open("rb") as capture:
        capture.read(len(PCAP_HEADER))
        while header := capture.read(16):
            yield header + capture.read(struct.unpack_from("<I", header, 8)[0])


def copy_with_loss(input_path: Path, output_path: Path, loss_rate: float) -> None:
    """Copies a capture, dropping each packet with probability `loss_rate`. The choice is seeded."""
    generator = random.Random(1)
    with output_path.open("wb") as output:
        output.write(PCAP_HEADER)
        output.writelines(record for record in read_records(input_path) if generator.random() >= loss_rate)
