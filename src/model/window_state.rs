//! The position of the input relative to the window of `--since`.

use crate::base::{PacketRef, Timestamp};
use crate::capture::WindowStart;

/// The progress of the input relative to `--since`.
#[derive(Clone, Copy, Default)]
pub enum WindowState {
    #[default]
    Unbounded,
    Pending,
    Started {
        start: WindowStart,
        earlier_message_count: u64,
        /// The number of connections that had ended.
        earlier_connection_count: u64,
    },
}

impl WindowState {
    /// Returns whether `time` precedes the window, as every time does until the window has started.
    #[inline]
    pub fn is_before(&self, time: Timestamp) -> bool {
        match self {
            Self::Unbounded => false,
            Self::Pending => true,
            Self::Started { start, .. } => time < start.time,
        }
    }

    /// Returns whether something whose end is `end`, if it has ended, did so before the window.
    pub fn has_ended_before(&self, end: Option<PacketRef>) -> bool {
        end.is_some_and(|end| self.is_before(end.time))
    }

    pub fn get_start_time(&self) -> Option<Timestamp> {
        match self {
            Self::Started { start, .. } => Some(start.time),
            _ => None,
        }
    }
}
