"""Sends six AMQP 1.0 messages whose serial numbers wrap around.

usage: LAB_URL=amqp://... serial_wraparound.py

The sender chooses the initial values, and RabbitMQ, rhea and Proton all use 0. This script therefore builds the
frames itself, and uses Proton only as the type codec.
"""

import os
import socket
import struct
from urllib.parse import urlsplit

from proton import Data, Described, Message, symbol, uint, ulong

OPEN, BEGIN, ATTACH, FLOW, TRANSFER, DISPOSITION, DETACH, END, CLOSE = map(ulong, range(0x10, 0x19))
SOURCE, TARGET, SASL_INIT, SASL_OUTCOME = map(ulong, [0x28, 0x29, 0x41, 0x44])
INITIAL_SERIAL = 2**32 - 3
MESSAGE_COUNT = 6
HEADER_LENGTH = 8
URL = urlsplit(os.environ["LAB_URL"])


def encode_frame(code, *fields, payload=b""):
    """Encodes a frame on channel 0 whose body has the descriptor `code`."""
    data = Data()
    data.put_object(Described(code, list(fields)))
    body = bytes(data.encode()) + payload
    data_offset = HEADER_LENGTH // 4
    frame_type = 1 if code == SASL_INIT else 0
    return struct.pack(">IBBH", HEADER_LENGTH + len(body), data_offset, frame_type, 0) + body


def receive_performative(code):
    """Skips frames until one has the descriptor `code`, and returns its fields."""
    while True:
        if (header := reader.read(HEADER_LENGTH)).startswith(b"AMQP"):
            continue
        data = Data()
        data.decode(reader.read(int.from_bytes(header[:4]) - HEADER_LENGTH))
        if (performative := data.get_object()).descriptor == code:
            return performative.value


def get_serial(offset):
    """Returns the 32-bit serial number `offset` increments after INITIAL_SERIAL."""
    return uint((INITIAL_SERIAL + offset) % 2**32)


def encode_transfer(index):
    message = Message(id=f"parcel-{index}", durable=True, body={"parcel": index})
    return encode_frame(
        TRANSFER, uint(0), get_serial(index), bytes([index]), uint(0), False, payload=bytes(message.encode())
    )


with socket.create_connection((URL.hostname, URL.port), timeout=10) as broker, broker.makefile("rb") as reader:
    broker.sendall(
        b"AMQP\3\1\0\0" + encode_frame(SASL_INIT, symbol("PLAIN"), f"\0{URL.username}\0{URL.password}".encode())
    )
    receive_performative(SASL_OUTCOME)
    broker.sendall(b"AMQP\0\1\0\0" + encode_frame(OPEN, "parcels-api"))
    receive_performative(OPEN)
    termini = Described(SOURCE, []), Described(TARGET, ["/queues/parcels"])
    broker.sendall(encode_frame(BEGIN, None, get_serial(0), uint(100), uint(100)))
    broker.sendall(encode_frame(ATTACH, "parcels", uint(0), False, None, None, *termini, None, None, get_serial(0)))
    receive_performative(FLOW)
    broker.sendall(b"".join(map(encode_transfer, range(MESSAGE_COUNT))))
    while get_serial(MESSAGE_COUNT - 1) not in receive_performative(DISPOSITION)[1:3]:
        pass
    broker.sendall(encode_frame(CLOSE))
    receive_performative(CLOSE)
