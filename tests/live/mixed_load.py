"""Runs publishers and consumers of several kinds at once, and records what they and the broker counted.

usage: mixed_load.py OUTPUT_FILE PUBLISH_HOST CONSUME_HOST

A client cannot know when a packet was captured, only an interval that contains that time. So each latency is recorded
as a lower and an upper bound, which hold on a machine of any speed.
"""

import json
import socket
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import pika
from pika.exceptions import UnroutableError

sys.dont_write_bytecode = True
sys.path.append(str(Path(__file__).parent.parent / "lab"))
from cluster import call_management_api, wait_until  # noqa: E402
from recorder import PASSWORD  # noqa: E402

ORDER_COUNT = 600
PING_COUNT = 200
RETURN_COUNT = 7
PREFETCH = 5
LATE_START_SECONDS = 2
TIMEOUT_SECONDS = 300
DEAD_LETTER = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "mixed.dead"}
# Each queue's arguments, and its binding key on the topic exchange `mixed`.
QUEUES = {
    "mixed.fast": ({}, "order.*"),
    "mixed.slow": ({"x-queue-type": "quorum"}, "order.#"),
    "mixed.retry": (DEAD_LETTER, "order.*"),
    "mixed.dead": ({}, None),
    "mixed.auto": ({}, "order.even"),
    "mixed.crash": ({}, "order.odd"),
    "mixed.idle": ({}, "order.idle"),
    "mixed.pings": ({}, "ping"),
}


def get_routing_key(number):
    return "order.idle" if number % 100 == 0 else "order.odd" if number % 2 else "order.even"


@dataclass
class Interval:
    """Two clock readings, between which a packet was captured."""

    start: float
    end: float

    def get_bounds_since(self, earlier):
        return [max(0, self.start - earlier.end), self.end - earlier.start]


class MixedLoad:
    def __init__(self, publish_host, consume_host):
        self.publish_host = publish_host
        self.consume_host = consume_host
        self.is_published = Event()
        self.is_subscribed = {queue: Event() for queue in QUEUES}
        # The keys are message ids. A ping has none, and is keyed by its position in the queue.
        self.publishes = {}
        self.first_deliveries = {queue: {} for queue in QUEUES}
        self.ack_times = defaultdict(list)
        # Each consumer appends to a list, which is safe between threads.
        self.events = {queue: [] for queue in QUEUES}

    def connect(self, host, name):
        credentials = pika.PlainCredentials("app", PASSWORD)
        parameters = pika.ConnectionParameters(
            host, credentials=credentials, client_properties={"connection_name": name}
        )
        return pika.BlockingConnection(parameters)

    def declare_topology(self):
        with self.connect(self.publish_host, "setup") as connection:
            channel = connection.channel()
            channel.exchange_declare("mixed", "topic", durable=True)
            for queue, (arguments, binding_key) in QUEUES.items():
                channel.queue_declare(queue, durable=True, arguments=arguments)
                if binding_key:
                    channel.queue_bind(queue, "mixed", binding_key)

    def publish_messages(self, name, messages):
        """Publishes each (key, routing key, message id) of `messages`, and waits for its confirm."""
        with self.connect(self.publish_host, name) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            for key, routing_key, message_id in messages:
                properties = pika.BasicProperties(delivery_mode=2, message_id=message_id)
                start = time.time()
                with suppress(UnroutableError):
                    channel.basic_publish("mixed", routing_key, b"the same body", properties, mandatory=True)
                self.publishes[key] = Interval(start, time.time())

    def publish_orders(self):
        orders = [(f"order-{n}", get_routing_key(n), f"order-{n}") for n in range(ORDER_COUNT)]
        self.publish_messages("orders", orders + [(f"lost-{n}", "lost", f"lost-{n}") for n in range(RETURN_COUNT)])
        self.is_published.set()

    def publish_pings(self):
        assert self.is_subscribed["mixed.pings"].wait(TIMEOUT_SECONDS), "mixed.pings has no consumer"
        self.publish_messages("pings", [(n, "ping", None) for n in range(PING_COUNT)])

    def consume_messages(self, queue, delivery_count, choose_outcome=lambda *_: "acked", auto_ack=False):
        """Consumes until all consumers of `queue` have `delivery_count` deliveries. The outcome `abandoned` leaves a
        delivery unsettled, and the connection is then cut without a close once its prefetch window is full."""
        connection = self.connect(self.consume_host, queue)
        channel = connection.channel()
        channel.basic_qos(prefetch_count=PREFETCH)
        events = self.events[queue]
        # The broker cannot send delivery N before the client has started to free slot N of the window.
        slot_times = [time.time()] * PREFETCH
        abandoned_tags = []

        def handle_delivery(_channel, method, properties, _body):
            tag = method.delivery_tag
            delivery = Interval(slot_times[0 if auto_ack else tag - 1], time.time())
            events.append("messages")
            if method.redelivered:
                events.append("redelivered")
            else:
                self.first_deliveries[queue][properties.message_id or tag - 1] = delivery
            if auto_ack:
                return
            outcome = choose_outcome(properties.message_id, method.redelivered)
            events.append(outcome)
            if outcome == "abandoned":
                abandoned_tags.append(tag)
                return
            slot_times.append(time.time())
            if outcome == "acked":
                channel.basic_ack(tag)
            else:
                channel.basic_nack(tag, requeue=outcome == "requeued")
            self.ack_times[queue].append(Interval(slot_times[-1], time.time()).get_bounds_since(delivery))

        channel.basic_consume(queue, handle_delivery, auto_ack=auto_ack)
        self.is_subscribed[queue].set()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while events.count("messages") < delivery_count and len(abandoned_tags) < PREFETCH:
            assert time.monotonic() < deadline, f"{queue} delivered {events.count('messages')} of {delivery_count}"
            connection.process_data_events(0.2)
        if abandoned_tags:
            connection._impl._transport._sock.shutdown(socket.SHUT_RDWR)
        else:
            connection.close()

    def consume_late(self):
        """Starts after every order is published and acked elsewhere, and takes longer over one of them."""

        def handle_slowly(message_id, _is_redelivered):
            time.sleep(1 if message_id == "order-0" else 0)
            return "acked"

        assert self.is_published.wait(TIMEOUT_SECONDS), "the orders were not published"
        time.sleep(LATE_START_SECONDS)
        self.consume_messages("mixed.slow", ORDER_COUNT, handle_slowly)

    def consume_with_retries(self):
        def choose_outcome(message_id, is_redelivered):
            if message_id.endswith("3") and not is_redelivered:
                return "requeued"
            return "rejected" if message_id.endswith("7") else "acked"

        self.consume_messages("mixed.retry", ORDER_COUNT + ORDER_COUNT // 10, choose_outcome)

    def consume_after_crash(self):
        self.consume_messages("mixed.crash", PREFETCH, lambda *_: "abandoned")
        self.consume_messages("mixed.crash", ORDER_COUNT // 2 + PREFETCH)

    def run_clients(self):
        routing_keys = Counter(map(get_routing_key, range(ORDER_COUNT)))
        clients = [
            lambda: self.consume_messages("mixed.fast", ORDER_COUNT),
            lambda: self.consume_messages("mixed.fast", ORDER_COUNT),
            lambda: self.consume_messages("mixed.dead", ORDER_COUNT // 10),
            lambda: self.consume_messages("mixed.auto", routing_keys["order.even"], auto_ack=True),
            lambda: self.consume_messages("mixed.pings", PING_COUNT),
            self.consume_late,
            self.consume_with_retries,
            self.consume_after_crash,
            self.publish_orders,
            self.publish_pings,
        ]
        with ThreadPoolExecutor(len(clients)) as executor:
            for future in [executor.submit(client) for client in clients]:
                future.result()

    def get_broker_totals(self, queue):
        state = call_management_api(self.consume_host, f"queues/%2F/{queue}")
        statistics = state.get("message_stats", {})
        totals = {name: statistics.get(name, 0) for name in ("publish", "deliver_get", "redeliver", "ack")}
        return totals | {"messages": state.get("messages")}

    def summarize_queue(self, queue):
        counts = Counter(self.events[queue])
        # The API's counters lag by several seconds. They are final when they include what the clients did last.
        is_fed_by_dead_letters = queue == "mixed.dead"
        left_count = ORDER_COUNT // 100 if queue == "mixed.idle" else 0
        routed_count = 0 if is_fed_by_dead_letters else len(self.first_deliveries[queue]) + left_count
        expected = {"publish": routed_count, "deliver_get": counts["messages"], "messages": left_count}
        expected |= {"redeliver": counts["redelivered"], "ack": counts["acked"]}
        wait_until(lambda: self.get_broker_totals(queue) == expected, f"the totals of {queue} to reach {expected}")
        deliveries = {} if is_fed_by_dead_letters else self.first_deliveries[queue]
        return {
            "broker": self.get_broker_totals(queue),
            "clients": counts,
            "wait": [delivery.get_bounds_since(self.publishes[key]) for key, delivery in deliveries.items()],
            "ack_time": self.ack_times[queue],
        }

    def summarize(self):
        fates = {"returned": RETURN_COUNT, "open": ORDER_COUNT // 100, "dead-lettered": ORDER_COUNT // 10}
        fates["acked"] = len(self.publishes) - sum(fates.values())
        return {"fates": fates, "queues": {queue: self.summarize_queue(queue) for queue in QUEUES}}


if __name__ == "__main__":
    output_file, *hosts = sys.argv[1:]
    load = MixedLoad(*hosts)
    load.declare_topology()
    load.run_clients()
    Path(output_file).write_text(json.dumps(load.summarize()))
