"""Scenarios for RabbitMQ's own AMQP 1.0 client. usage: LAB_URL=amqp://... rabbitmq_amqp.py MODE"""

import os
import sys
from urllib.parse import urlsplit

from rabbitmq_amqp_python_client import (
    AddressHelper,
    AMQPMessagingHandler,
    ClassicQueueSpecification,
    Environment,
    ExchangeSpecification,
    ExchangeToQueueBindingSpecification,
    ExchangeType,
    Message,
    QuorumQueueSpecification,
)

URL = os.environ["LAB_URL"]


class StopConsuming(Exception):
    """Raised by the message handler to exit Consumer.run()."""


class AcceptingHandler(AMQPMessagingHandler):
    remaining_count = 4

    def on_amqp_message(self, event):
        self.delivery_context.accept(event)
        self.remaining_count -= 1
        if not self.remaining_count:
            raise StopConsuming


def run_management(connection):
    manager = connection.management()
    manager.declare_exchange(ExchangeSpecification("shipping", exchange_type=ExchangeType.topic))
    manager.declare_queue(ClassicQueueSpecification("parcels/dead"))
    manager.declare_queue(QuorumQueueSpecification("parcels", dead_letter_exchange="amq.fanout", max_len=1000))
    binding = ExchangeToQueueBindingSpecification("shipping", "parcels", "parcel.*")
    manager.bind(binding)
    publisher = connection.publisher(AddressHelper.exchange_address("shipping", "parcel.created"))
    for index in range(4):
        publisher.publish(Message(id=f"parcel-{index}", body=b'{"parcel": %d}' % index))
    publisher.close()
    print(manager.queue_info("parcels").message_count)
    consumer = connection.consumer(AddressHelper.queue_address("parcels"), message_handler=AcceptingHandler())
    try:
        consumer.run()
    except StopConsuming:
        consumer.close()
    manager.unbind(binding)
    manager.purge_queue("parcels/dead")
    manager.delete_queue("parcels")
    manager.delete_exchange("shipping")


def refresh_token(connection):
    connection.management().refresh_token(f"token.renewed-{urlsplit(URL).password}.signature")


MODES = {"management": run_management, "token": refresh_token}

environment = Environment(uri=URL)
connection = environment.connection()
connection.dial()
MODES[sys.argv[1]](connection)
environment.close()
