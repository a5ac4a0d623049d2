//! The amount by which a count may differ between two snapshots without being reported.

use std::str::FromStr;

use crate::base::text::SanitizedText;

const DEFAULT_PERCENT: f64 = 10.0;

/// The value of `--tolerance`, or of `tolerance` in the `[snapshot]` configuration table.
#[derive(Clone, Copy, Debug, serde::Deserialize)]
#[serde(try_from = "serde_json::Value")]
pub enum Tolerance {
    /// The maximum difference as a percentage of the old count. It is finite and not negative.
    Percent(f64),
    /// The maximum absolute difference.
    Absolute(u64),
}

impl Default for Tolerance {
    fn default() -> Self {
        Self::Percent(DEFAULT_PERCENT)
    }
}

impl Tolerance {
    /// Returns whether `new_count` differs from `old_count` by at most the tolerance.
    pub fn is_within(self, old_count: u64, new_count: u64) -> bool {
        let difference = old_count.abs_diff(new_count);
        match self {
            Self::Percent(percent) => difference as f64 * 100.0 <= old_count as f64 * percent,
            Self::Absolute(max_difference) => difference <= max_difference,
        }
    }
}

impl FromStr for Tolerance {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let tolerance = match text.strip_suffix('%') {
            Some(number) => {
                let percent = number.trim().parse::<f64>().ok();
                percent.filter(|percent| percent.is_finite() && *percent >= 0.0).map(Self::Percent)
            }
            None => text.parse().ok().map(Self::Absolute),
        };
        tolerance.ok_or_else(|| {
            format!(
                "invalid tolerance `{}`: expected a percentage such as \"10%\", or a non-negative integer",
                SanitizedText(text.as_bytes())
            )
        })
    }
}

/// The configuration accepts both a string and a bare integer.
impl TryFrom<serde_json::Value> for Tolerance {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, Self::Error> {
        match value.as_str() {
            Some(text) => text.parse(),
            None => value.to_string().parse(),
        }
    }
}
