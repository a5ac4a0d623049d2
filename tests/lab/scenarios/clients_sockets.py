"""Other protocols and AMQP 0-8, encoded without a client library and written directly to a socket."""

import socket
import struct
import time
from contextlib import suppress

from recorder import PASSWORD
from scenarios.programs import (
    V3_10,
    V3_13,
    V4_1,
    V4_2,
    register_client_scenario,
)

SOCKETS = "Python sockets"
EXPECT_WRONG_PROTOCOL = {"must": ["wrong-protocol"], "count_frames": False}
AMQP_0_8_HEADER = b"AMQP\x01\x01\x08\x00"


def send_and_drain(data):
    """Sends `data` to the AMQP port, and reads until the broker closes the connection."""
    with socket.create_connection(("127.0.0.1", 5672), timeout=15) as broker_socket, suppress(ConnectionError):
        broker_socket.sendall(data)
        while broker_socket.recv(100):
            pass


def prefix_length(length_format, data):
    """Returns `data` preceded by its length in the struct format `length_format`."""
    return struct.pack(length_format, len(data)) + data


@register_client_scenario(SOCKETS, V4_2, **EXPECT_WRONG_PROTOCOL)
def socket_mqtt_on_amqp_port():
    """An MQTT 3.1.1 CONNECT, with a password, goes to the AMQP port."""
    credentials = b"".join(prefix_length(">H", text) for text in (b"sensor-7", b"app", PASSWORD.encode()))
    send_and_drain(b"\x10" + prefix_length("B", prefix_length(">H", b"MQTT") + b"\x04\xc2\x00\x3c" + credentials))


@register_client_scenario(SOCKETS, V3_13, **EXPECT_WRONG_PROTOCOL)
def socket_stomp_on_amqp_port():
    """A STOMP CONNECT, with a password, goes to the AMQP port."""
    send_and_drain(f"CONNECT\naccept-version:1.2\nhost:/\nlogin:app\npasscode:{PASSWORD}\n\n\0".encode())


@register_client_scenario(SOCKETS, V4_2, **EXPECT_WRONG_PROTOCOL)
def socket_kafka_on_amqp_port():
    """A Kafka ApiVersions request, version 3, goes to the AMQP port."""
    header = struct.pack(">HHI", 18, 3, 1) + prefix_length(">H", b"producer-1") + b"\0"
    send_and_drain(prefix_length(">I", header + b"\x12apache-kafka-java\x063.7.0\0"))


@register_client_scenario(SOCKETS, V4_2, **EXPECT_WRONG_PROTOCOL)
def socket_amqp_0_8_refused():
    """A client asks a 4.x broker for AMQP 0-8."""
    send_and_drain(AMQP_0_8_HEADER)


@register_client_scenario(SOCKETS, V4_1, never=["*"])
def socket_healthy_tcp_check():
    """A load balancer's health check connects six times and sends nothing. Three end with FIN, three with a reset."""
    for index in range(6):
        with socket.create_connection(("127.0.0.1", 5672)) as broker_socket:
            broker_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", index % 2, 0))
        time.sleep(0.5)


@register_client_scenario(SOCKETS, V3_10, count_frames=False)
def socket_healthy_amqp_0_8():
    """An AMQP 0-8 session: access.request, a publish, a get and an ack. In 0-8, connection.close is method 10/60 and
    close-ok 10/61."""
    with (
        socket.create_connection(("127.0.0.1", 5672), timeout=5) as broker_socket,
        broker_socket.makefile("rb") as reader,
    ):

        def receive_payload():
            size = struct.unpack(">BHI", reader.read(7))[2]
            return reader.read(size + 1)[:-1]

        def send_frame(frame_type, channel, payload):
            broker_socket.sendall(struct.pack(">BH", frame_type, channel) + prefix_length(">I", payload) + b"\xce")

        def send_method(channel, class_id, method_id, fields, response_method_id=None):
            send_frame(1, channel, struct.pack(">HH", class_id, method_id) + fields)
            if response_method_id:
                response = receive_payload()
                expected_prefix = struct.pack(">HH", class_id, response_method_id)
                assert response.startswith(expected_prefix), (
                    f"expected method {class_id}/{response_method_id}, got {response!r}"
                )

        broker_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        broker_socket.sendall(AMQP_0_8_HEADER)
        receive_payload()
        credentials = (
            b"\x05LOGINS" + prefix_length(">I", b"app") + b"\x08PASSWORDS" + prefix_length(">I", PASSWORD.encode())
        )
        send_method(
            0, 10, 11, prefix_length(">I", b"") + b"\x08AMQPLAIN" + prefix_length(">I", credentials) + b"\x05en_US", 30
        )
        send_method(0, 10, 31, struct.pack(">HIH", 2047, 131072, 60))
        send_method(0, 10, 40, b"\x01/\0\0", 41)
        send_method(1, 20, 10, b"\0", 11)
        send_method(1, 30, 10, b"\x05/data\x1e", 11)
        ticket_and_queue = b"\0\x01\x06legacy"  # The access ticket 1, followed by the queue name.
        send_method(1, 50, 10, ticket_and_queue + b"\x02" + prefix_length(">I", b""), 11)
        send_method(1, 60, 40, b"\0\x01\0\x06legacy\0")
        send_frame(2, 1, struct.pack(">HHQHB", 60, 0, 5, 0x1000, 2))
        send_frame(3, 1, b"hello")
        time.sleep(0.1)
        send_method(1, 60, 70, ticket_and_queue + b"\0", 71)
        receive_payload()
        assert receive_payload() == b"hello"
        send_method(1, 60, 80, struct.pack(">QB", 1, 0))
        close_fields = struct.pack(">HBHH", 200, 0, 0, 0)
        send_method(1, 20, 40, close_fields, 41)
        send_method(0, 10, 60, close_fields, 61)
