//! Reassembles each message from its frames, scrubs it as a whole, and writes it back to the ranges of those frames.
//!
//! A pseudonym therefore does not depend on how a body was split into frames, and a credential that spans two frames
//! is still found.

use std::collections::BTreeSet;
use std::ops::Range;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::context::{BodyRole, ScrubContext};
use super::stream_buffer::{MAX_BUFFERED_BYTES, StreamBuffer};
use super::streams::FILL_BYTE;
use crate::stream::StreamRange;
use crate::wire::Body;
use crate::wire::v10::{self, Attach, BodyKind, Destination, Role, Transfer, ValueLayout};

/// RabbitMQ's management node. Requests to other nodes are pseudonymized: their content is unknown, and no rule reads
/// it.
const MANAGEMENT_ADDRESS: &[u8] = b"/management";

/// Identifies the link on which a message is sent. At most one message is incomplete on each.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct LinkKey {
    channel: u16,
    /// The AMQP 1.0 link handle. It is 0 in AMQP 0-9-1.
    handle: u32,
}

/// The received part of an AMQP 0-9-1 body, or of all sections of an AMQP 1.0 message.
#[derive(Default)]
struct MessageBuffer {
    bytes: Vec<u8>,
    /// The stream ranges whose concatenation is `bytes`.
    ranges: SmallVec<[StreamRange; 1]>,
    /// In AMQP 0-9-1, the number of body bytes that are still expected.
    remaining_length: u64,
    /// In AMQP 0-9-1, the value of [`MessageScrubber::loss_count`] at the content header. It is `None` if that header or
    /// a byte of a body frame is missing.
    initial_loss_count: Option<u64>,
    /// The id in the first AMQP 1.0 transfer frame.
    delivery_id: Option<u32>,
    /// Whether a range could not be buffered. No later range is then buffered either.
    is_truncated: bool,
}

impl MessageBuffer {
    /// Appends the bytes of `range`, unless they are unavailable or exceed the memory limit.
    fn append_range(&mut self, range: StreamRange, buffer: &StreamBuffer, context: &mut ScrubContext) {
        if self.is_truncated {
            return;
        }
        if context.buffered_size_bytes + range.len() > MAX_BUFFERED_BYTES {
            context.oversized_message_count += 1;
            self.is_truncated = true;
        } else if let Some(bytes) = buffer.get_padded(range) {
            context.buffered_size_bytes += bytes.len() as u64;
            self.bytes.extend_from_slice(&bytes);
            self.ranges.push(range);
        } else {
            self.is_truncated = true;
        }
    }

    /// Writes `self.bytes`, which the caller has scrubbed, to their ranges of the stream.
    fn write_back(self, buffer: &StreamBuffer, context: &mut ScrubContext) {
        let mut remaining = &self.bytes[..];
        for range in &self.ranges {
            let (bytes, later_bytes) = remaining.split_at(range.len() as usize);
            context.streams.write_bytes(buffer.get_position(range.start), bytes);
            remaining = later_bytes;
        }
        self.release_memory(context);
    }

    /// Drops the message, and subtracts it from the memory in use.
    fn release_memory(self, context: &mut ScrubContext) {
        context.buffered_size_bytes -= self.bytes.len() as u64;
    }
}

/// The incomplete messages of one direction. A message that is never completed remains fill bytes.
#[derive(Default)]
pub struct MessageScrubber {
    incomplete_messages: HashMap<LinkKey, MessageBuffer>,
    /// The links to a transaction coordinator or the management node. Their bodies are kept, as part of the protocol.
    control_links: BTreeSet<LinkKey>,
    /// The number of times that AMQP 0-9-1 frames were lost. They may have been part of any incomplete body.
    loss_count: u64,
}

impl MessageScrubber {
    /// Starts an AMQP 0-9-1 body of `body_size` bytes.
    pub fn handle_content_header(&mut self, channel: u16, body_size: u64, context: &mut ScrubContext) {
        let message = MessageBuffer {
            remaining_length: body_size,
            initial_loss_count: Some(self.loss_count),
            ..MessageBuffer::default()
        };
        self.start_message(LinkKey { channel, handle: 0 }, message, context);
    }

    pub fn record_lost_frames(&mut self) {
        self.loss_count += 1;
    }

    /// Adds the payload of a body `frame` at `range`. Without a content header, that frame is treated as a whole body.
    pub fn handle_body_frame(
        &mut self,
        channel: u16,
        frame: &Body<'_>,
        range: StreamRange,
        buffer: &StreamBuffer,
        context: &mut ScrubContext,
    ) {
        let link = LinkKey { channel, handle: 0 };
        let mut body = self.incomplete_messages.remove(&link).unwrap_or_default();
        body.remaining_length = body.remaining_length.saturating_sub(range.len());
        body.initial_loss_count.take_if(|_| frame.missing_length > 0);
        body.append_range(range, buffer, context);
        if body.remaining_length > 0 {
            self.incomplete_messages.insert(link, body);
        } else if body.is_truncated {
            body.release_memory(context);
        } else {
            let is_gap_free = body.initial_loss_count == Some(self.loss_count);
            let role = if is_gap_free { BodyRole::Application } else { BodyRole::Unsearchable };
            context.scrub_body(&mut body.bytes, false, role);
            body.write_back(buffer, context);
        }
    }

    /// Records whether the link that `attach` opens is a control link.
    pub fn handle_attach(&mut self, channel: u16, attach: &Attach<'_>) {
        let has_control_target = match attach.target {
            Some(Destination::Target(target)) => target.address == Some(MANAGEMENT_ADDRESS),
            Some(Destination::Coordinator(_)) => true,
            None => false,
        };
        let has_control_source = attach.source.is_some_and(|source| source.address == Some(MANAGEMENT_ADDRESS));
        let link = LinkKey { channel, handle: attach.handle };
        if attach.role == Role::Sender && (has_control_target || has_control_source) {
            self.control_links.insert(link);
        } else {
            self.control_links.remove(&link);
        }
    }

    /// Adds the payload at `range` to the message of `transfer`, or discards that message if it is aborted.
    pub fn handle_transfer(
        &mut self,
        channel: u16,
        transfer: &Transfer<'_>,
        range: StreamRange,
        buffer: &StreamBuffer,
        context: &mut ScrubContext,
    ) {
        let link = LinkKey { channel, handle: transfer.handle };
        if transfer.aborted {
            if let Some(message) = self.incomplete_messages.remove(&link) {
                message.release_memory(context);
            }
            return;
        }
        let delivery_id = transfer.delivery_id;
        let create_message = || MessageBuffer { delivery_id, ..MessageBuffer::default() };
        let message = self.incomplete_messages.entry(link).or_insert_with(create_message);
        // A different delivery id means that the end of the previous message was not captured.
        if delivery_id.is_some() && delivery_id != message.delivery_id {
            std::mem::replace(message, create_message()).release_memory(context);
        }
        message.append_range(range, buffer, context);
    }

    /// Scrubs and writes the AMQP 1.0 message that the decoder has completed.
    pub fn handle_message(&mut self, decoded: &v10::Message<'_>, buffer: &StreamBuffer, context: &mut ScrubContext) {
        let link = LinkKey { channel: decoded.channel, handle: decoded.handle };
        let Some(mut message) = self.incomplete_messages.remove(&link) else { return };
        let body_ranges = scrub_sections(&mut message, decoded, context);

        let mut body = Vec::new();
        for range in &body_ranges {
            body.extend_from_slice(&message.bytes[range.clone()]);
        }
        let role = if decoded.is_secret || decoded.body.missing_length > 0 {
            BodyRole::Unsearchable
        } else if self.control_links.contains(&link) || decoded.decode_discharge().is_some() {
            BodyRole::Control
        } else {
            BodyRole::Application
        };
        let is_encoded = matches!(decoded.body_kind, BodyKind::Sequence | BodyKind::Value);
        context.scrub_body(&mut body, is_encoded, role);

        let mut remaining = &body[..];
        for range in body_ranges {
            let (bytes, later_bytes) = remaining.split_at(range.len());
            message.bytes[range].copy_from_slice(bytes);
            remaining = later_bytes;
        }
        message.write_back(buffer, context);
    }

    /// Drops all incomplete messages, when their connection has closed.
    pub fn discard_messages(&mut self, context: &mut ScrubContext) {
        for (_, message) in self.incomplete_messages.drain() {
            message.release_memory(context);
        }
    }

    fn start_message(&mut self, link: LinkKey, message: MessageBuffer, context: &mut ScrubContext) {
        if let Some(previous_message) = self.incomplete_messages.insert(link, message) {
            previous_message.release_memory(context);
        }
    }
}

/// Redacts the non-body sections in `message`, and returns the ranges of its body for the caller to scrub.
///
/// A section is kept only if it equals the next section of `decoded`. Other sections count as the body if the message
/// is complete. Everything from the first section that is neither becomes fill bytes.
fn scrub_sections(
    message: &mut MessageBuffer,
    decoded: &v10::Message<'_>,
    context: &mut ScrubContext,
) -> Vec<Range<usize>> {
    let original_sections = decoded.sections.encoded;
    let redacted_sections = context.redact_sections(original_sections);
    let mut body_ranges = Vec::new();
    let mut matched_length = 0;
    let mut offset = 0;
    while let Ok(layout) = ValueLayout::parse(&message.bytes[offset..])
        && let Some(section) = message.bytes[offset..].get_mut(..layout.get_total_length())
    {
        let section_end = offset + section.len();
        if original_sections[matched_length..].starts_with(section) {
            section.copy_from_slice(&redacted_sections[matched_length..][..section.len()]);
            matched_length += section.len();
        } else if decoded.is_complete && !message.is_truncated {
            let body_start = if decoded.body_kind == BodyKind::Data { offset + layout.prefix_length } else { offset };
            body_ranges.push(body_start..section_end);
        } else {
            break;
        }
        offset = section_end;
    }
    message.bytes[offset..].fill(FILL_BYTE);
    body_ranges
}
