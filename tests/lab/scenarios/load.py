"""Benchmark traffic, too large to commit. The environment variable SCALE multiplies the message counts."""

import json
import os
import subprocess
from contextlib import contextmanager

from recorder import URL, register_scenario
from scenarios.encrypted import TLS_URL
from scenarios.programs import RHEA
from scenarios.support import open_connection, recreate_queue

AMQPLIB = "amqplib 2.4.4 (Node.js)"
LOAD_SCRIPT = """
  const {messageCount, bodySize, confirmInterval, prefetch, connectionCount} = JSON.parse(process.argv[2]);
  const runConnection = async index => {
    const connection = await require('amqplib').connect(process.argv[1], {noDelay: true, servername: 'localhost'});
    const publishChannel = await connection.createConfirmChannel();
    const consumeChannel = await connection.createChannel();
    const {queue} = await publishChannel.assertQueue(`load.${index}`, {exclusive: true});
    await consumeChannel.prefetch(prefetch);
    let remaining = messageCount, resolveDone;
    const unacked = [];
    const done = new Promise(resolve => resolveDone = resolve);
    await consumeChannel.consume(queue, message => {
      if (prefetch) consumeChannel.ack(message);
      else unacked.push(message);
      if (!--remaining) resolveDone();
    });
    for (let i = 1; i <= messageCount; i++) {
      publishChannel.sendToQueue(queue, Buffer.from(JSON.stringify({order: i, pad: 'x'.repeat(bodySize - 24)})),
        {messageId: `${index}-${i}`, contentType: 'application/json', headers: {tenant: `t${i % 9}`}});
      if (i % confirmInterval == 0) await publishChannel.waitForConfirms();
    }
    await publishChannel.waitForConfirms();
    await done;
    for (const message of unacked.reverse()) consumeChannel.ack(message);
    await consumeChannel.close();
    await connection.close();
  };
  Promise.all([...Array(connectionCount).keys()].map(runConnection));
"""


def scale_count(message_count):
    return int(message_count * float(os.environ.get("SCALE", 1)))


def generate_load(message_count, body_size=100, confirm_interval=200, prefetch=200, connection_count=1, use_tls=False):
    """Publishes and consumes `message_count` messages of about `body_size` bytes on each connection.

    The publisher waits for confirms after every `confirm_interval` messages. With a `prefetch` of 0, the consumer
    receives all messages and then acks them in reverse order.
    """
    settings = {
        "messageCount": scale_count(message_count),
        "bodySize": body_size,
        "confirmInterval": confirm_interval,
        "prefetch": prefetch,
        "connectionCount": connection_count,
    }
    node_options = ["--no-warnings", "--tls-keylog", os.environ["LAB_KEYLOG"]] if use_tls else []
    url = TLS_URL if use_tls else URL
    environment = os.environ | {"NODE_EXTRA_CA_CERTS": os.environ["LAB_STATE"] + "/cert.pem"}
    command = ["node", *node_options, "-e", LOAD_SCRIPT, url, json.dumps(settings)]
    subprocess.run(command, env=environment, check=True, timeout=500)


@register_scenario(AMQPLIB, group="load")
def load_small():
    """Pipelined 100-byte messages: many frames to a packet."""
    generate_load(200_000)


@register_scenario(AMQPLIB, group="load")
def load_chatty():
    """One message at a time: a packet for each method."""
    generate_load(60_000, confirm_interval=1, prefetch=1)


@register_scenario(AMQPLIB, group="load")
def load_large():
    """256 kB messages."""
    generate_load(400, body_size=256_000, confirm_interval=2, prefetch=2)


@register_scenario(AMQPLIB, group="load")
def load_wide():
    """Four hundred connections at once."""
    generate_load(250, confirm_interval=5, prefetch=5, connection_count=400)


@register_scenario(AMQPLIB, group="load")
def load_deep():
    """Every delivery is held, then all are acked from last to first."""
    generate_load(20_000, prefetch=0)


@register_scenario(AMQPLIB, group="load")
def load_tls():
    """Pipelined 100-byte messages inside TLS."""
    generate_load(100_000, use_tls=True)


@contextmanager
def declare_load_queue():
    with open_connection() as connection:
        recreate_queue(connection.channel(), "load")
    yield


@register_scenario(RHEA.label, group="load", setup=declare_load_queue)
def load_amqp10():
    """Pipelined 100-byte messages in AMQP 1.0, sent unsettled and accepted by their consumer."""
    RHEA.run("load", str(scale_count(100_000)))
