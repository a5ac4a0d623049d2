//! The traversal that finds the secrets in decoded fields.

use super::policy::{FieldPath, RedactedCopy, RedactionPolicy, ValueEncoding};
use crate::base::redact;
use crate::wire::frame::{Frame, FrameContent};
use crate::wire::v10::Sections;
use crate::wire::value::{Field, Items, Value};

/// Overwrites the secrets of one decoded buffer in a copy of that buffer.
pub struct Redactor<'a, Policy> {
    copy: RedactedCopy<'a>,
    policy: Policy,
}

impl<'a, Policy: RedactionPolicy> Redactor<'a, Policy> {
    /// Creates a redactor for fields that borrow from `original`. The caller has filled `copy` with the same bytes.
    pub fn new(original: &'a [u8], copy: &'a mut [u8], policy: Policy) -> Self {
        Self { copy: RedactedCopy::new(original, copy), policy }
    }

    /// Redacts a method, a content header or a performative. The original must be `frame.payload`.
    #[inline]
    pub fn redact_frame(&mut self, frame: &Frame<'_>) {
        if frame.may_contain_secrets() {
            let is_v10 = matches!(frame.content, FrameContent::Performative(_));
            self.redact_fields(frame.iter_fields(), if is_v10 { ValueEncoding::V10 } else { ValueEncoding::V091Field });
        }
    }

    /// Redacts the sections of an AMQP 1.0 message other than its body. The original must be `encoded`.
    pub fn redact_sections(&mut self, encoded: &[u8]) {
        self.redact_fields(Sections::iter_fields(encoded).iter_unredacted(), ValueEncoding::V10);
    }

    /// Redacts top-level `fields`. Their names come from the specification, so only their values are examined.
    pub fn redact_fields<'f>(&mut self, fields: impl IntoIterator<Item = Field<'f>>, encoding: ValueEncoding) {
        for field in fields {
            self.redact_value(&field, &FieldPath { name: field.name, parent: None }, encoding, false);
        }
    }

    /// Returns the policy, with whatever it has recorded.
    pub fn into_policy(self) -> Policy {
        self.policy
    }

    /// Redacts the value of `field`: all of it if `is_secret`, and otherwise the secrets that it contains.
    #[inline]
    fn redact_value(&mut self, field: &Field<'_>, path: &FieldPath<'_>, encoding: ValueEncoding, is_secret: bool) {
        match field.value {
            Value::Null | Value::Bool(_) => {}
            Value::Map(items) | Value::List(items) if !is_secret || Policy::PRESERVES_STRUCTURE => {
                self.redact_items(items, path, encoding, is_secret);
            }
            Value::Secret => self.policy.replace_value(&mut self.copy, field, encoding),
            _ if is_secret => self.policy.replace_value(&mut self.copy, field, encoding),
            Value::Text(text) | Value::Bytes(text) => self.redact_text(text),
            Value::ReplyText(text) => self.redact_reply_text(text),
            _ => {}
        }
    }

    /// Redacts the keys and values of the map or list at `parent`. The codecs have bounded the nesting depth.
    fn redact_items(
        &mut self,
        mut items: Items<'_>,
        parent: &FieldPath<'_>,
        parent_encoding: ValueEncoding,
        is_parent_secret: bool,
    ) {
        let encoding = match parent_encoding {
            ValueEncoding::V091Field | ValueEncoding::V091TableValue => ValueEncoding::V091TableValue,
            ValueEncoding::V10 => ValueEncoding::V10,
        };
        while let Some((item, is_credential)) = items.read_classified_item() {
            let path = FieldPath { name: item.name, parent: Some(parent) };
            let is_secret = is_parent_secret || is_credential || self.policy.is_secret(&path, item.value);
            if is_parent_secret {
                let key = Field { name: &[], value: Value::Text(item.name), raw: item.name };
                self.policy.replace_value(&mut self.copy, &key, encoding);
            } else {
                self.redact_text(item.name);
            }
            self.redact_value(&item, &path, encoding, is_secret);
        }
    }

    /// Keeps the delimiters of each Erlang binary in `text`, and starts its content with a digit. The copy is then
    /// redacted for display as the original is.
    fn redact_reply_text(&mut self, text: &[u8]) {
        self.redact_text(text);
        for range in redact::find_erlang_binaries(text) {
            let content = &text[range][b"<<".len()..];
            let content = content.strip_suffix(b">>").unwrap_or(content);
            self.policy.replace_text(&mut self.copy, content);
            self.copy.get_mut(&content[..1]).fill(b'0');
        }
    }

    #[inline]
    fn redact_text(&mut self, text: &[u8]) {
        if redact::may_contain_secrets(text) {
            for range in redact::find_secrets(text) {
                self.policy.replace_text(&mut self.copy, &text[range]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::text::contains_substring;
    use crate::wire::v091::{METHODS, PROPERTIES};

    /// Zeroes every value in `application-properties`, except for the entry `tenant`.
    struct AllowlistPolicy;

    impl RedactionPolicy for AllowlistPolicy {
        const PRESERVES_STRUCTURE: bool = true;

        fn is_secret(&self, path: &FieldPath<'_>, _: Value<'_>) -> bool {
            path.parent.is_some_and(|parent| parent.name == b"application-properties") && path.name != b"tenant"
        }

        fn replace_text(&mut self, copy: &mut RedactedCopy<'_>, secret: &[u8]) {
            copy.get_mut(secret).fill(0);
        }

        fn replace_value(&mut self, copy: &mut RedactedCopy<'_>, field: &Field<'_>, _: ValueEncoding) {
            copy.get_mut(field.value.as_text().unwrap()).fill(0);
        }
    }

    #[test]
    fn policy_selects_values_by_path_including_their_nested_keys() {
        let entries = b"\xa1\x06tenant\xa1\x02t3\xa1\x04user\xc1\x0e\x02\xa1\x04name\xa1\x05alice";
        let original = [&[0, 0x53, 0x74, 0xc1, entries.len() as u8 + 1, 4][..], entries].concat();
        let mut copy = original.clone();
        Redactor::new(&original, &mut copy, AllowlistPolicy).redact_sections(&original);
        assert!(contains_substring(&copy, "t3") && contains_substring(&copy, "user"));
        assert!(!contains_substring(&copy, "name") && !contains_substring(&copy, "alice"));
    }

    #[test]
    fn no_top_level_field_of_amqp_091_is_secret_by_name_alone() {
        let fields = METHODS.iter().flat_map(|method| method.fields).chain(PROPERTIES);
        let names = fields.map(|field| field.name);
        let sensitive_names: Vec<_> = names.filter(|name| redact::is_sensitive_name(name.as_bytes())).collect();
        // The method table decodes `new_secret` as `Value::Secret`.
        assert_eq!(sensitive_names, ["new_secret"]);
    }
}
