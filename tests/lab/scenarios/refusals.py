"""Requests that the broker refuses, to record its reply texts."""

from contextlib import contextmanager, suppress

from pika import BasicProperties, spec
from pika.exceptions import AMQPError

from recorder import PASSWORD, register_scenario, run_rabbitmqctl
from scenarios.support import PIKA, create_connection, fill_queue, open_connection, recreate_queue

REPLY_TO = "amq.rabbitmq.reply-to"
QUORUM = {"x-queue-type": "quorum"}
STREAM = {"x-queue-type": "stream"}
RESTRICTED_VHOSTS = ["closed", "read-only", "full", "no-queues"]


def consume(channel, queue, **options):
    channel.basic_consume(queue, lambda *_: None, **options)


def publish(channel, exchange="", routing_key="kept", body=b"x", **properties):
    channel.confirm_delivery()
    channel.basic_publish(exchange, routing_key, body, BasicProperties(delivery_mode=2, **properties))


def send_method(channel, method, content=None):
    """Sends a method that pika's own checks would refuse."""
    channel._impl._send_method(method, content)
    channel.connection.sleep(0.3)


# Each function makes one request that the broker refuses.
REFUSED_REQUESTS = [
    lambda channel: channel.queue_declare("private", exclusive=True),
    lambda channel: consume(channel, "private"),
    lambda channel: consume(channel, "reserved"),
    lambda channel: channel.queue_declare("amq.mine"),
    lambda channel: channel.exchange_delete("amq.topic"),
    lambda channel: channel.queue_bind("kept", "", "key"),
    lambda channel: publish(channel, "inside"),
    lambda channel: channel.basic_get(""),
    lambda channel: consume(channel, ""),
    lambda channel: channel.basic_get("no exchange limit"),
    lambda channel: channel.queue_bind("kept", "missing"),
    lambda channel: channel.queue_declare("kept"),
    lambda channel: channel.queue_declare("kept", durable=True, arguments={"x-max-length": 1}),
    lambda channel: channel.queue_declare("new", durable=True, arguments={"x-delivery-limit": 3}),
    lambda channel: channel.queue_declare("new", durable=True, arguments={"x-message-ttl": "60"}),
    lambda channel: channel.queue_declare("new", durable=True, arguments={"x-queue-type": "fast"}),
    lambda channel: channel.queue_declare("new", arguments=QUORUM),
    lambda channel: channel.queue_declare("", durable=True, arguments=QUORUM),
    lambda channel: channel.exchange_declare("later", "x-delayed-message"),
    lambda channel: channel.exchange_declare("new", "direct", arguments={"alternate-exchange": 1}),
    lambda channel: channel.queue_delete("kept", if_empty=True),
    lambda channel: channel.queue_delete("reserved", if_unused=True),
    lambda channel: channel.queue_delete("replicated", if_empty=True),
    lambda channel: publish(channel, expiration="soon"),
    lambda channel: publish(channel, user_id="somebody"),
    lambda channel: publish(channel, headers={"CC": "one"}),
    lambda channel: publish(channel, reply_to=REPLY_TO),
    lambda channel: consume(channel, REPLY_TO),
    lambda channel: [consume(channel, REPLY_TO, auto_ack=True) for _ in range(2)],
    lambda channel: channel.tx_commit(),
    lambda channel: (channel.confirm_delivery(), channel.tx_select()),
    lambda channel: consume(channel, "log"),
    lambda channel: (channel.basic_qos(prefetch_count=1), consume(channel, "log", auto_ack=True)),
    lambda channel: channel.basic_get("log"),
    lambda channel: channel.queue_purge("log"),
    lambda channel: channel.basic_get("single"),
    lambda channel: (channel.basic_qos(prefetch_count=1, global_qos=True), consume(channel, "replicated")),
    lambda channel: channel.basic_qos(prefetch_size=1),
    lambda channel: channel.basic_recover(requeue=False),
    lambda channel: channel.flow(False),
    lambda channel: (
        consume(channel, "replicated", consumer_tag="same", auto_ack=True),
        send_method(channel, spec.Basic.Consume(queue="replicated", consumer_tag="same")),
    ),
    lambda channel: send_method(
        channel, spec.Basic.Publish(routing_key="kept", immediate=True), (BasicProperties(), b"x")
    ),
]


@register_scenario(PIKA, must=["channel-error", "connection-error", "declare-mismatch"])
def refused_requests():
    """One client makes about forty requests that the broker refuses, each with its own method or reason."""
    with open_connection("owner") as owner:
        channel = owner.channel()
        channel.queue_declare("private", exclusive=True)
        channel.exchange_declare("inside", internal=True)
        fill_queue(owner, "kept", 1)
        recreate_queue(channel, "reserved")
        recreate_queue(channel, "replicated", **QUORUM)
        recreate_queue(channel, "single", **QUORUM, **{"x-single-active-consumer": True})
        recreate_queue(channel, "log", **STREAM)
        consume(channel, "reserved", exclusive=True, auto_ack=True)
        connection = create_connection("api")
        for request in REFUSED_REQUESTS:
            if not connection.is_open:
                connection = create_connection("api")
            with suppress(AMQPError):
                request(connection.channel())
        with suppress(AMQPError):
            connection.close()


@contextmanager
def create_restricted_vhosts():
    for vhost in RESTRICTED_VHOSTS:
        run_rabbitmqctl("add_vhost", vhost)
    run_rabbitmqctl("set_permissions", "-p", "read-only", "app", "^$", "^$", ".*")
    for vhost, limit in (("full", '{"max-connections": 0}'), ("no-queues", '{"max-queues": 0}')):
        run_rabbitmqctl("set_permissions", "-p", vhost, "app", ".*", ".*", ".*")
        run_rabbitmqctl("set_vhost_limits", "-p", vhost, limit)
    yield
    for vhost in RESTRICTED_VHOSTS:
        run_rabbitmqctl("delete_vhost", vhost)


@register_scenario(PIKA, must=["channel-error", "connection-error"], setup=create_restricted_vhosts)
def refused_access():
    """The broker refuses a client for missing permissions and for its limits on connections and queues."""
    for vhost in ("closed", "full"):
        with suppress(AMQPError):
            create_connection("api", virtual_host=vhost)
    for vhost in ("read-only", "no-queues"):
        with open_connection("api", virtual_host=vhost) as connection:
            connection.channel().queue_declare("orders", durable=True)
    with open_connection("api", virtual_host="read-only") as connection:
        publish(connection.channel())


@register_scenario(PIKA, must=["frame-too-large"], never=["auth-failed"], fault_frame=("connection.start-ok", 0))
def oversized_login():
    """A token of 9 kB makes connection.start-ok larger than the frame size that the broker accepts before tuning."""
    with suppress(AMQPError):
        create_connection("api", password=PASSWORD + "x" * 9000)
