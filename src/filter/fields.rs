//! The fields that a filter can refer to. The table in `docs/filters.md` is generated from [`FIELDS`].

use crate::base::Side;
use crate::model::trace::{Fate, StepKind};
use crate::rules::{self, Confidence, Severity};
use crate::wire::FrameType;
use crate::wire::v10::{COMPOSITES, Performative};
use crate::wire::v091::{METHODS, PROPERTIES};

/// The kind of record that a filter is evaluated on, which determines the available fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Scope {
    Frames,
    Messages,
    /// Findings, and in a report also connections and queues.
    Findings,
    /// The union of the other scopes, as in the UI.
    Everything,
}

/// The type of a field, which determines how literals are parsed and which operators apply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FieldType {
    Text,
    Number,
    Size,
    Duration,
    Flag,
    /// One of [`Field::get_enum_values`].
    Enum,
    /// The type is that of the value on the wire.
    Dynamic,
}

/// The definition of a predefined field.
pub struct FieldSpec {
    pub name: &'static str,
    pub description: &'static str,
    pub scopes: &'static [Scope],
    pub(super) field: Field,
    pub(super) field_type: FieldType,
}

impl FieldSpec {
    pub(super) fn is_in_scope(&self, scope: Scope) -> bool {
        scope == Scope::Everything || self.scopes.contains(&scope)
    }
}

/// Defines [`Field`] and [`FIELDS`] from one table.
macro_rules! define_fields {
    ($($variant:ident = $name:literal, $field_type:ident, [$($scope:ident)*], $description:literal;)*) => {
        /// A field that a filter refers to.
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum Field {
            $($variant,)*
            /// The application header with this name.
            Header(Vec<u8>),
            /// The method field or message property with this name in the specification.
            Wire(&'static str),
        }

        /// The predefined fields, in the order in which they are documented and completed.
        pub static FIELDS: &[FieldSpec] = &[$(FieldSpec {
            name: $name,
            description: $description,
            scopes: &[$(Scope::$scope),*],
            field: Field::$variant,
            field_type: FieldType::$field_type,
        }),*];
    };
}

define_fields! {
    Connection = "connection", Number, [Frames Messages Findings], "the connection's number in the report";
    Channel = "channel", Number, [Frames Messages Findings], "the channel's number";
    Client = "client", Text, [Frames Messages Findings],
        "the connection's name, as it is or with generated parts as `*`";
    Address = "address", Text, [Frames Messages Findings], "the client's IP address, with or without its port";
    Library = "library", Text, [Frames Messages Findings], "the client library";
    User = "user", Text, [Frames Messages Findings], "the user that logged in";
    Vhost = "vhost", Text, [Frames Messages Findings], "the virtual host";
    Queue = "queue", Text, [Frames Messages Findings], "the queue, also of deliveries and acks";
    Exchange = "exchange", Text, [Frames Messages Findings], "the exchange";
    Method = "method", Enum, [Frames Messages Findings],
        "such as `basic.nack` or `transfer`; of any step, or any evidence";
    Packet = "packet", Number, [Frames Messages Findings], "the packet's number";
    Time = "time", Duration, [Frames Messages Findings], "since the capture's first packet";
    RoutingKey = "routing_key", Text, [Frames Messages], "the routing key";
    Tag = "tag", Number, [Frames Messages], "a delivery tag or confirm number";
    Size = "size", Size, [Frames Messages], "of a frame's payload, or of a message's body";
    Redelivered = "redelivered", Flag, [Frames Messages], "whether it was delivered before";
    Body = "body", Text, [Frames Messages], "the start of the body, as it is on the wire";
    Text = "text", Text, [Frames Messages], "the exchange, the routing key, any property or header value, or the body";
    FrameType = "frame", Enum, [Frames], "`protocol-header`, `method`, `header`, `body` or `heartbeat`";
    Sender = "from", Enum, [Frames], "`client` or `broker`";
    Consumer = "consumer", Text, [Frames], "the consumer's tag, also of acks";
    Message = "message", Number, [Frames Messages], "the message's number in `messages`";
    Fate = "fate", Enum, [Messages], "how it ended, such as `acked`, `returned` or `open`";
    Step = "step", Enum, [Messages], "any of its steps, such as `requeued` or `dead-lettered`";
    Deliveries = "deliveries", Number, [Messages], "how often it was delivered";
    Ambiguous = "ambiguous", Flag, [Messages], "whether identical messages make its steps uncertain";
    ConfirmTime = "confirm_time", Duration, [Messages], "from publish to confirm";
    Wait = "wait", Duration, [Messages], "from publish, requeue or rejection to delivery";
    AckTime = "ack_time", Duration, [Messages], "from delivery to ack, nack or reject";
    RoundTrip = "round_trip", Duration, [Messages], "from a request to the delivery of its reply";
    Rule = "rule", Enum, [Findings], "the rule's id";
    Severity = "severity", Enum, [Findings], "`note`, `warning` or `error`, in rising order";
    Confidence = "confidence", Enum, [Findings], "`suspected`, `proven` or `confirmed`, in rising order";
    Count = "count", Number, [Findings], "how often it happened";
}

impl Field {
    /// Returns whether the field names a connection, a client, a queue or an exchange.
    pub(super) fn is_name(&self) -> bool {
        use Field::{Address, Client, Connection, Exchange, Library, Queue, User, Vhost};
        matches!(self, Connection | Client | Address | Library | User | Vhost | Queue | Exchange)
    }

    /// Returns the values of a field of [`FieldType::Enum`]. Severities and confidences are in ascending order.
    pub(super) fn get_enum_values(&self) -> Vec<&'static str> {
        match self {
            Self::Method => {
                let method_names = METHODS.iter().map(|method| method.name);
                method_names.chain(Performative::ALL.iter().map(|performative| performative.name)).collect()
            }
            Self::FrameType => FrameType::ALL.iter().map(|frame_type| frame_type.get_name()).collect(),
            Self::Sender => Side::BOTH.map(Side::get_name).into(),
            Self::Fate => Fate::ALL.iter().map(|fate| fate.get_name()).collect(),
            Self::Step => StepKind::ALL.iter().map(|step_kind| step_kind.get_name()).collect(),
            Self::Rule => rules::list_rules().iter().map(|rule| rule.id).collect(),
            Self::Severity => Severity::ALL.iter().rev().map(|severity| severity.get_name()).collect(),
            Self::Confidence => {
                [Confidence::Suspected, Confidence::Proven, Confidence::Confirmed].map(Confidence::get_name).into()
            }
            _ => Vec::new(),
        }
    }
}

/// Returns the names from the AMQP 0-9-1 and 1.0 specifications that are valid as [`Field::Wire`] in `scope`.
pub(super) fn get_wire_field_names(scope: Scope) -> Vec<&'static str> {
    if scope == Scope::Findings {
        return Vec::new();
    }
    let includes_frames = scope != Scope::Messages;
    let mut names: Vec<_> = PROPERTIES.iter().map(|property| property.name).collect();
    if includes_frames {
        names.extend(METHODS.iter().flat_map(|method| method.fields).map(|field| field.name));
    }
    for composite in COMPOSITES {
        if includes_frames || matches!(composite.name, "header" | "properties") {
            names.extend(composite.fields.iter().map(|field| field.name));
        }
    }
    names
}
