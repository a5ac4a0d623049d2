//! Normalizes the names in a snapshot, so that they are equal in every run and on every machine.
//!
//! A name passes through these steps in order: redaction of credentials, the user's patterns, the built-in patterns,
//! and the model's replacement of generated parts such as UUIDs.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::sync::LazyLock;

use foldhash::HashSet;
use regex::bytes::Regex;
use serde::Deserialize;
use serde::de::Error as _;

use super::format::{ArgumentValue, SnapshotArguments, VHOST_SEPARATOR};
use crate::base::text::SanitizedText;
use crate::base::{Name, redact};
use crate::model::{Arguments, ClientKey, Model, VhostKey, compute_digest, normalize_name_into};

/// The maximum number of distinct normalized names in a snapshot. More indicate unrecognized generated names.
pub const MAX_DISTINCT_NAMES: usize = 100_000;
/// The text that replaces a variable part of a name.
pub(super) const WILDCARD: &str = "*";

/// A `[[snapshot.names]]` table: a regular expression for a variable part of names, and its replacement.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NamePattern {
    #[serde(rename = "pattern", deserialize_with = "deserialize_regex")]
    regex: Regex,
    /// The replacement may refer to capture groups, as in `${1}`.
    #[serde(rename = "replace", default = "get_default_replacement")]
    replacement: String,
}

fn deserialize_regex<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Regex, D::Error> {
    let regex = Regex::new(&String::deserialize(deserializer)?).map_err(D::Error::custom)?;
    if regex.is_match(b"") {
        return Err(D::Error::custom(
            "`pattern` matches the empty text, so it would match between all characters. Use `+` instead of `*`",
        ));
    }
    Ok(regex)
}

fn get_default_replacement() -> String {
    WILDCARD.into()
}

/// The patterns for parts that depend on the machine or the test runner. The model keeps these parts, because they
/// distinguish clients within one run.
static BUILT_IN_PATTERNS: LazyLock<[NamePattern; 3]> = LazyLock::new(|| {
    [
        // This matches a host name after `@`, and keeps the suffixes that Celery appends to it.
        (r"@[\w.-]+?(\.celery\.pidbox|\.dq2?|$|[^\w.-])", "@*$1"),
        // This matches an IPv4 address with an optional port.
        (r"\d{1,3}(\.\d{1,3}){3}(:\d+)?", "*"),
        // This matches the id of a pytest-xdist worker.
        (r"gw\d+", "gw*"),
    ]
    .map(|(pattern, replacement)| NamePattern {
        regex: Regex::new(&format!("(?-u){pattern}")).expect("built-in name patterns must be valid"),
        replacement: replacement.into(),
    })
});

/// Converts names from the wire to the sanitized strings that a snapshot stores, and counts the distinct results.
pub struct NameNormalizer {
    user_patterns: Vec<NamePattern>,
    /// The digests of all strings that were returned.
    name_digests: HashSet<u64>,
    /// The reusable output buffer of [`Self::replace_variable_parts`].
    buffer: Vec<u8>,
}

impl NameNormalizer {
    pub fn new(user_patterns: Vec<NamePattern>) -> Self {
        Self { user_patterns, name_digests: HashSet::default(), buffer: Vec::new() }
    }

    /// Returns whether more than [`MAX_DISTINCT_NAMES`] distinct strings were returned.
    pub fn is_over_limit(&self) -> bool {
        self.name_digests.len() > MAX_DISTINCT_NAMES
    }

    pub fn normalize_name(&mut self, name: &[u8]) -> String {
        let normalized = self.replace_variable_parts(name).to_vec();
        self.register_name(&normalized)
    }

    /// Normalizes `name` and also replaces every number. In a routing key or a client name, even a small number is an
    /// id or the index of one of several equivalent workers.
    fn normalize_name_and_numbers(&mut self, name: &[u8]) -> String {
        let normalized: Vec<u8> = replace_numbers(self.replace_variable_parts(name)).collect();
        self.register_name(&normalized)
    }

    /// Normalizes `routing_key`. For the default `exchange` it is a queue name, so its numbers are kept.
    pub fn normalize_routing_key(&mut self, exchange: &[u8], routing_key: &[u8]) -> String {
        if exchange.is_empty() {
            self.normalize_name(routing_key)
        } else {
            self.normalize_name_and_numbers(routing_key)
        }
    }

    /// Hashes the result of [`Self::normalize_routing_key`] without building it, as each message can have a new key.
    pub fn hash_routing_key(&mut self, exchange: &[u8], routing_key: &[u8], mut hasher: impl Hasher) -> u64 {
        let normalized = self.replace_variable_parts(routing_key);
        if exchange.is_empty() {
            normalized.hash(&mut hasher);
        } else {
            for byte in replace_numbers(normalized) {
                hasher.write_u8(byte);
            }
        }
        hasher.finish()
    }

    /// Applies only redaction and the user's patterns, for a `value` that is never generated, such as a media type.
    pub fn normalize_literal(&mut self, value: &[u8]) -> String {
        self.register_name(&apply_patterns(&self.user_patterns, value))
    }

    /// Normalizes the `name` of a queue or an exchange, and appends its virtual host unless that is `/` or unknown.
    pub fn normalize_qualified_name(&mut self, model: &Model, vhost_key: VhostKey, name: &[u8]) -> String {
        let name = self.normalize_name(name);
        match model.brokers.get_vhost_name(vhost_key) {
            Some(vhost) if &vhost[..] != b"/" => format!("{name}{VHOST_SEPARATOR}{}", self.normalize_name(vhost)),
            _ => name,
        }
    }

    /// Returns the stored name of the client `client_key`.
    ///
    /// A named client is derived from the original `connection_name`, so that the user's patterns see all of it. A
    /// client that is known only by its address has no stable name.
    pub fn normalize_client_name(&mut self, connection_name: Option<&Name>, client_key: Option<&ClientKey>) -> String {
        match (connection_name, client_key) {
            (Some(name), Some(ClientKey::Named(_))) => self.normalize_name_and_numbers(name),
            (_, Some(key)) if key.is_identifying() => self.normalize_literal(key.to_string().as_bytes()),
            _ => "an unknown client".into(),
        }
    }

    /// Adds the normalized names and values of `arguments` to `stored_arguments`.
    pub fn merge_arguments(&mut self, stored_arguments: &mut SnapshotArguments, arguments: &Arguments) {
        for (name, value) in &arguments.0 {
            let stored_value = match (value.as_bool(), value.as_i64(), value.as_str()) {
                (Some(flag), ..) => ArgumentValue::Flag(flag),
                // A numeric stream offset depends on what the stream contained before the run.
                (_, Some(_), _) if name == "x-stream-offset" => ArgumentValue::Text(WILDCARD.into()),
                (_, Some(number), _) => ArgumentValue::Number(number),
                (.., Some(text)) => ArgumentValue::Text(self.normalize_name(text.as_bytes())),
                _ => ArgumentValue::Text(self.normalize_name(value.to_string().as_bytes())),
            };
            stored_arguments.entry(self.normalize_name(name.as_bytes())).or_default().insert(stored_value);
        }
    }

    fn replace_variable_parts(&mut self, name: &[u8]) -> &[u8] {
        let name = apply_patterns(&self.user_patterns, name);
        let name = apply_patterns(&*BUILT_IN_PATTERNS, &name);
        normalize_name_into(&name, &mut self.buffer);
        &self.buffer
    }

    /// Counts `name` toward [`MAX_DISTINCT_NAMES`] and returns it as sanitized text.
    fn register_name(&mut self, name: &[u8]) -> String {
        self.name_digests.insert(compute_digest(name));
        SanitizedText(name).to_string()
    }
}

/// Iterates over the bytes of `name`, with the wildcard in place of each alphanumeric word that has only digits.
fn replace_numbers(name: &[u8]) -> impl Iterator<Item = u8> {
    let words = name.chunk_by(|left, right| left.is_ascii_alphanumeric() == right.is_ascii_alphanumeric());
    words.flat_map(|word| if word.iter().all(u8::is_ascii_digit) { WILDCARD.as_bytes() } else { word }).copied()
}

/// Applies `patterns` to `name` in order. Credentials are redacted first, because a pattern could remove the syntax
/// that identifies them.
fn apply_patterns<'a>(patterns: &[NamePattern], name: &'a [u8]) -> Cow<'a, [u8]> {
    let mut name = redact::redact_secrets(name);
    for NamePattern { regex, replacement } in patterns {
        if regex.is_match(&name) {
            name = regex.replace_all(&name, replacement.as_bytes()).into_owned().into();
        }
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replaces_hosts_addresses_and_test_worker_ids() {
        let mut normalizer = NameNormalizer::new(Vec::new());
        for (name, expected) in [
            ("celery@runner-fv-az.local.celery.pidbox", "celery@*.celery.pidbox"),
            ("gen4711@laptop", "gen*@*"),
            ("cache.10.0.3.7:41", "cache.*"),
            ("orders_gw3", "orders_gw*"),
            ("retry.5", "retry.5"),
        ] {
            assert_eq!(normalizer.normalize_name(name.as_bytes()), expected);
        }
        assert_eq!(normalizer.normalize_name_and_numbers(b"order.17.v2"), "order.*.v2");
        assert_eq!(normalizer.normalize_name_and_numbers(b"worker-3-eu"), "worker-*-eu");
    }

    #[test]
    fn user_patterns_apply_after_redaction_and_before_normalization() {
        let parse_pattern = |text| toml::from_str::<NamePattern>(text).unwrap();
        let mut normalizer = NameNormalizer::new(vec![
            parse_pattern("pattern = '^(tenant)-[a-z]+[0-9]{4}'\nreplace = '${1}-X'"),
            parse_pattern("pattern = 'amqp://'"),
        ]);
        assert_eq!(normalizer.normalize_name(b"tenant-acme2027.orders"), "tenant-X.orders");
        assert!(!normalizer.normalize_name(b"amqp://app:swordfish@broker").contains("swordfish"));
    }
}
