//! Redacts both operands of `diff` alike.
//!
//! A stored snapshot can contain a credential that the build that wrote it did not recognize, as it is or normalized
//! to a wildcard. It must neither count as a difference nor be printed.

use serde_json::Value;

use super::builder::SnapshotOutput;
use super::format::FindingRecord;
use super::names::WILDCARD;
use crate::base::redact::{self, REDACTION_PLACEHOLDER};

impl SnapshotOutput {
    /// Replaces each credential and each placeholder within a name or a value with the wildcard.
    pub fn unify_redaction(self) -> serde_json::Result<Self> {
        let document = redact_value(serde_json::to_value(self.snapshot)?, false);
        let redact_record = |record: FindingRecord| FindingRecord { client: redact_text(&record.client), ..record };
        let messages = self.finding_messages.into_iter().map(|(record, message)| (redact_record(record), message));
        Ok(Self { snapshot: serde_json::from_value(document)?, finding_messages: messages.collect() })
    }
}

fn redact_text(text: &str) -> String {
    String::from_utf8_lossy(&redact::redact_secrets(text.as_bytes())).replace(REDACTION_PLACEHOLDER, WILDCARD)
}

/// Redacts the keys and strings in `value`. If `is_arguments`, its keys are the names of arguments.
fn redact_value(value: Value, is_arguments: bool) -> Value {
    match value {
        Value::String(text) => redact_text(&text).into(),
        Value::Array(items) => items.into_iter().map(|item| redact_value(item, false)).collect(),
        Value::Object(entries) => {
            let mut redacted = Value::Object(serde_json::Map::new());
            for (key, value) in entries {
                let is_secret = is_arguments && !value.is_boolean() && redact::is_sensitive_name(key.as_bytes());
                let value = if is_secret { WILDCARD.into() } else { redact_value(value, key == "arguments") };
                merge_values(&mut redacted[redact_text(&key)], value);
            }
            redacted
        }
        scalar => scalar,
    }
}

/// Adds the entries of `source` to `destination`. Two names that differ only in a credential have one record.
fn merge_values(destination: &mut Value, source: Value) {
    match (destination, source) {
        (destination @ Value::Null, source) => *destination = source,
        (destination @ Value::Object(_), Value::Object(entries)) => {
            for (key, value) in entries {
                merge_values(&mut destination[key], value);
            }
        }
        _ => {}
    }
}
