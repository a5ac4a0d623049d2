//! The arguments and policy settings in a broker's state, which users can fill with anything.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::base::redact::{REDACTION_PLACEHOLDER, is_sensitive_name, redact_secrets};

/// Named values, with credentials redacted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(from = "Map<String, Value>")]
pub struct StateArguments(BTreeMap<String, Value>);

impl StateArguments {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.0.iter()
    }
}

impl From<Map<String, Value>> for StateArguments {
    fn from(entries: Map<String, Value>) -> Self {
        Self(entries.into_iter().map(redact_entry).collect())
    }
}

fn redact_entry((name, value): (String, Value)) -> (String, Value) {
    let value = if is_sensitive_name(name.as_bytes()) { REDACTION_PLACEHOLDER.into() } else { redact_value(value) };
    (redact_text(&name), value)
}

/// The recursion is bounded by the nesting limit of `serde_json`'s parser.
fn redact_value(value: Value) -> Value {
    match value {
        Value::String(text) => redact_text(&text).into(),
        Value::Array(items) => items.into_iter().map(redact_value).collect(),
        Value::Object(entries) => Value::Object(entries.into_iter().map(redact_entry).collect()),
        _ => value,
    }
}

fn redact_text(text: &str) -> String {
    String::from_utf8_lossy(&redact_secrets(text.as_bytes())).into_owned()
}
