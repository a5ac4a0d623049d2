//! The redaction policy for bytes that are stored for display.

use std::ops::Range;

use super::policy::{RedactedCopy, RedactionPolicy, ValueEncoding};
use crate::base::redact::REDACTION_PLACEHOLDER;
use crate::wire::v10::ValueLayout;
use crate::wire::value::Field;

const MASK_BYTE: u8 = b'*';

/// Overwrites each secret with `*`, and records its range so that a hex view can mark it.
///
/// A secret in a text starts with the placeholder if that fits. A shorter one is identified by the syntax around it,
/// so the copy is redacted for display as the original is.
#[derive(Default)]
pub struct MaskPolicy {
    /// The ranges of the secrets in traversal order. They may overlap.
    pub ranges: Vec<Range<usize>>,
}

impl MaskPolicy {
    /// Masks `secret` in `copy`, and writes `prefix` over the start of the mask.
    fn mask_bytes(&mut self, copy: &mut RedactedCopy<'_>, secret: &[u8], prefix: &[u8]) {
        self.ranges.extend(copy.find_range(secret));
        let destination = copy.get_mut(secret);
        destination.fill(MASK_BYTE);
        if let Some(start) = destination.get_mut(..prefix.len()) {
            start.copy_from_slice(prefix);
        }
    }
}

impl RedactionPolicy for MaskPolicy {
    const PRESERVES_STRUCTURE: bool = false;

    fn replace_text(&mut self, copy: &mut RedactedCopy<'_>, secret: &[u8]) {
        self.mask_bytes(copy, secret, REDACTION_PLACEHOLDER.as_bytes());
    }

    fn replace_value(&mut self, copy: &mut RedactedCopy<'_>, field: &Field<'_>, encoding: ValueEncoding) {
        // An element of an AMQP 1.0 array has no type tag that could be rewritten.
        if let Some(text) = field.value.as_text() {
            return self.replace_text(copy, text);
        }
        let prefix = build_string_prefix(field.raw.len(), encoding);
        // A value that is too short to become a string keeps its type tag.
        self.mask_bytes(copy, field.raw, prefix.as_deref().or(field.raw.get(..1)).unwrap_or_default());
    }
}

/// Returns the type tag and length field of a string that occupies `total_length` bytes, or `None` if they do not fit.
fn build_string_prefix(total_length: usize, encoding: ValueEncoding) -> Option<Vec<u8>> {
    let type_tag: &[u8] = match encoding {
        ValueEncoding::V091Field => b"",
        ValueEncoding::V091TableValue => b"S",
        ValueEncoding::V10 => return ValueLayout::build_binary_prefix(total_length),
    };
    let content_length = total_length.checked_sub(type_tag.len() + size_of::<u32>())? as u32;
    Some([type_tag, &content_length.to_be_bytes()].concat())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::text::{contains_substring, join_items};
    use crate::wire::redact::Redactor;
    use crate::wire::v091::iter_properties;
    use crate::wire::value::Value;

    fn encode_entry(name: &str, type_tag: u8, value: &[u8]) -> Vec<u8> {
        [&[name.len() as u8], name.as_bytes(), &[type_tag], &(value.len() as u32).to_be_bytes(), value].concat()
    }

    #[test]
    fn fields_after_a_masked_value_of_any_type_still_decode() {
        let table = [
            encode_entry("authorization", b'S', b"hunter2"),
            encode_entry("credentials", b'F', &encode_entry("key", b'S', b"hunter2")),
            b"\x05tokenu\x07\x07".to_vec(),
            encode_entry("uri", b'S', b"amqp://app:hunter2@host"),
            encode_entry("tenant", b'S', b"t3"),
        ]
        .concat();
        // This content header has only the `headers` property.
        let original = [&[0; 12][..], &[0x20, 0], &(table.len() as u32).to_be_bytes(), &table].concat();
        let mut copy = original.clone();
        let mut redactor = Redactor::new(&original, &mut copy, MaskPolicy::default());
        redactor.redact_fields(iter_properties(&original), ValueEncoding::V091Field);

        assert_eq!(redactor.into_policy().ranges.len(), 4);
        assert!(!contains_substring(&copy, "hunter2") && !contains_substring(&copy, "\x07\x07"));
        let format_properties = |payload| join_items(iter_properties(payload).map(|field| field.value), " ");
        assert_eq!(format_properties(&copy), format_properties(&original));
        assert!(format_properties(&copy).contains("t3"));
    }

    #[test]
    fn masked_text_is_displayed_as_the_original_is() {
        fn to_field(text: &[u8]) -> Field<'_> {
            Field { name: b"reply_text", value: Value::ReplyText(text), raw: text }
        }
        for original in [
            "Bearer hunter2",
            "eyJh.hunter2.c2ln",
            r#"cannot decode <<"hunter2">> here"#,
            r#"cut <<"hunter2"#,
            "ghp_hunter2hunter2hunter2 expired",
            r#"{"auth": ["a", "hunter2"], "id": 1}"#,
        ] {
            let original = original.as_bytes();
            let mut copy = original.to_vec();
            Redactor::new(original, &mut copy, MaskPolicy::default())
                .redact_fields([to_field(original)], ValueEncoding::V091Field);
            assert!(!contains_substring(&copy, "hunter2"));
            assert_eq!(to_field(&copy).value.to_string(), to_field(original).value.to_string());
        }
    }
}
