//! The method table, from which the parser, the JSON output, the detail pane and the filter field names derive.
//!
//! The table has the methods of the AMQP 0-9-1 XML specification, RabbitMQ's extensions, and those methods of 0-8 and
//! 0-9 that brokers implemented. The arguments follow the class id and the method id in a method frame (§4.2.4).

use super::fields::{
    Bit, Domain, FieldSpec, Long, LongLong, LongStr, LongStrSince09, Octet, Reader, ReplyText, Secret, Short, ShortStr,
    Table, TableSince09, decoded,
};
use crate::base::Side;
use crate::wire::error::DecodeError;

const CLIENT: Option<Side> = Some(Side::Client);
const BROKER: Option<Side> = Some(Side::Broker);
const EITHER: Option<Side> = None;

/// The static description of a method.
pub struct MethodSpec {
    pub id: MethodId,
    /// The class id and the method id.
    pub wire_ids: (u16, u16),
    /// The name as the specification spells it, such as `basic.get-ok`.
    pub name: &'static str,
    /// The only side that sends this method, or `None` if both sides do.
    pub sender: Option<Side>,
    pub fields: &'static [FieldSpec],
}

/// Removes the `r#` from the name of a field that is a Rust keyword.
const fn strip_raw_prefix(identifier: &'static str) -> &'static str {
    if let [b'r', b'#', ..] = identifier.as_bytes() { identifier.split_at(2).1 } else { identifier }
}

/// Defines [`MethodId`], [`Method`] and [`METHODS`] from entries of the form
/// `Variant = (class id, method id, "name", SENDER) { field: Domain, ... }`.
macro_rules! define_methods {
    ($($method:ident = ($class_id:literal, $method_id:literal, $name:literal, $sender:ident) {
        $($field:ident: $domain:ident),*
    })*) => {
        /// Identifies a method without its arguments. The discriminant is its index in [`METHODS`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum MethodId { $($method),* }

        /// A decoded method, which borrows from the payload of its frame.
        #[derive(Clone, Copy, Debug)]
        pub enum Method<'a> { $($method { $($field: decoded::$domain<'a>),* }),* }

        /// The descriptions of all methods, indexed by [`MethodId`].
        pub static METHODS: &[MethodSpec] = &[$(MethodSpec {
            id: MethodId::$method,
            wire_ids: ($class_id, $method_id),
            name: $name,
            sender: $sender,
            fields: &[$(FieldSpec { name: strip_raw_prefix(stringify!($field)), read_value: <$domain>::read_value }),*],
        }),*];

        impl MethodId {
            #[inline(always)]
            pub fn from_wire_ids(class_id: u16, method_id: u16) -> Option<Self> {
                match (class_id, method_id) {
                    $(($class_id, $method_id) => Some(Self::$method),)*
                    _ => None,
                }
            }
        }

        impl<'a> Method<'a> {
            /// Parses the arguments of the method `id`, which must be all that `reader` contains.
            #[inline(always)]
            pub(super) fn parse(id: MethodId, mut reader: Reader<'a>) -> Result<Self, DecodeError> {
                let method = match id {
                    $(MethodId::$method => Self::$method { $($field: <$domain>::read_field(&mut reader)?),* }),*
                };
                reader.check_exhausted()?;
                Ok(method)
            }

            #[inline]
            pub fn get_id(&self) -> MethodId {
                match self { $(Self::$method { .. } => MethodId::$method),* }
            }
        }
    };
}

impl MethodId {
    #[inline]
    pub fn get_spec(self) -> &'static MethodSpec {
        &METHODS[self as usize]
    }

    pub fn get_name(self) -> &'static str {
        self.get_spec().name
    }

    /// Returns the request to which this method is the response, or `None` if it is not a response.
    pub fn get_request(self) -> Option<Self> {
        match self {
            Self::BasicGetEmpty => Some(Self::BasicGet),
            // The table lists each `-ok` method directly after its request.
            _ => self.get_name().ends_with("-ok").then(|| METHODS[self as usize - 1].id),
        }
    }
}

define_methods! {
    ConnectionStart = (10, 10, "connection.start", BROKER) {
        version_major: Octet, version_minor: Octet, server_properties: Table, mechanisms: LongStr, locales: LongStr
    }
    ConnectionStartOk = (10, 11, "connection.start-ok", CLIENT) {
        client_properties: Table, mechanism: ShortStr, response: Secret, locale: ShortStr
    }
    ConnectionSecure = (10, 20, "connection.secure", BROKER) { challenge: Secret }
    ConnectionSecureOk = (10, 21, "connection.secure-ok", CLIENT) { response: Secret }
    ConnectionTune = (10, 30, "connection.tune", BROKER) { channel_max: Short, frame_max: Long, heartbeat: Short }
    ConnectionTuneOk = (10, 31, "connection.tune-ok", CLIENT) { channel_max: Short, frame_max: Long, heartbeat: Short }
    ConnectionOpen = (10, 40, "connection.open", CLIENT) { virtual_host: ShortStr, capabilities: ShortStr, insist: Bit }
    ConnectionOpenOk = (10, 41, "connection.open-ok", BROKER) { known_hosts: ShortStr }
    ConnectionRedirect = (10, 42, "connection.redirect", BROKER) { host: ShortStr, known_hosts: ShortStr }
    ConnectionClose = (10, 50, "connection.close", EITHER) {
        reply_code: Short, reply_text: ReplyText, class_id: Short, method_id: Short
    }
    ConnectionCloseOk = (10, 51, "connection.close-ok", EITHER) {}
    ConnectionBlocked = (10, 60, "connection.blocked", EITHER) { reason: ShortStr }
    ConnectionUnblocked = (10, 61, "connection.unblocked", EITHER) {}
    ConnectionUpdateSecret = (10, 70, "connection.update-secret", CLIENT) { new_secret: Secret, reason: ShortStr }
    ConnectionUpdateSecretOk = (10, 71, "connection.update-secret-ok", BROKER) {}

    ChannelOpen = (20, 10, "channel.open", CLIENT) { out_of_band: ShortStr }
    ChannelOpenOk = (20, 11, "channel.open-ok", BROKER) { channel_id: LongStrSince09 }
    ChannelFlow = (20, 20, "channel.flow", EITHER) { active: Bit }
    ChannelFlowOk = (20, 21, "channel.flow-ok", EITHER) { active: Bit }
    ChannelAlert = (20, 30, "channel.alert", BROKER) { reply_code: Short, reply_text: ReplyText, details: Table }
    ChannelClose = (20, 40, "channel.close", EITHER) {
        reply_code: Short, reply_text: ReplyText, class_id: Short, method_id: Short
    }
    ChannelCloseOk = (20, 41, "channel.close-ok", EITHER) {}

    AccessRequest = (30, 10, "access.request", CLIENT) {
        realm: ShortStr, exclusive: Bit, passive: Bit, active: Bit, write: Bit, read: Bit
    }
    AccessRequestOk = (30, 11, "access.request-ok", BROKER) { ticket: Short }

    ExchangeDeclare = (40, 10, "exchange.declare", CLIENT) {
        ticket: Short, exchange: ShortStr, r#type: ShortStr, passive: Bit, durable: Bit, auto_delete: Bit,
        internal: Bit, no_wait: Bit, arguments: Table
    }
    ExchangeDeclareOk = (40, 11, "exchange.declare-ok", BROKER) {}
    ExchangeDelete = (40, 20, "exchange.delete", CLIENT) {
        ticket: Short, exchange: ShortStr, if_unused: Bit, no_wait: Bit
    }
    ExchangeDeleteOk = (40, 21, "exchange.delete-ok", BROKER) {}
    ExchangeBound = (40, 22, "exchange.bound", CLIENT) { exchange: ShortStr, routing_key: ShortStr, queue: ShortStr }
    ExchangeBoundOk = (40, 23, "exchange.bound-ok", BROKER) { reply_code: Short, reply_text: ReplyText }
    ExchangeBind = (40, 30, "exchange.bind", CLIENT) {
        ticket: Short, destination: ShortStr, source: ShortStr, routing_key: ShortStr, no_wait: Bit, arguments: Table
    }
    ExchangeBindOk = (40, 31, "exchange.bind-ok", BROKER) {}
    ExchangeUnbind = (40, 40, "exchange.unbind", CLIENT) {
        ticket: Short, destination: ShortStr, source: ShortStr, routing_key: ShortStr, no_wait: Bit, arguments: Table
    }
    ExchangeUnbindOk = (40, 51, "exchange.unbind-ok", BROKER) {}

    QueueDeclare = (50, 10, "queue.declare", CLIENT) {
        ticket: Short, queue: ShortStr, passive: Bit, durable: Bit, exclusive: Bit, auto_delete: Bit, no_wait: Bit,
        arguments: Table
    }
    QueueDeclareOk = (50, 11, "queue.declare-ok", BROKER) { queue: ShortStr, message_count: Long, consumer_count: Long }
    QueueBind = (50, 20, "queue.bind", CLIENT) {
        ticket: Short, queue: ShortStr, exchange: ShortStr, routing_key: ShortStr, no_wait: Bit, arguments: Table
    }
    QueueBindOk = (50, 21, "queue.bind-ok", BROKER) {}
    QueuePurge = (50, 30, "queue.purge", CLIENT) { ticket: Short, queue: ShortStr, no_wait: Bit }
    QueuePurgeOk = (50, 31, "queue.purge-ok", BROKER) { message_count: Long }
    QueueDelete = (50, 40, "queue.delete", CLIENT) {
        ticket: Short, queue: ShortStr, if_unused: Bit, if_empty: Bit, no_wait: Bit
    }
    QueueDeleteOk = (50, 41, "queue.delete-ok", BROKER) { message_count: Long }
    QueueUnbind = (50, 50, "queue.unbind", CLIENT) {
        ticket: Short, queue: ShortStr, exchange: ShortStr, routing_key: ShortStr, arguments: Table
    }
    QueueUnbindOk = (50, 51, "queue.unbind-ok", BROKER) {}

    BasicQos = (60, 10, "basic.qos", CLIENT) { prefetch_size: Long, prefetch_count: Short, global: Bit }
    BasicQosOk = (60, 11, "basic.qos-ok", BROKER) {}
    BasicConsume = (60, 20, "basic.consume", CLIENT) {
        ticket: Short, queue: ShortStr, consumer_tag: ShortStr, no_local: Bit, no_ack: Bit, exclusive: Bit,
        no_wait: Bit, arguments: TableSince09
    }
    BasicConsumeOk = (60, 21, "basic.consume-ok", BROKER) { consumer_tag: ShortStr }
    BasicCancel = (60, 30, "basic.cancel", EITHER) { consumer_tag: ShortStr, no_wait: Bit }
    BasicCancelOk = (60, 31, "basic.cancel-ok", EITHER) { consumer_tag: ShortStr }
    BasicPublish = (60, 40, "basic.publish", CLIENT) {
        ticket: Short, exchange: ShortStr, routing_key: ShortStr, mandatory: Bit, immediate: Bit
    }
    BasicReturn = (60, 50, "basic.return", BROKER) {
        reply_code: Short, reply_text: ReplyText, exchange: ShortStr, routing_key: ShortStr
    }
    BasicDeliver = (60, 60, "basic.deliver", BROKER) {
        consumer_tag: ShortStr, delivery_tag: LongLong, redelivered: Bit, exchange: ShortStr, routing_key: ShortStr
    }
    BasicGet = (60, 70, "basic.get", CLIENT) { ticket: Short, queue: ShortStr, no_ack: Bit }
    BasicGetOk = (60, 71, "basic.get-ok", BROKER) {
        delivery_tag: LongLong, redelivered: Bit, exchange: ShortStr, routing_key: ShortStr, message_count: Long
    }
    BasicGetEmpty = (60, 72, "basic.get-empty", BROKER) { cluster_id: ShortStr }
    BasicAck = (60, 80, "basic.ack", EITHER) { delivery_tag: LongLong, multiple: Bit }
    BasicReject = (60, 90, "basic.reject", CLIENT) { delivery_tag: LongLong, requeue: Bit }
    BasicRecoverAsync = (60, 100, "basic.recover-async", CLIENT) { requeue: Bit }
    BasicRecover = (60, 110, "basic.recover", CLIENT) { requeue: Bit }
    BasicRecoverOk = (60, 111, "basic.recover-ok", BROKER) {}
    BasicNack = (60, 120, "basic.nack", EITHER) { delivery_tag: LongLong, multiple: Bit, requeue: Bit }
    BasicCredit = (60, 200, "basic.credit", CLIENT) { consumer_tag: ShortStr, credit: Long, drain: Bit }
    BasicCreditOk = (60, 201, "basic.credit-ok", BROKER) { available: Long }
    BasicCreditDrained = (60, 202, "basic.credit-drained", BROKER) { consumer_tag: ShortStr, credit_drained: Long }

    ConfirmSelect = (85, 10, "confirm.select", CLIENT) { no_wait: Bit }
    ConfirmSelectOk = (85, 11, "confirm.select-ok", BROKER) {}

    TxSelect = (90, 10, "tx.select", CLIENT) {}
    TxSelectOk = (90, 11, "tx.select-ok", BROKER) {}
    TxCommit = (90, 20, "tx.commit", CLIENT) {}
    TxCommitOk = (90, 21, "tx.commit-ok", BROKER) {}
    TxRollback = (90, 30, "tx.rollback", CLIENT) {}
    TxRollbackOk = (90, 31, "tx.rollback-ok", BROKER) {}
}
