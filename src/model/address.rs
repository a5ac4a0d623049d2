//! Maps AMQP 1.0 addresses to an exchange and a routing key.
//!
//! Both of RabbitMQ's address formats are recognized. Any other address is taken to be the name of a queue.

use std::borrow::Cow;

use percent_encoding::percent_decode;

use crate::base::Name;

/// The AMQP 0-9-1 route that is equivalent to an AMQP 1.0 address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Address {
    /// The empty name is the default exchange, which routes by queue name.
    pub exchange: Name,
    /// This is `None` if the subject of each message is its routing key.
    pub routing_key: Option<Name>,
}

impl Address {
    pub fn parse(address: &[u8]) -> Self {
        let segments: Vec<_> = address.splitn(4, |&byte| byte == b'/').collect();
        let (exchange, routing_key): (&[u8], _) = match segments[..] {
            [b"", b"queues" | b"queue", queue] | [b"", b"amq", b"queue", queue] => (b"", Some(queue)),
            [b"", b"exchanges" | b"exchange", exchange, routing_key] => (exchange, Some(routing_key)),
            [b"", b"exchanges", exchange] => (exchange, Some(&b""[..])),
            [b"", b"exchange", exchange] => (exchange, None),
            [b"", b"topic", routing_key] => (b"amq.topic", Some(routing_key)),
            [b"", b"queue"] => (b"", None),
            _ => return Self { exchange: Name::default(), routing_key: Some(address.into()) },
        };
        Self { exchange: decode_segment(exchange), routing_key: routing_key.map(decode_segment) }
    }

    /// Returns the name of the queue, if the address names one directly.
    pub fn get_queue(&self) -> Option<&Name> {
        self.routing_key.as_ref().filter(|_| self.exchange.is_empty())
    }
}

/// Percent-decodes one segment of an address or a management path.
pub fn decode_segment(segment: &[u8]) -> Name {
    Name::from(&*Cow::from(percent_decode(segment)))
}

/// Returns whether `address` is a management or claims-based security node, which receives no application messages.
pub fn is_service_address(address: &[u8]) -> bool {
    address == b"/management" || address.ends_with(b"$cbs") || address.ends_with(b"$management")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_both_rabbitmq_formats_and_plain_queue_names() {
        for (address, exchange, routing_key) in [
            ("/queues/a%2Fb", "", Some("a/b")),
            ("/amq/queue/jobs", "", Some("jobs")),
            ("/exchanges/shop/order.new", "shop", Some("order.new")),
            ("/exchanges/shop", "shop", Some("")),
            ("/exchange/shop", "shop", None),
            ("/topic/a.b", "amq.topic", Some("a.b")),
            ("orders/subscriptions/x", "", Some("orders/subscriptions/x")),
        ] {
            let expected = Address { exchange: exchange.into(), routing_key: routing_key.map(Name::from) };
            assert_eq!(Address::parse(address.as_bytes()), expected);
        }
    }
}
