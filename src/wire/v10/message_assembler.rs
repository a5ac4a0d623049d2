//! Assembles one message from the payloads of its transfer frames.
//!
//! The sections other than the body are buffered. Of the body, only a prefix and a suffix are retained.

use super::composites::Transfer;
use super::encoding::{self, Encoded, ValueLayout};
use super::message::{BodyKind, Message, Sections};
use super::section::Section;
use crate::base::{Limit, PacketRef};
use crate::wire::body::{Body, extend_checksum};
use crate::wire::error::DecodeError;

/// An upper bound in bytes on a section's header, which is its descriptor, constructor and size. It allows for a
/// symbolic descriptor.
const MAX_SECTION_HEADER_LENGTH: usize = 64;
/// A value section up to this size in bytes is retained completely, because it can be a management request or response.
const MAX_MANAGEMENT_BODY_SIZE: usize = 16 << 10;
/// The buffer capacity in bytes that is retained between messages, unless the body prefix needs more.
const RETAINED_CAPACITY: usize = 4096;

/// The state of one message whose last transfer frame has not been completed.
#[derive(Default)]
pub struct MessageAssembler {
    pub delivery_id: Option<u32>,
    is_settled: bool,
    first_frame: PacketRef,
    /// The start of a section header that a frame or chunk boundary has split.
    section_header: Vec<u8>,
    /// The number of bytes of the current section that have not been consumed. It is zero between sections.
    remaining_section_length: usize,
    /// Whether the current section is a body section.
    is_in_body: bool,
    /// The encoded sections other than the body. The last one can be incomplete.
    sections: Vec<u8>,
    /// The length of the prefix of `sections` that consists of complete sections.
    complete_sections_length: usize,
    body_kind: BodyKind,
    body: BodyAffixes,
    /// Whether a gap or an error has made the section boundaries unknown, so that further bytes are ignored.
    is_incomplete: bool,
    /// The limit that the message exceeds, if any.
    pub reached_limit: Option<Limit>,
}

impl MessageAssembler {
    /// Resets the assembler for a new message, and keeps its buffers.
    #[inline]
    pub fn start_message(&mut self, delivery_id: Option<u32>, first_frame: PacketRef, body_prefix_length: usize) {
        // The fields are reset individually, because a new value would be built on the stack and then copied.
        self.delivery_id = delivery_id;
        self.is_settled = false;
        self.first_frame = first_frame;
        self.section_header.clear();
        self.remaining_section_length = 0;
        self.is_in_body = false;
        reset_buffer(&mut self.sections, 0);
        self.complete_sections_length = 0;
        self.body_kind = BodyKind::default();
        self.body.start_body(body_prefix_length);
        self.is_incomplete = false;
        self.reached_limit = None;
    }

    /// Applies the flags of `transfer`. Any frame of a delivery can settle it.
    #[inline]
    pub fn apply_transfer_flags(&mut self, transfer: &Transfer) {
        self.is_settled |= transfer.settled == Some(true);
    }

    /// Consumes the next `bytes` of the message, which can start and end anywhere within a section.
    #[inline]
    pub fn push_payload(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() && !self.is_incomplete {
            if self.remaining_section_length == 0 {
                self.is_incomplete = self.read_section_header(&mut bytes).is_err();
            } else {
                let part = bytes.split_off(..self.remaining_section_length.min(bytes.len())).unwrap_or_default();
                self.store_section_bytes(part);
            }
        }
    }

    /// Starts the section at the beginning of `bytes`. If its header is incomplete, buffers one byte of it instead.
    #[inline(always)]
    fn read_section_header(&mut self, bytes: &mut &[u8]) -> Result<(), DecodeError> {
        if self.section_header.is_empty()
            && let Ok(layout) = ValueLayout::parse(bytes)
        {
            if self.start_section(bytes, layout)? == BodyKind::Data {
                *bytes = &bytes[layout.prefix_length..];
            }
            return Ok(());
        }
        self.buffer_section_header(bytes)
    }

    /// Moves one byte from `bytes` to the buffered section header, and starts the section if that completes it.
    #[cold]
    fn buffer_section_header(&mut self, bytes: &mut &[u8]) -> Result<(), DecodeError> {
        self.section_header.extend(bytes.split_off_first());
        let layout = match ValueLayout::parse(&self.section_header) {
            Err(DecodeError::Truncated) if self.section_header.len() < MAX_SECTION_HEADER_LENGTH => return Ok(()),
            result => result?,
        };
        let header = std::mem::take(&mut self.section_header);
        if self.start_section(&header, layout)? != BodyKind::Data {
            self.store_section_bytes(&header);
        }
        self.section_header = header;
        self.section_header.clear();
        Ok(())
    }

    /// Starts the section that begins with `bytes` and has `layout`. Returns its kind, which is [`BodyKind::Absent`] if
    /// it is not a body section.
    ///
    /// The caller must skip the header of a data section, and store that of any other section.
    #[inline(always)]
    fn start_section(&mut self, bytes: &[u8], layout: ValueLayout) -> Result<BodyKind, DecodeError> {
        let section_length = layout.get_total_length();
        let kind = match Section::from_descriptor(Encoded::parse_descriptor(bytes)?)? {
            Section::Data if encoding::is_bytes_code(layout.code) || layout.content_length == 0 => BodyKind::Data,
            Section::Data => return Err(DecodeError::WrongType),
            Section::Sequence => BodyKind::Sequence,
            Section::Value => BodyKind::Value,
            _ if self.sections.len().saturating_add(section_length) > Limit::FrameSize.get_value() => {
                self.reached_limit = Some(Limit::FrameSize);
                return Err(DecodeError::TrailingBytes);
            }
            _ => BodyKind::Absent,
        };
        if kind == BodyKind::Value && section_length <= MAX_MANAGEMENT_BODY_SIZE && self.body.size == 0 {
            self.body.max_prefix_length = self.body.max_prefix_length.max(section_length);
        }
        self.is_in_body = kind != BodyKind::Absent;
        if self.is_in_body {
            self.body_kind = kind;
        }
        self.remaining_section_length = if kind == BodyKind::Data { layout.content_length } else { section_length };
        Ok(kind)
    }

    /// Stores `bytes`, which must lie within the current section.
    #[inline(always)]
    fn store_section_bytes(&mut self, bytes: &[u8]) {
        self.remaining_section_length -= bytes.len();
        if self.is_in_body {
            return self.body.push(bytes);
        }
        self.sections.extend_from_slice(bytes);
        if self.remaining_section_length == 0 {
            self.complete_sections_length = self.sections.len();
        }
    }

    /// Skips `length` missing bytes. The message stays complete only if they lie within one body section.
    pub fn skip_gap(&mut self, length: usize) {
        if self.is_in_body && length <= self.remaining_section_length {
            self.remaining_section_length -= length;
            self.body.skip_gap(length);
        } else {
            self.mark_incomplete();
        }
    }

    pub fn mark_incomplete(&mut self) {
        self.is_incomplete = true;
    }

    /// Calls `visit` with the message, which is too large to return cheaply. Its body bytes are withheld if
    /// `is_token_link` is set, or if its sections mark it as a security token.
    #[inline(always)]
    pub fn finish_message(&mut self, channel: u16, handle: u32, is_token_link: bool, visit: impl FnOnce(&Message<'_>)) {
        let Self { delivery_id, is_settled, first_frame, body_kind, .. } = *self;
        let (sections, error) = match Sections::parse(&self.sections[..self.complete_sections_length]) {
            Ok(sections) => (sections, None),
            Err(error) => (Sections::empty(), Some(error)),
        };
        if error == Some(DecodeError::TooDeep) {
            self.reached_limit = Some(Limit::NestingDepth);
        }
        let is_at_section_boundary = self.remaining_section_length == 0 && self.section_header.is_empty();
        let is_complete = error.is_none() && !self.is_incomplete && is_at_section_boundary;
        let is_secret = is_token_link || sections.has_token_marker();
        let body = if !is_complete {
            Body::from_bytes(&[])
        } else if is_secret {
            Body { prefix: &[], suffix: &[], ..self.body.as_body() }
        } else {
            self.body.as_body()
        };
        visit(&Message {
            channel,
            handle,
            delivery_id,
            is_settled,
            first_frame,
            sections,
            body_kind,
            body,
            is_secret,
            is_complete,
        });
    }
}

/// Empties `buffer`, and frees the capacity that a large message has added beyond `required_capacity`.
#[inline]
fn reset_buffer(buffer: &mut Vec<u8>, required_capacity: usize) {
    buffer.clear();
    buffer.shrink_to(required_capacity.max(RETAINED_CAPACITY));
}

/// Collects the prefix and the suffix of a body whose size is not known in advance.
#[derive(Default)]
struct BodyAffixes {
    max_prefix_length: usize,
    /// The first bytes of the body, up to the first gap.
    prefix: Vec<u8>,
    /// The last [`Body::AFFIX_LENGTH`] bytes so far, or those since the last gap if they are fewer.
    suffix: Vec<u8>,
    /// The size of the body so far in bytes, including gaps.
    size: u32,
    missing_length: u32,
    /// The CRC-32 of the body so far, once it has outgrown `prefix`.
    checksum: u32,
}

impl BodyAffixes {
    #[inline]
    fn start_body(&mut self, max_prefix_length: usize) {
        self.max_prefix_length = max_prefix_length;
        reset_buffer(&mut self.prefix, max_prefix_length);
        self.suffix.clear();
        self.size = 0;
        self.missing_length = 0;
    }

    #[inline(always)]
    fn push(&mut self, bytes: &[u8]) {
        if self.missing_length == 0 {
            if self.size as usize + bytes.len() > self.max_prefix_length {
                self.add_to_checksum(bytes);
            }
            self.prefix.extend_from_slice(&bytes[..bytes.len().min(self.max_prefix_length - self.prefix.len())]);
        }
        self.size = self.size.saturating_add(bytes.len() as u32);
        let retained_length = Body::AFFIX_LENGTH.saturating_sub(bytes.len());
        self.suffix.drain(..self.suffix.len().saturating_sub(retained_length));
        self.suffix.extend_from_slice(&bytes[bytes.len().saturating_sub(Body::AFFIX_LENGTH)..]);
    }

    #[inline(never)]
    fn add_to_checksum(&mut self, bytes: &[u8]) {
        let is_first = self.prefix.len() == self.size as usize;
        let checksum = if is_first { extend_checksum(0, &self.prefix) } else { self.checksum };
        self.checksum = extend_checksum(checksum, bytes);
    }

    fn skip_gap(&mut self, length: usize) {
        self.suffix.clear();
        self.size = self.size.saturating_add(length as u32);
        self.missing_length = self.missing_length.saturating_add(length as u32);
    }

    #[inline]
    fn as_body(&self) -> Body<'_> {
        Body {
            prefix: &self.prefix,
            suffix: &self.suffix,
            size: self.size,
            missing_length: self.missing_length,
            checksum: self.checksum,
        }
    }
}
