//! The behaviour that differs between brokers and between their versions.

use std::time::Duration;

use super::handshake::ServerInfo;

/// The default behaviour of one broker version. A claim that rests on a value of `None` is withheld.
#[derive(Debug, PartialEq)]
pub struct BrokerProfile {
    /// The smallest `frame_max` that the broker accepts in bytes, which is also the limit on an AMQP 0-9-1 login.
    pub min_frame_max: Option<u32>,
    /// The limit on an AMQP 1.0 SASL frame in bytes.
    pub max_sasl_frame_size: Option<u32>,
    /// The time for which the broker waits before it drops a connection whose handshake it refuses.
    pub refusal_delay: Option<Duration>,
    /// Whether a `basic.qos` with `global` sets one limit for the channel. Otherwise it applies to each new consumer.
    pub shares_global_prefetch: bool,
    /// The limit that a quorum queue applies to a consumer that has none.
    pub quorum_prefetch_cap: Option<u32>,
    /// Whether a restart is known to delete transient exchanges.
    pub deletes_transient_exchanges: bool,
    /// The default acknowledgement timeout, if the broker may enforce it with `basic.cancel`.
    pub cancelling_ack_timeout: Option<Duration>,
}

/// A product other than RabbitMQ.
const OTHER_PRODUCT: BrokerProfile = BrokerProfile {
    min_frame_max: None,
    max_sasl_frame_size: None,
    refusal_delay: None,
    shares_global_prefetch: true,
    quorum_prefetch_cap: None,
    deletes_transient_exchanges: true,
    cancelling_ack_timeout: None,
};
const RABBITMQ_3: BrokerProfile = BrokerProfile {
    min_frame_max: Some(4_096),
    refusal_delay: Some(Duration::from_secs(3)),
    quorum_prefetch_cap: Some(2_000),
    ..OTHER_PRODUCT
};
const RABBITMQ_4_0: BrokerProfile = BrokerProfile { max_sasl_frame_size: Some(8_192), ..RABBITMQ_3 };
const RABBITMQ_4_1: BrokerProfile = BrokerProfile { min_frame_max: Some(8_192), ..RABBITMQ_4_0 };
/// The default metadata store is Khepri, which stores every exchange on disk.
const RABBITMQ_4_2: BrokerProfile = BrokerProfile { deletes_transient_exchanges: false, ..RABBITMQ_4_1 };
const RABBITMQ_4_3: BrokerProfile = BrokerProfile {
    shares_global_prefetch: false,
    cancelling_ack_timeout: Some(Duration::from_secs(30 * 60)),
    ..RABBITMQ_4_2
};
/// A broker whose version is not in the capture. It is assumed to be any recent RabbitMQ.
const UNKNOWN_VERSION: BrokerProfile = BrokerProfile { shares_global_prefetch: true, ..RABBITMQ_4_3 };

/// The product name, the major and minor version from which a profile applies, and the profile. Newest first.
static PROFILES: &[(&str, (u32, u32), BrokerProfile)] = &[
    ("RabbitMQ", (4, 3), RABBITMQ_4_3),
    ("RabbitMQ", (4, 2), RABBITMQ_4_2),
    ("RabbitMQ", (4, 1), RABBITMQ_4_1),
    ("RabbitMQ", (4, 0), RABBITMQ_4_0),
    ("RabbitMQ", (0, 0), RABBITMQ_3),
];

impl ServerInfo {
    /// Returns the behaviour of the announced product and version.
    pub fn get_profile(&self) -> &'static BrokerProfile {
        let Some(product) = self.product.as_deref() else { return &UNKNOWN_VERSION };
        let mut rows = PROFILES.iter().filter(|(name, ..)| name.as_bytes() == product).peekable();
        if rows.peek().is_none() {
            return &OTHER_PRODUCT;
        }
        let version = self.version.as_deref().and_then(parse_version);
        rows.find(|(_, first_version, _)| version >= Some(*first_version)).map_or(&UNKNOWN_VERSION, |row| &row.2)
    }
}

/// Parses the major and minor number of a version such as `4.2.5` or `4.3.0-beta.1`.
fn parse_version(text: &[u8]) -> Option<(u32, u32)> {
    let mut numbers = str::from_utf8(text).ok()?.split('.').map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn profile_is_selected_by_product_and_version() {
        for (product, version, expected) in [
            (Some("RabbitMQ"), Some("3.13.7"), &RABBITMQ_3),
            (Some("RabbitMQ"), Some("4.0.9"), &RABBITMQ_4_0),
            (Some("RabbitMQ"), Some("4.1.0+beta.2"), &RABBITMQ_4_1),
            (Some("RabbitMQ"), Some("4.2.5"), &RABBITMQ_4_2),
            (Some("RabbitMQ"), Some("4.10.0"), &RABBITMQ_4_3),
            (Some("RabbitMQ"), Some("main"), &UNKNOWN_VERSION),
            (Some("LavinMQ"), Some("4.3.0"), &OTHER_PRODUCT),
            (None, None, &UNKNOWN_VERSION),
        ] {
            let server =
                ServerInfo { product: product.map(Into::into), version: version.map(Into::into), ..Default::default() };
            assert_eq!(server.get_profile(), expected, "{product:?} {version:?}");
        }
    }
}
