//! Packet sources (files, pipes and network interfaces), dissection down to TCP, and the pcap writer.
//!
//! A [`PacketSource`] fills a [`PacketBatch`] with packets that are already dissected and defragmented, and whose times
//! are continuous across steps of the capturing host's clock.

mod batch;
mod clock_steps;
mod continuation;
mod dissect;
mod error;
mod file;
mod file_format;
mod fragments;
mod link;
#[cfg(feature = "live")]
pub mod live;
#[cfg(feature = "live")]
mod live_clock;
mod merge;
mod packet;
mod pcap_file_writer;
mod pcap_writer;
mod stray_text;
mod time_window;

pub use batch::{ClockStep, PacketBatch, PacketSource, SourceEvent, SourceNotice, WindowStart};
pub use error::CaptureError;
pub use file::CaptureFileReader;
pub use merge::FileMerger;
pub use packet::{DissectionError, Endpoint, FlowEndpoints, IpAddress, Packet, PacketContent, TcpFlags, TcpSegment};
pub use pcap_file_writer::{CaptureStorage, PcapFileWriter};
pub use pcap_writer::{PacketWriter, PcapRecord, RingPcapWriter};
pub use time_window::{TimeBound, TimeWindowSource};
