"""AMQP 1.0 scenarios. Each name must contain "amqp10", so that the recorder does not count 0-9-1 frame types."""

from contextlib import contextmanager, nullcontext
from functools import partial

from scenarios.encrypted import TLS12_ONLY, TLS13_ONLY, TLS_URL, override_tls_listener
from scenarios.programs import (
    PROTON,
    RABBITMQ_AMQP,
    RHEA,
    SERIAL_WRAPAROUND,
    V4_2,
    WRONG_PASSWORD_URL,
    configure_broker,
    register_client_scenario,
)
from scenarios.support import PIKA, open_connection, publish_messages, receive_tags, recreate_queue, start_consumer

PROTON_AND_PIKA = f"{PROTON.label} and {PIKA}"


def register_amqp10_scenario(client, *, queue_arguments=None, setup=nullcontext, group="amqp10", **options):
    """Like `register_client_scenario`, but declares the queue `parcels` before the capture starts."""

    @contextmanager
    def declare_queue_and_set_up():
        with open_connection() as connection:
            recreate_queue(connection.channel(), "parcels", **queue_arguments or {})
        with setup():
            yield

    return register_client_scenario(client, V4_2, group=group, setup=declare_queue_and_set_up, **options)


def override_parameter(key, value, default):
    """Returns a scenario `setup` that sets the broker parameter `key` to `value`, then restores `default`."""
    format_expression = "application:set_env(rabbit, {}, {}).".format
    return configure_broker((["eval", format_expression(key, value)], ["eval", format_expression(key, default)]))


@register_amqp10_scenario(RHEA)
def amqp10_healthy():
    """Twenty messages are sent, received and accepted; one spans several transfer frames."""
    RHEA.run("work-queue")


@register_amqp10_scenario(RHEA, must=["requeue-loop"])
def amqp10_release_loop():
    """One message is released 40 times at once."""
    RHEA.run("release-loop")


@register_amqp10_scenario(RHEA, must=["credit-starved"])
def amqp10_credit_starved():
    """A receiver uses up its three credits on a queue of ten, and grants no more for 35 s."""
    RHEA.run("credit-starved")


@register_amqp10_scenario(RHEA, must=["link-error"], may=["channel-error"])
def amqp10_missing_queue():
    """A receiver attaches to a queue that does not exist, and the broker detaches it with an error."""
    RHEA.run("missing-queue")


@register_amqp10_scenario(RHEA, must=["unroutable"])
def amqp10_unroutable():
    """The broker releases a message that no binding matches."""
    RHEA.run("unroutable")


@register_amqp10_scenario(RHEA, must=["auth-failed"])
def amqp10_auth_failed():
    """A wrong password."""
    RHEA.run("login", url=WRONG_PASSWORD_URL)


@register_amqp10_scenario(RHEA, group="tls", setup=partial(override_tls_listener, TLS13_ONLY))
def tls13_amqp10_healthy():
    """AMQP 1.0 inside TLS 1.3: twenty messages are sent, received and accepted; one spans several transfer frames."""
    RHEA.run("work-queue", url=TLS_URL)


@register_amqp10_scenario(RHEA, group="tls", setup=partial(override_tls_listener, TLS12_ONLY), must=["requeue-loop"])
def tls12_amqp10_release_loop():
    """AMQP 1.0 inside TLS 1.2: one message is released 40 times at once."""
    RHEA.run("release-loop", url=TLS_URL)


SHORT_IDLE_TIMEOUT = override_parameter("heartbeat", 4, 60)


@register_amqp10_scenario(PROTON, setup=SHORT_IDLE_TIMEOUT)
def amqp10_proton_healthy_work_queue():
    """Twelve messages go from one connection to another. Both are twice idle for 6 s, and every side, having announced
    an idle timeout of 2 s, gets empty frames."""
    PROTON.run("work-queue")


@register_amqp10_scenario(
    PROTON,
    setup=override_parameter("frame_max", 8192, 131072),
    required_filters=["amqp.performative.arguments.more == 1"],
)
def amqp10_proton_healthy_large_message():
    """A body of 30,720 bytes is sent in frames of 8192 bytes and delivered in frames of 4096. A small one follows."""
    PROTON.run("large-message")


@register_amqp10_scenario(PROTON)
def amqp10_proton_healthy_presettled():
    """Eight messages are sent and delivered already settled, so no disposition follows in the next 35 s."""
    PROTON.run("presettled")


@register_amqp10_scenario(PROTON)
def amqp10_proton_healthy_batches():
    """A receiver takes twelve messages, three credits at a time, and accepts each three as one range. Then it drains
    three more credits, which the broker gives back by advancing the delivery count."""
    PROTON.run("batches")


@register_amqp10_scenario(SERIAL_WRAPAROUND)
def amqp10_healthy_ids_wrap():
    """A sender starts its transfer id, delivery id and delivery count at 2^32 - 3. All three wrap within six messages,
    and the broker accepts each."""
    SERIAL_WRAPAROUND.run()


@register_amqp10_scenario(PROTON, must=["requeue-loop"])
def amqp10_proton_release_loop():
    """One message is released 30 times at once, and then accepted."""
    PROTON.run("release-loop")


@register_amqp10_scenario(PROTON, queue_arguments={"x-queue-type": "quorum"}, must=["requeue-loop"])
def amqp10_proton_modified_loop():
    """One message is settled as modified, with delivery-failed, until the quorum queue's delivery limit drops it."""
    PROTON.run("modified-loop")


@register_amqp10_scenario(
    PROTON, queue_arguments={"x-max-length": 3, "x-overflow": "reject-publish"}, must=["publish-nacked"]
)
def amqp10_proton_queue_full():
    """Six messages go to a queue that holds three and refuses more. The broker rejects the last three."""
    PROTON.run("overflow")


@register_amqp10_scenario(PROTON, must=["link-error"], fault_frame=("detach", 0))
def amqp10_proton_missing_exchange():
    """A sender attaches to an exchange that does not exist, and the broker detaches it with an error."""
    PROTON.run("missing-address")


@register_amqp10_scenario(PROTON, must=["stuck-delivery"])
def amqp10_proton_stuck_delivery():
    """The third of twenty deliveries is never settled, while for over 35 s each later one is accepted at once."""
    PROTON.run("stuck-delivery")


@register_amqp10_scenario(PROTON, setup=SHORT_IDLE_TIMEOUT, must=["heartbeat-timeout"], may=["heartbeat-gap"])
def amqp10_proton_idle_timeout():
    """A handler blocks the client for 15 s while it holds a delivery. The broker, which announced an idle timeout of
    2 s, closes the connection. The client wakes, and closes with an idle timeout error of its own before it reads."""
    PROTON.run("blocked-handler")


@register_client_scenario(RABBITMQ_AMQP, V4_2, group="amqp10")
def amqp10_healthy_management():
    """Over the /management link pair, an exchange and two queues are declared, and one queue is bound. Four messages
    pass through it. Then come an unbind, a purge and two deletions. In its requests with no body, this client puts
    the amqp-value section before the properties."""
    RABBITMQ_AMQP.run("management")


@register_client_scenario(
    RABBITMQ_AMQP, V4_2, group="amqp10", required_filters=['frame contains "renewed-correct-horse-battery"']
)
def amqp10_healthy_token():
    """The client renews its secret with a PUT to /auth/tokens. No output may show the body of that request."""
    RABBITMQ_AMQP.run("token")


@contextmanager
def open_bound_channel(name):
    """Yields a connection named `name` and a channel, after binding the queue `parcels` to amq.topic."""
    with open_connection(name) as connection:
        channel = connection.channel()
        channel.queue_declare("parcels", durable=True)
        channel.queue_bind("parcels", "amq.topic", "parcel.*")
        yield connection, channel


def send_amqp10_to_091(count, *sender_arguments):
    """Runs Proton with `sender_arguments`, then consumes and acks `count` messages over AMQP 0-9-1."""
    with open_bound_channel("parcels-worker") as (connection, _):
        channel, deliveries = start_consumer(connection, "parcels")
        PROTON.run(*sender_arguments)
        for tag in receive_tags(connection, deliveries, count):
            channel.basic_ack(tag)


def send_091_to_amqp10(**properties):
    """Publishes five messages with `properties` over AMQP 0-9-1, then receives them with Proton."""
    with open_bound_channel("parcels-api") as (_, channel):
        channel.confirm_delivery()
        publish_messages(channel, "parcel.created", 5, "amq.topic", headers={"weight": 2}, **properties)
        PROTON.run("receive", "5")


@register_amqp10_scenario(PROTON_AND_PIKA)
def amqp10_healthy_to_091():
    """Five messages with ids are sent to a topic exchange in 1.0, each as one data section, and acked in 0-9-1."""
    send_amqp10_to_091(5, "send", "5", "ids")


@register_amqp10_scenario(PROTON_AND_PIKA)
def amqp10_healthy_to_091_no_ids():
    """Five messages with no ids are sent to a topic exchange in 1.0, each as one data section, and acked in 0-9-1."""
    send_amqp10_to_091(5, "send", "5", "none")


@register_amqp10_scenario(PROTON_AND_PIKA)
def amqp10_healthy_to_091_values():
    """Three messages with ids are sent to a queue in 1.0, each as an amqp-value section, and acked in 0-9-1, where the
    body is that section still encoded."""
    send_amqp10_to_091(3, "send-values")


@register_amqp10_scenario(PROTON_AND_PIKA)
def amqp10_healthy_from_091():
    """Five messages with UUIDs as ids are published to a topic exchange in 0-9-1, and accepted in 1.0."""
    send_091_to_amqp10()


@register_amqp10_scenario(PROTON_AND_PIKA)
def amqp10_healthy_from_091_no_ids():
    """Five messages with no ids are published to a topic exchange in 0-9-1, and accepted in 1.0."""
    send_091_to_amqp10(message_id=None)
