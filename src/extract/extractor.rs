//! Runs the two passes that turn spooled segments into a pcapng file.

use std::fs::File;
use std::io::{self, Write};

use bytemuck::{Pod, Zeroable};

use super::context::KeptContent;
use super::pcapng::{PcapngBuilder, build_packet_comments};
use super::scrubber::Scrubber;
use super::segment_log::SegmentLog;
use super::selection::ConnectionSelection;
use super::spool::{SegmentHeader, SegmentSpool};
use super::streams::{ScrubbedStreams, StreamOffset};
use crate::report::InputNames;

/// Counts of what an extract contains.
pub struct ExtractSummary {
    pub packet_count: u64,
    /// The number of packets that are evidence for a finding.
    pub commented_packet_count: u64,
    pub connection_count: u64,
    /// The number of connections that use TLS. Their records are copied without redaction.
    pub encrypted_connection_count: u64,
    /// The number of messages whose body was replaced with fill bytes because it exceeded the memory limit.
    pub oversized_message_count: u64,
}

/// A segment of a selected connection, and the location of its scrubbed payload.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SelectedSegment {
    header: SegmentHeader,
    payload_offset: StreamOffset,
}

/// The parameters of an extract.
pub struct Extractor<'a> {
    pub selection: &'a ConnectionSelection,
    pub input_names: &'a InputNames,
    pub kept_content: KeptContent,
}

impl Extractor<'_> {
    /// Writes the selected connections in `spool` to `output`. Both `temporary_files` must be empty, and open for
    /// reading and writing.
    pub fn write_pcapng(
        &self,
        spool: &mut SegmentSpool,
        temporary_files: [File; 2],
        output: impl Write,
    ) -> io::Result<ExtractSummary> {
        let [segment_file, stream_file] = temporary_files;
        let mut selected_segments = SegmentLog::new(segment_file)?;
        let mut scrubber = Scrubber::new(self.selection, ScrubbedStreams::new(stream_file), self.kept_content)?;
        spool.replay_segments(|header, bytes| {
            let (options, payload) = header.split_options(bytes);
            match scrubber.process_segment(header, payload)?.filter(|_| self.selection.contains_segment(header)) {
                Some(payload_offset) => {
                    selected_segments.append_record(&SelectedSegment { header: *header, payload_offset }, options)
                }
                None => Ok(()),
            }
        })?;
        let mut scrubbed = scrubber.finish_streams()?;

        let comments = build_packet_comments(&self.selection.findings, self.input_names);
        let mut builder = PcapngBuilder::new(output, comments, self.kept_content)?;
        selected_segments.replay_extended_records(
            |segment, bytes| {
                scrubbed.streams.read_bytes(segment.payload_offset, segment.header.captured_length as usize, bytes)
            },
            |segment, bytes| {
                let (options, payload) = segment.header.split_options(bytes);
                builder.write_packet(&segment.header, options, payload)
            },
        )?;
        let counts = builder.finish_file()?;

        Ok(ExtractSummary {
            packet_count: counts.total,
            commented_packet_count: counts.commented,
            connection_count: scrubbed.connection_count,
            encrypted_connection_count: scrubbed.encrypted_connection_count,
            oversized_message_count: scrubbed.oversized_message_count,
        })
    }
}
