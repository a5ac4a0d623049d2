"""Invalid frames, written directly to the socket of a pika connection, and protocol mismatches."""

import socket
import struct
from contextlib import suppress

from pika.exceptions import AMQPError

from recorder import register_scenario
from scenarios.support import (
    PIKA,
    create_connection,
    create_tls_options,
    encode_message_frames,
    open_connection,
    publish_messages,
    send_raw_bytes,
)


@register_scenario(PIKA, must=["interleaved-content"], may=["publishes-discarded"], fault_frame=("basic.publish", 1))
def interleaved_content():
    """Two threads share a channel: a second basic.publish lands between a header and its body."""
    with open_connection() as connection:
        channel = connection.channel()
        first_method, first_header, first_body = encode_message_frames(channel, b"first")
        second_method, second_header, second_body = encode_message_frames(channel, b"second")
        frames = [first_method, first_header, second_method, first_body, second_header, second_body]
        send_raw_bytes(connection, b"".join(frames))


@register_scenario(PIKA, must=["bad-frame-end"], may=["abrupt-close", "publishes-discarded"], count_frames=False)
def bad_frame_end():
    """A body frame's size counts characters, not bytes, so its end is not 0xCE."""
    with open_connection() as connection:
        channel = connection.channel()
        text = "crème brûlée"
        frames = encode_message_frames(channel, b"x" * len(text))[:2]
        send_raw_bytes(connection, b"".join(frames) + struct.pack(">BHI", 3, 1, len(text)) + text.encode() + b"\xce")


@register_scenario(PIKA, must=["frame-too-large"], may=["abrupt-close", "publishes-discarded"], count_frames=False)
def frame_too_large():
    """A header frame of 20 kB on a connection that agreed on a frame_max of 8192."""
    with open_connection(frame_max=8192) as connection:
        publish_messages(connection.channel(), "orders", headers={"stack_trace": "at handler\n" * 1900})
        connection.sleep(1)


@register_scenario(PIKA, must=["malformed-frame"], may=["abrupt-close"], count_frames=False)
def malformed_frame():
    """A queue.declare whose argument table claims more bytes than its frame holds."""
    with open_connection() as connection:
        connection.channel()
        payload = struct.pack(">HHH", 50, 10, 0) + b"\x06orders\x02" + struct.pack(">I", 500) + b"\x01xt\x01"
        send_raw_bytes(connection, struct.pack(">BHI", 1, 1, len(payload)) + payload + b"\xce")


@register_scenario(PIKA, must=["channel-not-open"], may=["publishes-discarded"], fault_frame=("basic.publish", 0))
def channel_not_open():
    """A publish on a channel that the client has already closed."""
    with open_connection() as connection:
        channel = connection.channel()
        channel.close()
        send_raw_bytes(connection, b"".join(encode_message_frames(channel, b"late")))


@register_scenario("Python sockets", must=["wrong-protocol"], count_frames=False)
def http_on_amqp_port():
    """An HTTP request goes to the AMQP port."""
    with socket.create_connection(("127.0.0.1", 5672)) as broker_socket, suppress(OSError):
        broker_socket.sendall(b"GET /api/overview HTTP/1.1\r\nHost: localhost\r\n\r\n")
        broker_socket.recv(100)


@register_scenario(PIKA, must=["wrong-protocol"], count_frames=False)
def tls_on_plain_port():
    """A client speaks TLS to the plain port."""
    with suppress(AMQPError, OSError):
        create_connection(ssl_options=create_tls_options(), port=5672)


@register_scenario(PIKA, must=["wrong-protocol"], count_frames=False)
def plain_on_tls_port():
    """A client speaks plain AMQP to the TLS port."""
    with suppress(AMQPError, OSError):
        create_connection(port=5671)
