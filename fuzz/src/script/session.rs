//! The protocol state from which a script generates plausible frames for one connection.

use amqpscope::base::{PerSide, Side};

/// The password that scripts send as a credential. No output may contain it.
pub const PASSWORD: &[u8] = b"correct-horse-battery";
/// The number of channels with their own tag counters. Higher channel numbers share them.
const TRACKED_CHANNEL_COUNT: usize = 4;

/// The bytes of one write, and the side that sends them.
pub struct Write {
    pub sender: Side,
    pub bytes: Vec<u8>,
}

pub struct Session {
    /// The channel on which the next frames are sent.
    pub channel: u16,
    /// The number of messages that each side has sent on each channel.
    message_counts: [PerSide<u64>; TRACKED_CHANNEL_COUNT],
}

impl Default for Session {
    fn default() -> Self {
        Self { channel: 1, message_counts: Default::default() }
    }
}

impl Session {
    /// Returns the number of messages that `sender` has sent on the current channel. That is the latest delivery tag in
    /// AMQP 0-9-1, and the next delivery id in AMQP 1.0.
    pub fn get_message_count(&self, sender: Side) -> u64 {
        self.message_counts[self.get_channel_index()][sender]
    }

    pub fn count_message(&mut self, sender: Side) {
        self.message_counts[self.get_channel_index()][sender] += 1;
    }

    pub fn reset_channel(&mut self) {
        self.message_counts[self.get_channel_index()] = PerSide::default();
    }

    fn get_channel_index(&self) -> usize {
        usize::from(self.channel) % TRACKED_CHANNEL_COUNT
    }
}
