//! Formats wall-clock times, by which a person matches an event to a log. They are always in UTC.

use std::ops::Range;
use std::time::Duration;

use super::format::format_time_offset;
use crate::base::Timestamp;
use crate::report::CaptureEntry;

/// The index at which the time of day starts in a displayed [`Timestamp`].
pub(super) const TIME_OF_DAY_OFFSET: usize = 11;
/// The position of the date in a displayed [`Timestamp`].
const DATE_RANGE: Range<usize> = 0..10;

/// Formats `time` as in `17:04:11.073Z`.
pub fn format_time_of_day(time: Timestamp) -> String {
    let since_epoch = Duration::from_nanos(time.to_wall_clock().as_nanos());
    let seconds = since_epoch.as_secs();
    // `messages` calls this for every line, so it skips the calendar conversion.
    format!(
        "{:02}:{:02}:{:02}.{:03}Z",
        seconds / 3600 % 24,
        seconds / 60 % 60,
        seconds % 60,
        since_epoch.subsec_millis()
    )
}

/// Formats `time` as in `2027-01-02 17:04:11.073 UTC`.
pub fn format_date_time(time: Timestamp) -> String {
    format!("{} {} UTC", &time.to_string()[DATE_RANGE], format_time_of_day(time).trim_end_matches('Z'))
}

/// Formats `time` and its offset from `start_time`, as in `2027-01-02 17:04:11.073 UTC (+1.250s)`.
pub fn format_date_time_and_offset(time: Timestamp, start_time: Timestamp) -> String {
    format!("{} ({})", format_date_time(time), format_time_offset(time, start_time))
}

/// Formats `time` and its offset from `start_time`, as in `17:04:11.073Z (+1.250s)`.
pub fn format_time_and_offset(time: Timestamp, start_time: Timestamp) -> String {
    format!("{} ({})", format_time_of_day(time), format_time_offset(time, start_time))
}

/// Formats the time from which a report on `capture` applies: that of `--since` with its offset, or the capture's start.
pub fn format_window_start(capture: &CaptureEntry) -> String {
    let start_time = capture.get_start_time();
    capture.since.map_or_else(|| format_date_time(start_time), |since| format_date_time_and_offset(since, start_time))
}
