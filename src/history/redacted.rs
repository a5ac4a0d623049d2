//! Record fields that hold bytes from the wire. They are redacted as they are written, so no credential reaches the
//! disk.

use std::ops::Range;

use serde::{Deserialize, Serialize, Serializer};

use super::codec::{append_value, serialize_bytes};
use crate::base::redact;
use crate::wire::redact::{MaskPolicy, Redactor};

/// A name from the wire, in which serialization replaces each credential with a placeholder.
#[derive(Clone, Copy, Deserialize)]
pub struct RedactedText<'a>(pub &'a [u8]);

impl Serialize for RedactedText<'_> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&redact::redact_secrets(self.0))
    }
}

/// Fields in AMQP wire encoding whose credentials are masked. They still decode, at their original offsets.
#[derive(Default, Deserialize)]
pub struct RedactedBytes<'a> {
    pub bytes: &'a [u8],
    /// The ranges of `bytes` that held credentials. They may overlap.
    pub redacted_ranges: Vec<Range<usize>>,
}

impl RedactedBytes<'_> {
    /// Appends the encoding of a `RedactedBytes` to `page`. `redact` must pass the fields of `original` to the
    /// redactor.
    ///
    /// This replaces an implementation of `Serialize`, so that the bytes are masked in the page without a second copy.
    #[inline]
    pub(super) fn append_to(page: &mut Vec<u8>, original: &[u8], redact: impl FnOnce(&mut Redactor<'_, MaskPolicy>)) {
        #[derive(Serialize)]
        struct OriginalBytes<'a>(#[serde(serialize_with = "serialize_bytes")] &'a [u8]);

        append_value(page, &OriginalBytes(original));
        let copy_offset = page.len() - original.len();
        let mut redactor = Redactor::new(original, &mut page[copy_offset..], MaskPolicy::default());
        redact(&mut redactor);
        let redacted_ranges = redactor.into_policy().ranges;
        append_value(page, &redacted_ranges);
    }
}
