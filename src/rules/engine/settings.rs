//! The settings of the rules that the configuration file and the command line can change.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Deserialize;

use super::rule::Severity;
use crate::base::text::parse_duration;

/// The thresholds of all rules, and the overrides of individual rules by id.
#[derive(Clone, Debug, Default)]
pub struct RuleSettings {
    pub thresholds: Thresholds,
    /// The severities that replace the rules' defaults. A downgraded occurrence is a note regardless.
    pub severities: BTreeMap<&'static str, Severity>,
    /// The rules whose findings are reported but do not fail `check`.
    pub allowed: BTreeSet<&'static str>,
}

/// A duration in the configuration file: a number of seconds, or a string with a unit, such as "500ms".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConfigDuration(pub Duration);

impl<'de> Deserialize<'de> for ConfigDuration {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => text,
            number => number.to_string(),
        };
        parse_duration(&text).map(Self).map_err(serde::de::Error::custom)
    }
}

/// Declares [`Thresholds`] and its documentation from entries of the form
/// `key: Type = default, "default in TOML", "description";`.
macro_rules! declare_thresholds {
    ($($name:ident: $type:ty = $default:expr, $default_toml:literal, $description:literal;)*) => {
        /// The `[thresholds]` table of the configuration file. The field names are its keys.
        #[derive(Clone, Debug, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Thresholds { $(#[doc = $description] pub $name: $type),* }

        impl Default for Thresholds {
            fn default() -> Self {
                Self { $($name: $default),* }
            }
        }

        impl Thresholds {
            /// The key, the default in TOML syntax and the description of each threshold, for the rule reference.
            pub const REFERENCE: &[(&str, &str, &str)] = &[$((stringify!($name), $default_toml, $description)),*];
        }
    };
}

const fn from_secs(seconds: u64) -> ConfigDuration {
    ConfigDuration(Duration::from_secs(seconds))
}

declare_thresholds! {
    heartbeat_gap: f64 = 1.5, "1.5", "`heartbeat-gap`: the silence, in heartbeat timeouts";
    requeues: u32 = 5, "5", "`requeue-loop`: consecutive requeues of one message";
    requeue_pause: ConfigDuration = from_secs(1), "\"1s\"",
        "`requeue-loop`: the interval between requeues that resets their count";
    stuck_delivery: ConfigDuration = from_secs(30), "\"30s\"", "`stuck-delivery`: how long a delivery is unsettled";
    prefetch_stall: ConfigDuration = from_secs(30), "\"30s\"",
        "`prefetch-stall`: how long a full window settles nothing";
    queue_backlog: ConfigDuration = from_secs(30), "\"30s\"", "`queue-backlog`: how long the wait or the depth grows";
    empty_gets: usize = 100, "100", "`polling`: empty gets within `polling_window`";
    polling_window: ConfigDuration = from_secs(10), "\"10s\"", "`polling`: see `empty_gets`";
    connection_churn: usize = 20, "20", "`connection-churn`: short connections within `churn_window`";
    channel_churn: usize = 100, "100", "`channel-churn`: short channels within `churn_window`";
    churn_window: ConfigDuration = from_secs(60), "\"60s\"", "see `connection_churn` and `channel_churn`";
    channel_leak: u32 = 100, "100", "`channel-leak`: channels open on one connection";
    nagle_delays: u64 = 10, "10", "`nagle-delay`: messages that were held up";
    zero_window: ConfigDuration = from_secs(2), "\"2s\"", "`tcp-zero-window`: how long a side does not read";
    credit_starved: ConfigDuration = from_secs(30), "\"30s\"", "`credit-starved`: how long a link has no credit";
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documented_defaults_equal_the_actual_defaults() {
        let config: String =
            Thresholds::REFERENCE.iter().map(|(key, default, _)| format!("{key} = {default}\n")).collect();
        assert_eq!(
            format!("{:?}", toml::from_str::<Thresholds>(&config).unwrap()),
            format!("{:?}", Thresholds::default())
        );
    }
}
