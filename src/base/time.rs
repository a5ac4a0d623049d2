//! Capture timestamps, and references to the packets that carry them.

use std::fmt;
use std::ops::Add;
use std::time::Duration;

use nonmax::NonMaxU64;

use super::wall_clock;

const NANOS_PER_MICRO: u64 = 1_000;
const MICROS_PER_SECOND: u64 = 1_000_000;
const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// Nanoseconds since the Unix epoch on the capture's clock, without that clock's steps. Packets can still be slightly
/// out of order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(u64);

impl Timestamp {
    /// This is in the year 2262. Later values come from corrupt files, and are clamped so that sums cannot overflow.
    const MAX_NANOS: u64 = i64::MAX as u64;

    pub fn from_nanos(nanos_since_epoch: u64) -> Self {
        Self(nanos_since_epoch.min(Self::MAX_NANOS))
    }

    pub fn as_nanos(self) -> u64 {
        self.0
    }

    /// Returns what the capturing host's clock showed at this time, which differs after a clock step. The result is only
    /// for output, through [`Self::as_nanos`]. `Display` and `Serialize` convert by themselves.
    #[inline]
    pub fn to_wall_clock(self) -> Self {
        Self::from_nanos(wall_clock::convert_nanos(self.0))
    }

    /// Returns the time elapsed since `earlier`, or zero if `earlier` is later than `self`.
    #[inline]
    pub fn duration_since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// Sets `text`, which must hold the formatted `previous` timestamp if there is one, to the formatted `self`.
    ///
    /// If both are in the same second, only the fraction is rewritten, which skips the calendar conversion.
    pub fn update_text(self, text: &mut String, previous: Option<Self>) {
        let nanos = self.to_wall_clock().0;
        if previous.is_some_and(|previous| previous.to_wall_clock().0 / NANOS_PER_SECOND == nanos / NANOS_PER_SECOND) {
            let micros = nanos / NANOS_PER_MICRO % MICROS_PER_SECOND;
            text.truncate(text.len() - "000000Z".len());
            // Formatting with a leading 1 and then dropping it pads the fraction to six digits.
            text.push_str(&itoa::Buffer::new().format(MICROS_PER_SECOND + micros)[1..]);
            text.push('Z');
        } else {
            *text = self.to_string();
        }
    }

    /// Returns whether `self` and `other` are more than `duration` apart in either direction, so that a timeout also
    /// expires when the clock steps backwards.
    #[inline]
    pub fn differs_by_more_than(self, other: Self, duration: Duration) -> bool {
        let nanos = duration.as_secs().saturating_mul(NANOS_PER_SECOND).saturating_add(duration.subsec_nanos().into());
        self.0.abs_diff(other.0) > nanos
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self::from_nanos(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

/// The format is RFC 3339 in UTC, with microsecond precision.
impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let timestamp = jiff::Timestamp::from_nanosecond(self.to_wall_clock().0.into()).unwrap_or(jiff::Timestamp::MAX);
        write!(f, "{timestamp:.6}")
    }
}

impl serde::Serialize for Timestamp {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A duration in nanoseconds, for per-message state. Unlike [`Duration`], it needs no division to construct, and takes
/// 8 bytes even inside an `Option`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Nanos(NonMaxU64);

impl Nanos {
    /// Saturates at about 584 years.
    #[inline]
    fn new(nanos: u64) -> Self {
        Self(NonMaxU64::new(nanos).unwrap_or(NonMaxU64::MAX))
    }

    #[inline]
    pub fn get(self) -> u64 {
        self.0.get()
    }

    #[inline]
    pub fn to_duration(self) -> Duration {
        Duration::from_nanos(self.get())
    }
}

impl From<Duration> for Nanos {
    #[inline]
    fn from(duration: Duration) -> Self {
        Self::new(duration.as_nanos().try_into().unwrap_or(u64::MAX))
    }
}

/// Identifies a packet by its file index (upper 16 bits) and its number within that file (lower 48 bits).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PacketId(NonMaxU64);

impl PacketId {
    const NUMBER_BITS: u32 = 48;

    #[inline]
    pub fn new(file_index: u16, number: u64) -> Self {
        let bits = u64::from(file_index) << Self::NUMBER_BITS | number;
        Self(NonMaxU64::new(bits).unwrap_or(NonMaxU64::MAX))
    }

    /// Returns the position of the packet's file on the command line, from 0.
    pub fn get_file_index(self) -> usize {
        (self.0.get() >> Self::NUMBER_BITS) as usize
    }

    /// Returns the packet's number within its file, from 1, as Wireshark counts it.
    pub fn get_number(self) -> u64 {
        self.0.get() & ((1 << Self::NUMBER_BITS) - 1)
    }
}

/// The timestamp and identifier of a packet. References are ordered by timestamp, then by identifier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PacketRef {
    pub time: Timestamp,
    pub packet_id: PacketId,
}

impl PacketRef {
    /// Returns the time elapsed since `earlier`, or zero if `earlier` is later than `self`.
    #[inline]
    pub fn duration_since(self, earlier: Self) -> Duration {
        self.time.duration_since(earlier.time)
    }

    /// Returns the same interval as [`Self::duration_since`] in the compact representation.
    #[inline]
    pub fn nanos_since(self, earlier: Self) -> Nanos {
        Nanos::new(self.time.0.saturating_sub(earlier.time.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn updated_text_equals_display_output() {
        let mut text = String::new();
        let mut previous = None;
        for nanos in [0, 999, 1_000, 40_000_500, 999_999_999, 1_000_000_000, 7, u64::MAX, i64::MAX as u64 - 5_000] {
            let timestamp = Timestamp::from_nanos(nanos);
            timestamp.update_text(&mut text, previous.replace(timestamp));
            assert_eq!(text, timestamp.to_string());
        }
    }

    #[test]
    fn optional_values_need_no_extra_space() {
        assert_eq!(size_of::<Option<Nanos>>(), 8);
        assert_eq!(size_of::<Option<PacketRef>>(), 16);
    }
}
