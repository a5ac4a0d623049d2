//! AMQP 1.0: framing, the type system, performatives and messages.

mod composite_spec;
mod composites;
mod deframer;
mod delivery_assembler;
mod encoding;
mod fields;
pub mod format_code;
mod frame_decoder;
mod framing;
mod message;
mod message_assembler;
mod performative;
mod section;
mod value_decoder;

pub use composite_spec::{CompositeSpec, FieldSpec};
pub use composites::*;
pub(super) use deframer::Deframer;
pub(super) use delivery_assembler::DeliveryAssembler;
pub use encoding::ValueLayout;
pub use fields::{ErrorDescription, Role};
pub use framing::{DATA_OFFSET_INDEX, HEADER_LENGTH, MIN_DATA_OFFSET, SASL_FRAME_TYPE};
pub(super) use framing::{EMPTY_FRAME, check_frame};
pub use message::{BodyKind, GenericMessage, Message, Sections, iter_unredacted_entries, parse_body_value};
pub use performative::{iter_performative_fields, parse_performative};
