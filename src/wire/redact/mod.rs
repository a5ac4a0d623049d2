//! In-place redaction of encoded AMQP fields.
//!
//! [`Redactor`] is the only traversal that overwrites secrets in wire encoding. It visits the decoded fields of a
//! buffer, finds secrets with [`crate::base::redact`], and has a [`RedactionPolicy`] overwrite them in a copy of that
//! buffer. Lengths never change, so the copy still decodes and every other field keeps its offset.

mod mask;
mod policy;
mod redactor;

pub use mask::MaskPolicy;
pub use policy::{FieldPath, RedactedCopy, RedactionPolicy, ValueEncoding};
pub use redactor::Redactor;
