"""Forwards an ephemeral port to the broker, like docker-proxy, and runs a command with AMQP_PORT set to that port."""

import asyncio
import os
import sys
from contextlib import suppress


async def copy_stream(reader, writer):
    with suppress(ConnectionError):
        while data := await reader.read(65536):
            writer.write(data)
    writer.close()


async def relay_connection(client_reader, client_writer):
    broker_reader, broker_writer = await asyncio.open_connection("127.0.0.1", 5672)
    await asyncio.gather(copy_stream(client_reader, broker_writer), copy_stream(broker_reader, client_writer))


async def main():
    server = await asyncio.start_server(relay_connection, "127.0.0.1", 0)
    environment = os.environ | {"AMQP_PORT": str(server.sockets[0].getsockname()[1])}
    process = await asyncio.create_subprocess_exec(*sys.argv[1:], env=environment)
    return await process.wait()


sys.exit(asyncio.run(main()))
