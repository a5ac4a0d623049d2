//! Maps packet ids to the file names and packet numbers that the outputs print.

use std::fmt;

use crate::base::PacketId;

/// The display names of a run's inputs.
#[derive(Clone, Debug, Default)]
pub struct InputNames {
    /// The sanitized name of each file, pipe or interface, indexed by [`PacketId::get_file_index`].
    pub names: Vec<String>,
}

impl InputNames {
    /// Returns the name of the file that contains `packet_id`, or `None` if the run has a single input.
    pub fn get_file_name(&self, packet_id: PacketId) -> Option<&str> {
        if self.names.len() <= 1 {
            return None;
        }
        self.names.get(packet_id.get_file_index()).map(String::as_str)
    }

    pub fn locate_packet(&self, packet_id: PacketId) -> PacketLocation<'_> {
        PacketLocation { file: self.get_file_name(packet_id), packet: packet_id.get_number() }
    }
}

/// A packet's position in the input. It is displayed as `NUMBER`, or as `FILE:NUMBER` if there are several files.
#[derive(Clone, Copy)]
pub struct PacketLocation<'a> {
    pub file: Option<&'a str>,
    /// The packet number within its file. It starts at 1, as in Wireshark.
    pub packet: u64,
}

impl fmt::Display for PacketLocation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.file {
            Some(file) => f.pad(&format!("{file}:{}", self.packet)),
            None => self.packet.fmt(f),
        }
    }
}
