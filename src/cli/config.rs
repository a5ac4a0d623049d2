//! The configuration file, `amqpscope.toml`. Field names are its keys.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use super::paths::format_path;
use crate::base::encoding::{DecodedText, decode_text};
use crate::base::text::is_unsafe_char;
use crate::check::Budget;
use crate::model::{ClientNames, ConfiguredBroker};
use crate::rules::{ConfigDuration, Rule, RuleSettings, Severity, Thresholds};
use crate::snapshot::diff::Tolerance;
use crate::snapshot::{IgnoreRules, NamePattern};

/// This is relative to the working directory.
pub const DEFAULT_CONFIG_PATH: &str = "amqpscope.toml";

/// The contents of the configuration file. A command-line option overrides the key of the same name.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The rules whose findings never fail `check`. `--allow` adds to this list.
    allow: Vec<RuleId>,
    pub fail_on: Option<Severity>,
    /// The server ports whose connections are ignored. `--exclude-port` adds to this list.
    pub exclude_ports: Vec<u16>,
    pub order_key: Option<String>,
    pub heartbeat: Option<ConfigDuration>,
    /// The time for which the trace of a settled message waits for further events before `messages` prints it.
    #[serde(rename = "quiet_time")]
    pub trace_idle_timeout: Option<ConfigDuration>,
    pub clients: ClientNames,
    #[serde(rename = "severity")]
    severity_overrides: BTreeMap<RuleId, Severity>,
    thresholds: Thresholds,
    #[serde(rename = "broker")]
    pub brokers: Vec<ConfiguredBroker>,
    #[serde(rename = "budget")]
    pub budgets: Vec<Budget>,
    pub snapshot: SnapshotConfig,
}

/// The `[snapshot]` table, which `snapshot` and `diff` use.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SnapshotConfig {
    pub ignore: IgnoreRules,
    pub names: Vec<NamePattern>,
    pub tolerance: Tolerance,
}

/// The ID of an existing rule. It is validated during deserialization, so that an error has a line number.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RuleId(&'static str);

impl<'de> Deserialize<'de> for RuleId {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let rule = Rule::find_by_id(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)?;
        Ok(Self(rule.id))
    }
}

impl Config {
    /// Loads the file at `path`. Without a `path`, loads [`DEFAULT_CONFIG_PATH`] if it exists, or returns the defaults.
    pub fn load_file(path: Option<&Path>) -> Result<Self> {
        let path = match path {
            Some(path) => path,
            None if Path::new(DEFAULT_CONFIG_PATH).exists() => Path::new(DEFAULT_CONFIG_PATH),
            None => return Ok(Self::default()),
        };
        let name = format_path(path);
        tracing::info!(path = %name, "loading the configuration");
        let bytes = std::fs::read(path).with_context(|| format!("cannot read the configuration {name}"))?;
        let DecodedText { text, is_malformed } = decode_text(&bytes);
        ensure!(!is_malformed, "{name} is not UTF-8 text, or UTF-16 with a byte order mark; save it as UTF-8");
        toml::from_str(&text).map_err(|error| {
            // The message spans several lines and quotes the file, which may contain control characters.
            let must_replace = |character| character != '\n' && is_unsafe_char(character);
            anyhow!("{name}: {}", error.to_string().trim_end().replace(must_replace, " "))
        })
    }

    pub fn to_rule_settings(&self) -> RuleSettings {
        RuleSettings {
            thresholds: self.thresholds.clone(),
            severities: self.severity_overrides.iter().map(|(RuleId(id), severity)| (*id, *severity)).collect(),
            allowed: self.allow.iter().map(|RuleId(id)| *id).collect(),
        }
    }
}
