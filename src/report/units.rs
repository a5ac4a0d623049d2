//! The units of serialized report values.

use std::time::Duration;

/// Converts `duration` to seconds, truncated to microseconds. Every duration in JSON has this unit and precision.
pub fn to_seconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e6
}
