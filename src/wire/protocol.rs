//! Identifiers for protocols, frame formats and frame types, which both AMQP codecs share.

use std::fmt;

use crate::stream::StreamRange;

/// The length in bytes of an AMQP protocol header: `AMQP` and four version bytes.
pub const PROTOCOL_HEADER_LENGTH: usize = 8;
/// The bytes with which every AMQP protocol header starts.
pub const PROTOCOL_HEADER_PREFIX: &[u8] = b"AMQP";

/// A protocol that the first bytes of a stream identify.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Amqp08,
    Amqp09,
    Amqp091,
    Amqp010,
    Amqp10,
    /// The SASL layer that precedes AMQP 1.0.
    Amqp10Sasl,
    /// An AMQP protocol header with these four version bytes, which identify no known version.
    AmqpOther([u8; 4]),
    Tls,
    Http,
    Mqtt,
    Stomp,
    Kafka,
    Ssh,
    /// The RabbitMQ stream protocol.
    Stream,
    Unknown,
}

impl Protocol {
    /// Returns the AMQP version in the protocol header at the start of `bytes`, if there is a complete one.
    pub(super) fn parse_header(bytes: &[u8]) -> Option<Self> {
        Some(match *bytes.strip_prefix(PROTOCOL_HEADER_PREFIX)?.first_chunk()? {
            [0, 0, 9, 1] => Self::Amqp091,
            [1, 1, 0, 9] | [0, 0, 9, 0] => Self::Amqp09,
            [1, 1, 8, 0] | [1, 1, 9, 1] => Self::Amqp08,
            [1, 1, 0, 10] => Self::Amqp010,
            [0, 1, 0, 0] => Self::Amqp10,
            [3, 1, 0, 0] => Self::Amqp10Sasl,
            version => Self::AmqpOther(version),
        })
    }

    /// Returns whether this is any version of AMQP, including those that are not decoded.
    pub fn is_amqp(self) -> bool {
        self.is_v091() || self.is_v10() || matches!(self, Self::Amqp010 | Self::AmqpOther(_))
    }

    /// Returns whether this protocol uses the frame format of AMQP 0-9-1.
    pub fn is_v091(self) -> bool {
        matches!(self, Self::Amqp08 | Self::Amqp09 | Self::Amqp091)
    }

    /// Returns whether this protocol uses the frame format of AMQP 1.0.
    pub fn is_v10(self) -> bool {
        matches!(self, Self::Amqp10 | Self::Amqp10Sasl)
    }

    /// Returns the format of this protocol's frames, or `None` if they are not decoded.
    pub fn get_frame_format(self) -> Option<FrameFormat> {
        if self.is_v091() { Some(FrameFormat::V091) } else { self.is_v10().then_some(FrameFormat::V10) }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Amqp08 => "AMQP 0-8",
            Self::Amqp09 => "AMQP 0-9",
            Self::Amqp091 => "AMQP 0-9-1",
            Self::Amqp010 => "AMQP 0-10",
            Self::Amqp10 => "AMQP 1.0",
            Self::Amqp10Sasl => "AMQP 1.0 with SASL",
            Self::AmqpOther([id, major, minor, revision]) => {
                return write!(formatter, "AMQP of version {id}.{major}.{minor}.{revision}");
            }
            Self::Tls => "TLS",
            Self::Http => "HTTP",
            Self::Mqtt => "MQTT",
            Self::Stomp => "STOMP",
            Self::Kafka => "Kafka",
            Self::Ssh => "SSH",
            Self::Stream => "RabbitMQ's stream protocol",
            Self::Unknown => "an unknown protocol",
        })
    }
}

crate::base::schema_of_string!(Protocol);

impl serde::Serialize for Protocol {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// The layout of frames in a stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FrameFormat {
    /// A 7-byte header, the payload and a frame-end byte (AMQP 0-9-1, section 4.2.3).
    #[default]
    V091,
    /// An 8-byte header, an optional extended header and the frame body (AMQP 1.0, section 2.3.1).
    V10,
}

/// The position and the layout of a frame in its direction of the stream.
///
/// Inside a transform such as TLS, the offsets refer to the transform's output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameLocation {
    /// The complete frame, including its header and its frame-end byte. Parts of it can lie in a gap.
    pub stream_range: StreamRange,
    /// For a protocol header, this is the format of the frames that follow, or the default if they are not decoded.
    pub format: FrameFormat,
}

// This is the type of a frame in every output. An AMQP 1.0 performative counts as a method, and an empty frame as a
// heartbeat. A doc comment here would become part of the published JSON schema.
/// The type of a frame, as selected by the `frame` filter field.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    schemars::JsonSchema,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum FrameType {
    ProtocolHeader,
    Method,
    Header,
    Body,
    Heartbeat,
}

impl FrameType {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    /// Returns the name that outputs and filters use, such as `protocol-header`.
    pub fn get_name(self) -> &'static str {
        self.into()
    }
}
