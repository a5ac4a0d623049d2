"""Channel-level faults in clients other than pika."""

from recorder import PASSWORD, URL
from scenarios.programs import (
    AIO_PIKA,
    AMQP_TOOLS,
    AMQPLIB,
    BUNNY,
    GO,
    JAVA,
    PHP,
    V3_10,
    V3_13,
    V4_1,
    V4_2,
    configure_broker,
    register_client_scenario,
)


@register_client_scenario(AMQPLIB, V3_13, must=["double-ack", "publishes-discarded"], fault_frame=("basic.ack", -4))
def amqplib_double_ack_pipelined():
    """Of ten deliveries, tag 3 is acked twice. Three more publishes and three more acks are already on their way behind
    the offender, and the broker discards them."""
    AMQPLIB.run("double-ack-pipelined")


@register_client_scenario(GO, V4_2, must=["double-ack"], fault_frame=("basic.reject", 0))
def go_reject_after_ack():
    """A deferred reject runs after the handler has acked tag 1, with five more deliveries outstanding."""
    GO.run("reject-after-ack")


@register_client_scenario(JAVA, V4_1, must=["double-ack"], fault_frame=("basic.ack", -1))
def java_double_ack_transaction():
    """Tag 2 is acked twice in one transaction, which fails at once, before any commit."""
    JAVA.run("double-ack-transaction")


@register_client_scenario(BUNNY, V3_10, must=["ack-auto-ack"], fault_frame=("basic.ack", -1))
def bunny_ack_auto_ack():
    """A subscription without manual_ack acks the first of its four deliveries."""
    BUNNY.run("ack-auto-ack")


@register_client_scenario(BUNNY, V4_1, must=["ack-wrong-channel"], fault_frame=("basic.ack", -1))
def bunny_ack_wrong_channel():
    """A delivery is acked on the publishing channel, where the broker has confirmed the same number."""
    BUNNY.run("ack-wrong-channel")


@register_client_scenario(GO, V3_13, must=["ack-wrong-channel"], fault_frame=("basic.ack", -1))
def go_ack_other_connection():
    """A delivery is acked on another connection of the same client."""
    GO.run("ack-other-connection")


@register_client_scenario(AIO_PIKA, V4_2, must=["stale-ack"], fault_frame=("basic.ack", -1))
def aio_pika_stale_ack_reopen():
    """Channel 2 is closed with tag 3 outstanding and opened again, and tag 3 is then acked."""
    AIO_PIKA.run("stale-ack-reopen")


@register_client_scenario(JAVA, V3_10, must=["stale-ack"], fault_frame=("basic.ack", -1))
def java_stale_ack_recover():
    """After basic.recover has brought two messages again as tags 3 and 4, tag 1 is acked."""
    JAVA.run("stale-ack-recover")


@register_client_scenario(GO, V4_1, must=["stale-ack"], fault_frame=("basic.ack", -1))
def go_stale_ack_reconnect():
    """The client reconnects while it holds tag 4, and acks that tag on the new connection."""
    GO.run("stale-ack-reconnect")


@register_client_scenario(PHP, V4_2, must=["unknown-tag"], fault_frame=("basic.ack", -1))
def php_ack_tag_zero():
    """Tag 0 is acked without multiple."""
    PHP.run("tag-zero")


@register_client_scenario(AMQPLIB, V3_10, must=["requeue-loop"])
def amqplib_requeue_loop_no_ids():
    """Of six messages with no ids, five are acked and one is nacked with requeue 30 times."""
    AMQPLIB.run("requeue-loop")


@register_client_scenario(JAVA, V4_2, must=["requeue-loop"])
def java_requeue_loop_quorum():
    """A message is rejected with requeue until the quorum queue's delivery limit drops it."""
    JAVA.run("requeue-loop-quorum")


@register_client_scenario(AIO_PIKA, V4_1, must=["consumer-timeout"])
def aio_pika_consumer_timeout():
    """Tags 2 and 3 outlast a quorum queue's two-second acknowledgement timeout."""
    AIO_PIKA.run("consumer-timeout")


@register_client_scenario(BUNNY, V3_13, must=["unroutable"], fault_frame=("basic.return", 0))
def bunny_unroutable():
    """Two of four mandatory messages have a routing key of three words, which the binding order.* does not match."""
    BUNNY.run("unroutable")


@register_client_scenario(JAVA, V3_13, must=["declare-mismatch"], fault_frame=("queue.declare", -1))
def java_declare_mismatch():
    """One service declares a quorum queue, and another declares it with no type."""
    JAVA.run("declare-mismatch")


@register_client_scenario(
    GO, V3_10, must=["channel-error"], may=["unconfirmed-at-close"], fault_frame=("basic.publish", 0)
)
def go_missing_exchange_confirms():
    """A publish on a confirm channel names an exchange that does not exist, and is never confirmed."""
    GO.run("missing-exchange")


@register_client_scenario(
    AMQP_TOOLS, V3_13, must=["channel-error"], may=["abrupt-close"], fault_frame=("basic.consume", 0)
)
def amqp_tools_missing_queue():
    """amqp-consume names a queue that does not exist, and exits without answering the broker's channel.close."""
    AMQP_TOOLS.run("missing-queue")


def build_size_limit_command(size):
    """Returns the rabbitmqctl arguments that set max_message_size to `size` bytes."""
    return [
        "eval",
        f"application:set_env(rabbit, max_message_size, {size}), persistent_term:put(max_message_size, {size}).",
    ]


@register_client_scenario(
    AIO_PIKA,
    V4_2,
    must=["channel-error"],
    may=["unconfirmed-at-close"],
    fault_frame=("basic.publish", -1),
    setup=configure_broker((build_size_limit_command(2**14), build_size_limit_command(2**24))),
)
def aio_pika_message_too_large():
    """A message of 30,000 bytes goes to a broker whose max_message_size is 16,384."""
    AIO_PIKA.run("large-message")


READ_ONLY_USER = configure_broker(
    (["add_user", "reader", PASSWORD], ["delete_user", "reader"]),
    (["set_permissions", "reader", "^$", "^$", ".*"], None),
)


@register_client_scenario(BUNNY, V4_1, must=["channel-error"], fault_frame=("queue.declare", 0), setup=READ_ONLY_USER)
def bunny_access_refused():
    """A user who may only read declares a queue."""
    BUNNY.run("declare", url=URL.replace("app:", "reader:"))


@register_client_scenario(AMQPLIB, V4_1, must=["frame-too-large"], may=["abrupt-close"])
def amqplib_header_over_frame_max():
    """The broker delivers a header frame of 13 kB to a consumer that agreed on a frame_max of 8192."""
    AMQPLIB.run("large-header")
