//! The table of AMQP 1.0's composite types, from which the parser, the JSON output, the detail pane and the filter
//! field names derive.

use super::composite_spec::{CompositeSpec, CompositeTable, FieldSpec};
use super::encoding::Encoded;
use super::fields::{Decode, ErrorDescription, Role};
use super::format_code::{MAP8, MAP32, NULL};
use super::value_decoder::ValueDecoder;
use crate::wire::credential::Credential;
use crate::wire::error::DecodeError;
use crate::wire::value::{Items, Value};

/// A struct that represents a composite type.
pub(super) trait Composite<'a>: Sized {
    const SPEC: &'static CompositeSpec;

    /// Decodes the elements of the composite's list. Elements after the last known field are ignored.
    fn from_list(list: &'a [u8]) -> Result<Self, DecodeError>;
}

/// The composite types of [`COMPOSITES`].
pub(super) struct StandardComposites;

impl CompositeTable for StandardComposites {
    fn get_composites() -> &'static [&'static CompositeSpec] {
        COMPOSITES
    }
}

/// The decoder for untyped values that may contain the standard composites.
pub(super) type StandardDecoder = ValueDecoder<StandardComposites>;

impl<'a> Decode<'a> for Value<'a> {
    #[inline(always)]
    fn decode(encoded: Encoded<'a>) -> Result<Self, DecodeError> {
        StandardDecoder::validate_value(encoded, 1)?;
        StandardDecoder::decode_value(encoded)
    }
}

/// A map field that is null is decoded as empty.
impl<'a> Decode<'a> for Items<'a> {
    #[inline(always)]
    fn decode(encoded: Encoded<'a>) -> Result<Self, DecodeError> {
        match encoded.code {
            NULL => Ok(Items::EMPTY),
            MAP8 | MAP32 => {
                StandardDecoder::validate_value(encoded, 1)?;
                StandardDecoder::decode_map(encoded)
            }
            _ => match Value::decode(encoded)? {
                Value::Map(items) | Value::List(items) => Ok(items),
                _ => Err(DecodeError::WrongType),
            },
        }
    }
}

/// Returns the descriptor code and the encoded fields of a composite, given its descriptor and its content.
#[inline(always)]
pub(super) fn split_composite<'a>(
    (descriptor, content): (Encoded<'a>, Encoded<'a>),
) -> Result<(u8, &'a [u8]), DecodeError> {
    let code = StandardDecoder::get_descriptor_code(descriptor).ok_or(DecodeError::UnknownDescriptor)?;
    Ok((code, content.as_list()?))
}

/// Decodes one field. If a default is given, it replaces a null.
macro_rules! decode_field {
    ($encoded:expr, $type:ty) => {
        <$type>::decode($encoded)
    };
    ($encoded:expr, $type:ty, $default:expr) => {
        Option::<$type>::decode($encoded).map(|value| value.unwrap_or($default))
    };
}

/// Defines [`COMPOSITES`], and a struct for each entry of the form
/// `Name = (descriptor code, "name") { field: Type, field_with_default: Type = default, ... }`.
macro_rules! define_composites {
    ($($composite:ident $(<$lifetime:lifetime>)? = ($code:literal, $name:literal) {
        $($field:ident: $type:ty $(= $default:expr)?),*
    })*) => {
        /// The descriptions of all composite types.
        pub static COMPOSITES: &[&CompositeSpec] = &[$(<$composite>::SPEC),*];

        $(#[doc = concat!("The composite type `", $name, "`.")]
        #[derive(Clone, Copy, Debug)]
        pub struct $composite $(<$lifetime>)? { $(pub $field: $type),* }

        impl<'a> Composite<'a> for $composite $(<$lifetime>)? {
            const SPEC: &'static CompositeSpec = &CompositeSpec {
                code: $code,
                name: $name,
                // The wrappers are generic over `'a`, which the functions of a type that names `'a` are not.
                fields: &[$({
                    fn to_display_value<'a>(value: Value<'a>) -> Value<'a> {
                        <$type>::to_display_value(value)
                    }
                    fn validate<'a>(encoded: Encoded<'a>) -> Result<(), DecodeError> {
                        decode_field!(encoded, $type $(, $default)?).map(drop)
                    }
                    FieldSpec { name: stringify!($field), to_display_value, validate }
                }),*],
            };

            #[inline(always)]
            #[allow(unused_mut, unused_variables, reason = "some composites have no fields")]
            fn from_list(mut list: &'a [u8]) -> Result<Self, DecodeError> {
                Ok(Self { $($field: decode_field!(Encoded::read_field(&mut list)?, $type $(, $default)?)?),* })
            }
        }

        impl<'a> Decode<'a> for $composite $(<$lifetime>)? {
            #[inline]
            fn decode(encoded: Encoded<'a>) -> Result<Self, DecodeError> {
                match split_composite(encoded.split_described()?)? {
                    ($code, list) => Self::from_list(list),
                    _ => Err(DecodeError::UnknownDescriptor),
                }
            }
        })*
    };
}

/// Defines enums whose variants are composites. The descriptor selects the variant.
macro_rules! define_choices {
    ($($(#[$attribute:meta])* $choice:ident { $($composite:ident $(<$lifetime:lifetime>)?),* })*) => {
        $($(#[$attribute])*
        #[derive(Clone, Copy, Debug)]
        pub enum $choice<'a> { $($composite($composite $(<$lifetime>)?)),* }

        impl<'a> $choice<'a> {
            /// The descriptions of all variants.
            pub const ALL: &'static [&'static CompositeSpec] = &[$(<$composite>::SPEC),*];

            #[inline]
            pub fn get_spec(&self) -> &'static CompositeSpec {
                match self { $(Self::$composite(_) => <$composite>::SPEC),* }
            }

            /// Returns the name of the variant as the specification spells it.
            #[inline]
            pub fn get_name(&self) -> &'static str {
                self.get_spec().name
            }

            /// Decodes `list` as the variant with the descriptor `code`. The variants are tried in their order.
            #[inline(always)]
            pub(super) fn from_list(code: u8, list: &'a [u8]) -> Result<Self, DecodeError> {
                $(if code == <$composite>::SPEC.code {
                    return $composite::from_list(list).map(Self::$composite);
                })*
                Err(DecodeError::UnknownDescriptor)
            }
        }

        impl<'a> Decode<'a> for $choice<'a> {
            #[inline(never)]
            fn decode(encoded: Encoded<'a>) -> Result<Self, DecodeError> {
                let (code, list) = split_composite(encoded.split_described()?)?;
                Self::from_list(code, list)
            }
        })*
    };
}

/// A string, a symbol or a binary.
type Text<'a> = &'a [u8];
/// A field with `multiple="true"`: null, one symbol, or an array of symbols.
type Symbols<'a> = Value<'a>;

define_choices! {
    /// The body of a frame: one of the nine performatives (§2.7) or of the five SASL frames (§5.3.3).
    #[expect(clippy::large_enum_variant, reason = "it is only ever on the stack, and boxing would allocate")]
    Performative {
        Transfer<'a>, Disposition<'a>, Flow<'a>, Open<'a>, Begin<'a>, Attach<'a>, Detach<'a>, End<'a>, Close<'a>,
        SaslMechanisms<'a>, SaslInit<'a>, SaslChallenge<'a>, SaslResponse<'a>, SaslOutcome<'a>
    }
    /// The target of a link: a node (§3.5.4) or a transaction coordinator (§4.5.1).
    Destination { Target<'a>, Coordinator<'a> }
    /// The state of a delivery (§3.4), including the transactional states (§4.5.5 and §4.5.6).
    DeliveryState { Accepted, Rejected<'a>, Released, Modified<'a>, Received, Declared<'a>, TransactionalState<'a> }
    /// A terminal delivery state.
    Outcome { Accepted, Rejected<'a>, Released, Modified<'a>, Declared<'a> }
}

impl Performative<'_> {
    pub const TRANSFER: &'static CompositeSpec = Transfer::SPEC;
    pub const DISPOSITION: &'static CompositeSpec = Disposition::SPEC;
}

impl<'a> DeliveryState<'a> {
    /// Returns the outcome, if the state has one. Within a transaction, it takes effect only with the commit.
    pub fn get_outcome(self) -> Option<Outcome<'a>> {
        match self {
            Self::Accepted(outcome) => Some(Outcome::Accepted(outcome)),
            Self::Rejected(outcome) => Some(Outcome::Rejected(outcome)),
            Self::Released(outcome) => Some(Outcome::Released(outcome)),
            Self::Modified(outcome) => Some(Outcome::Modified(outcome)),
            Self::Declared(outcome) => Some(Outcome::Declared(outcome)),
            Self::TransactionalState(state) => state.outcome,
            Self::Received(_) => None,
        }
    }
}

// An enumerated field, such as `snd_settle_mode`, keeps the numeric values of the specification.
define_composites! {
    // Performatives (§2.7) and their errors (§2.8.14).
    Open<'a> = (0x10, "open") {
        container_id: Text<'a> = b"", hostname: Option<Text<'a>>, max_frame_size: u32 = u32::MAX,
        channel_max: u16 = u16::MAX, idle_time_out: Option<u32>, outgoing_locales: Symbols<'a>,
        incoming_locales: Symbols<'a>, offered_capabilities: Symbols<'a>, desired_capabilities: Symbols<'a>,
        properties: Items<'a>
    }
    Begin<'a> = (0x11, "begin") {
        remote_channel: Option<u16>, next_outgoing_id: u32, incoming_window: u32, outgoing_window: u32,
        handle_max: u32 = u32::MAX, offered_capabilities: Symbols<'a>, desired_capabilities: Symbols<'a>,
        properties: Items<'a>
    }
    Attach<'a> = (0x12, "attach") {
        name: Text<'a>, handle: u32, role: Role, snd_settle_mode: u8 = 2, rcv_settle_mode: u8 = 0,
        source: Option<Source<'a>>, target: Option<Destination<'a>>, unsettled: Items<'a>,
        incomplete_unsettled: bool = false, initial_delivery_count: Option<u32>, max_message_size: Option<u64>,
        offered_capabilities: Symbols<'a>, desired_capabilities: Symbols<'a>, properties: Items<'a>
    }
    Flow<'a> = (0x13, "flow") {
        next_incoming_id: Option<u32>, incoming_window: u32, next_outgoing_id: u32, outgoing_window: u32,
        handle: Option<u32>, delivery_count: Option<u32>, link_credit: Option<u32>, available: Option<u32>,
        drain: bool = false, echo: bool = false, properties: Items<'a>
    }
    Transfer<'a> = (0x14, "transfer") {
        handle: u32, delivery_id: Option<u32>, delivery_tag: Option<Text<'a>>, message_format: Option<u32>,
        settled: Option<bool>, more: bool = false, rcv_settle_mode: Option<u8>, state: Option<DeliveryState<'a>>,
        resume: bool = false, aborted: bool = false, batchable: bool = false
    }
    Disposition<'a> = (0x15, "disposition") {
        role: Role, first: u32, last: Option<u32>, settled: bool = false, state: Option<DeliveryState<'a>>,
        batchable: bool = false
    }
    Detach<'a> = (0x16, "detach") { handle: u32, closed: bool = false, error: Option<Error<'a>> }
    End<'a> = (0x17, "end") { error: Option<Error<'a>> }
    Close<'a> = (0x18, "close") { error: Option<Error<'a>> }
    Error<'a> = (0x1d, "error") { condition: Text<'a> = b"", description: Option<ErrorDescription<'a>>, info: Items<'a> }

    // Delivery states (§3.4).
    Received = (0x23, "received") { section_number: u32, section_offset: u64 }
    Accepted = (0x24, "accepted") {}
    Rejected<'a> = (0x25, "rejected") { error: Option<Error<'a>> }
    Released = (0x26, "released") {}
    Modified<'a> = (0x27, "modified") {
        delivery_failed: bool = false, undeliverable_here: bool = false, message_annotations: Items<'a>
    }

    // Termini (§3.5.3 and §3.5.4).
    Source<'a> = (0x28, "source") {
        address: Option<Text<'a>>, durable: u32 = 0, expiry_policy: Text<'a> = b"session-end", timeout: u32 = 0,
        dynamic: bool = false, dynamic_node_properties: Items<'a>, distribution_mode: Option<Text<'a>>,
        filter: Items<'a>, default_outcome: Option<Outcome<'a>>, outcomes: Symbols<'a>, capabilities: Symbols<'a>
    }
    Target<'a> = (0x29, "target") {
        address: Option<Text<'a>>, durable: u32 = 0, expiry_policy: Text<'a> = b"session-end", timeout: u32 = 0,
        dynamic: bool = false, dynamic_node_properties: Items<'a>, capabilities: Symbols<'a>
    }

    // Transactions (§4.5).
    Coordinator<'a> = (0x30, "coordinator") { capabilities: Symbols<'a> }
    Declare<'a> = (0x31, "declare") { global_id: Option<Value<'a>> }
    Discharge<'a> = (0x32, "discharge") { txn_id: Text<'a>, fail: bool = false }
    Declared<'a> = (0x33, "declared") { txn_id: Text<'a> }
    TransactionalState<'a> = (0x34, "transactional-state") { txn_id: Text<'a>, outcome: Option<Outcome<'a>> }

    // SASL frames (§5.3.3).
    SaslMechanisms<'a> = (0x40, "sasl-mechanisms") { sasl_server_mechanisms: Symbols<'a> }
    SaslInit<'a> = (0x41, "sasl-init") {
        mechanism: Text<'a>, initial_response: Option<Credential<'a>>, hostname: Option<Text<'a>>
    }
    SaslChallenge<'a> = (0x42, "sasl-challenge") { challenge: Option<Credential<'a>> }
    SaslResponse<'a> = (0x43, "sasl-response") { response: Option<Credential<'a>> }
    SaslOutcome<'a> = (0x44, "sasl-outcome") { code: u8, additional_data: Option<Credential<'a>> }

    // Message sections (§3.2.1 and §3.2.4).
    Header = (0x70, "header") {
        durable: bool = false, priority: u8 = 4, ttl: Option<u32>, first_acquirer: bool = false, delivery_count: u32 = 0
    }
    Properties<'a> = (0x73, "properties") {
        message_id: Option<Value<'a>>, user_id: Option<Text<'a>>, to: Option<Text<'a>>, subject: Option<Text<'a>>,
        reply_to: Option<Text<'a>>, correlation_id: Option<Value<'a>>, content_type: Option<Text<'a>>,
        content_encoding: Option<Text<'a>>, absolute_expiry_time: Option<Value<'a>>, creation_time: Option<Value<'a>>,
        group_id: Option<Text<'a>>, group_sequence: Option<u32>, reply_to_group_id: Option<Text<'a>>
    }
}
