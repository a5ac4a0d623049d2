//! The stored form of a message body: its bytes if they contain no credential, and otherwise its redacted content.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::codec::serialize_bytes;
use crate::body::BodyExcerpt;

/// The number of bytes that are stored from the start of each body.
pub const MAX_STORED_BODY_LENGTH: usize = 16 << 10;

/// The start of a body, or of the part of it that one frame carries.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct BodyRecord<'a> {
    /// The bytes as they were on the wire. They are omitted if [`Self::is_redacted`] holds.
    #[serde(serialize_with = "serialize_bytes")]
    pub bytes: &'a [u8],
    /// A `DecodedBody` as JSON. It is empty for an ordinary body, which is decoded from `bytes` on demand.
    #[serde(serialize_with = "serialize_bytes")]
    decoded_json: &'a [u8],
    /// The text that replaces the omitted bytes in a search.
    #[serde(serialize_with = "serialize_bytes")]
    redacted_text: &'a [u8],
    is_complete: bool,
}

impl<'a> BodyRecord<'a> {
    /// Builds the record for `excerpt`. `buffer` must be empty, and is used only if the body is decoded now.
    #[inline]
    pub(super) fn new(excerpt: BodyExcerpt<'a>, buffer: &'a mut Vec<u8>) -> Self {
        let record =
            Self { bytes: excerpt.get_original_bytes(), is_complete: excerpt.is_whole_body(), ..Self::default() };
        let redacted_text = excerpt.redact_bytes();
        if redacted_text.is_none() && !excerpt.needs_content_type() {
            return record;
        }
        *buffer = serde_json::to_vec(&excerpt.decode_content()).unwrap_or_default();
        let Some(redacted_text) = redacted_text else { return Self { decoded_json: buffer, ..record } };
        let json_length = buffer.len();
        buffer.extend(redacted_text);
        let (decoded_json, redacted_text) = buffer.split_at(json_length);
        Self { bytes: &[], decoded_json, redacted_text, ..record }
    }

    /// Returns whether the bytes were omitted because they may contain a credential.
    pub fn is_redacted(&self) -> bool {
        self.bytes.is_empty() && !self.decoded_json.is_empty()
    }

    /// Returns the value of the filter field `body`, which equals the value that `-Y` sees.
    pub fn get_searchable_bytes(&self) -> &'a [u8] {
        if self.is_redacted() { self.redacted_text } else { self.bytes }
    }

    /// Returns a label that names the format, and the content with JSON indented. The content is not yet sanitized.
    pub fn format_content(&self) -> (String, String) {
        let decoded: Value = serde_json::from_slice(self.decoded_json)
            .unwrap_or_else(|_| json!(BodyExcerpt::from_prefix(self.bytes, self.is_complete, None).decode_content()));
        let text = decoded["content"].as_str();
        // Text that holds a JSON object or array is shown as JSON, whatever its content type.
        let embedded_json = text
            .and_then(|text| serde_json::from_str::<Value>(text).ok())
            .filter(|json| json.is_object() || json.is_array());
        let mut label = decoded["format"].as_str().unwrap_or_default().to_owned();
        let content = match (embedded_json, text) {
            (Some(json), _) => {
                label = "json".into();
                format!("{json:#}")
            }
            (None, Some(text)) => text.into(),
            (None, None) => format!("{:#}", decoded["content"]),
        };
        if decoded["gzip"] == true {
            label += ", gzip";
        }
        if decoded["truncated"] == true {
            label += ", only its start";
        }
        (label, content)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::redact::REDACTION_PLACEHOLDER;
    use crate::base::text::contains_substring;
    use crate::history::codec::{append_value, decode_record};

    fn encode_body(body: &[u8]) -> Vec<u8> {
        let mut record = Vec::new();
        append_value(&mut record, &BodyRecord::new(BodyExcerpt::from_prefix(body, true, None), &mut Vec::new()));
        record
    }

    #[test]
    fn credential_is_neither_stored_nor_displayed() {
        for body in [
            &br#"{"id":1,"password":"hunter2"}"#[..],
            b"amqp://app:hunter2@host",
            b"\x81\xa8password\xa7hunter2",
            b"\0\x01amqp://app:hunter2@host",
        ] {
            let record = encode_body(body);
            let (_, content) = decode_record::<BodyRecord<'_>>(&record).unwrap().format_content();
            assert!(!contains_substring(&record, "hunter2") && content.contains(REDACTION_PLACEHOLDER), "{content}");
        }
    }

    #[test]
    fn redacted_text_is_searchable_as_on_the_wire() {
        let record = encode_body(br#"{"id": 1, "password": "hunter2"}"#);
        let body: BodyRecord<'_> = decode_record(&record).unwrap();
        assert!(body.is_redacted());
        assert_eq!(body.get_searchable_bytes(), br#"{"id": 1, "password": "[hidden]"}"#);
    }

    #[test]
    fn json_is_indented() {
        let record = encode_body(br#"{"id":1}"#);
        let body: BodyRecord<'_> = decode_record(&record).unwrap();
        assert_eq!(body.format_content(), ("json".into(), "{\n  \"id\": 1\n}".into()));
    }

    #[test]
    fn truncated_record_does_not_decode() {
        let record = encode_body(b"text");
        assert!((0..record.len()).all(|length| decode_record::<BodyRecord<'_>>(&record[..length]).is_none()));
    }
}
