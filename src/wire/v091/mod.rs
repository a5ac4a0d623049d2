//! AMQP 0-9-1 and the earlier versions 0-9 and 0-8: framing, methods, content properties and field tables.

mod deframer;
mod fields;
mod frame_decoder;
mod framing;
mod method_payload;
mod methods;
mod properties;
pub(super) mod table;

pub(super) use deframer::Deframer;
pub use fields::Fields;
pub use framing::{
    FRAME_END, FRAME_HEADER, FRAME_METHOD, FRAME_MIN_SIZE, FRAME_OVERHEAD, HEADER_LENGTH, parse_frame_type,
};
pub(super) use framing::{HEARTBEAT_FRAME, check_frame};
pub use method_payload::{METHOD_ID_LENGTH, iter_method_fields, parse_method, parse_method_arguments, parse_method_id};
pub use methods::{METHODS, Method, MethodId};
pub use properties::{ContentHeader, PROPERTIES, iter_properties};
pub use table::iter_unredacted_entries;
