//! Stores bytes and decoder events beyond the lifetime of the packets from which they borrow.

use super::body::Body;
use super::error::MalformedFrame;
use super::frame::{Frame, FrameContent};
use super::protocol::{FrameLocation, Protocol};
use super::sink::DecoderEvent;
use super::stored_frame::{StoredContent, StoredFrame};
use super::v10::{self, Sections};
use super::v091::MethodId;
use crate::base::{PacketRef, Side, move_elements};
use crate::tls::TlsEvent;

const REPARSE_MESSAGE: &str = "bytes in the arena must parse, because they parsed before they were stored";

/// An append-only store for bytes and events. Each `store_` method returns a handle that is valid only for this arena.
///
/// Handles contain 32-bit indexes, so the arena must be emptied before it holds 4 GiB.
#[derive(Default)]
pub struct Arena {
    bytes: Vec<u8>,
    events: Vec<StoredEvent>,
}

/// A handle to bytes in an [`Arena`].
#[derive(Clone, Copy, Default)]
pub struct ByteRange {
    start: u32,
    end: u32,
}

impl ByteRange {
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }
}

/// A handle to `N` adjacent AMQP 0-9-1 short strings, each of at most 255 bytes.
#[derive(Clone, Copy)]
pub struct StoredShortStrings<const N: usize> {
    start: u32,
    lengths: [u8; N],
}

/// A handle to a [`Body`].
#[derive(Clone, Copy)]
pub struct StoredBody {
    prefix: ByteRange,
    /// The length of the suffix, which follows the prefix in the arena. It is zero if the prefix is the complete body.
    suffix_length: u16,
    size: u32,
    has_gap: bool,
    /// The missing length if `has_gap` is set, and otherwise the checksum. Both would not fit in a batch entry.
    missing_length_or_checksum: u32,
}

/// A handle to a [`DecoderEvent`].
#[derive(Clone, Copy)]
pub struct StoredEventId(u32);

/// A [`DecoderEvent`] whose borrowed data is replaced by handles.
enum StoredEvent {
    Frame {
        channel: u16,
        size: u32,
        location: FrameLocation,
        payload: ByteRange,
        content: ContentHandle,
    },
    Message(StoredMessage),
    Tls(TlsEvent),
    /// An event that borrows nothing.
    Owned(DecoderEvent<'static>),
}

/// A [`StoredContent`] whose borrowed data is replaced by handles.
enum ContentHandle {
    ProtocolHeader(Protocol),
    Method(MethodId),
    Performative,
    Header,
    Body(StoredBody),
    Heartbeat,
    /// This variant is rare and would otherwise determine the size of every event.
    Malformed(Box<MalformedFrame>),
}

type StoredMessage = v10::GenericMessage<ByteRange, StoredBody>;

impl Arena {
    /// Replaces the contents of `destination` with those of this arena, which becomes empty. The existing handles then
    /// refer to `destination`.
    pub fn move_contents_to(&mut self, destination: &mut Self) {
        move_elements(&mut self.bytes, &mut destination.bytes);
        move_elements(&mut self.events, &mut destination.events);
    }

    #[inline(always)]
    pub fn store_bytes(&mut self, bytes: &[u8]) -> ByteRange {
        let start = self.bytes.len() as u32;
        // Many fields are empty, and the check is cheaper than a call to `memcpy`.
        if !bytes.is_empty() {
            self.bytes.extend_from_slice(bytes);
        }
        ByteRange { start, end: start + bytes.len() as u32 }
    }

    #[inline]
    pub fn get_bytes(&self, range: ByteRange) -> &[u8] {
        &self.bytes[range.start as usize..range.end as usize]
    }

    /// Stores the concatenation of `parts`. Returns its handle, and the end index of each part within it.
    #[inline(always)]
    pub fn store_concatenated<const N: usize>(&mut self, parts: [&[u8]; N]) -> (ByteRange, [u32; N]) {
        let start = self.bytes.len() as u32;
        let mut part_ends = [0; N];
        for (part, end) in parts.into_iter().zip(&mut part_ends) {
            *end = self.store_bytes(part).end - start;
        }
        (ByteRange { start, end: self.bytes.len() as u32 }, part_ends)
    }

    /// Stores `strings`, each of which must have at most 255 bytes.
    #[inline(always)]
    pub fn store_short_strings<const N: usize>(&mut self, strings: [&[u8]; N]) -> StoredShortStrings<N> {
        let (range, _) = self.store_concatenated(strings);
        StoredShortStrings { start: range.start, lengths: strings.map(|string| string.len() as u8) }
    }

    #[inline(always)]
    pub fn get_short_strings<const N: usize>(&self, stored: StoredShortStrings<N>) -> [&[u8]; N] {
        let mut remaining = &self.bytes[stored.start as usize..];
        let mut strings = [&[][..]; N];
        for (string, length) in strings.iter_mut().zip(stored.lengths) {
            (*string, remaining) = remaining.split_at(length.into());
        }
        strings
    }

    /// Copies the first `max(prefix_length, 512)` and the last 256 bytes of `body` into the arena.
    #[inline(always)]
    pub fn store_body(&mut self, body: &Body<'_>, prefix_length: usize) -> StoredBody {
        let prefix = &body.prefix[..body.prefix.len().min(prefix_length.max(2 * Body::AFFIX_LENGTH))];
        let is_complete = prefix.len() == body.size as usize;
        let suffix =
            if is_complete { &[] } else { &body.suffix[body.suffix.len().saturating_sub(Body::AFFIX_LENGTH)..] };
        let prefix = self.store_bytes(prefix);
        self.store_bytes(suffix);
        StoredBody {
            prefix,
            suffix_length: suffix.len() as u16,
            size: body.size,
            has_gap: body.missing_length > 0,
            missing_length_or_checksum: if is_complete {
                0
            } else {
                body.compute_checksum().unwrap_or(body.missing_length)
            },
        }
    }

    #[inline(always)]
    pub fn get_body(&self, stored: StoredBody) -> Body<'_> {
        let StoredBody { prefix, suffix_length, size, has_gap, missing_length_or_checksum } = stored;
        let (missing_length, checksum) =
            if has_gap { (missing_length_or_checksum, 0) } else { (0, missing_length_or_checksum) };
        let is_complete = prefix.end - prefix.start == size;
        let suffix = if is_complete {
            prefix
        } else {
            ByteRange { start: prefix.end, end: prefix.end + u32::from(suffix_length) }
        };
        Body { prefix: self.get_bytes(prefix), suffix: self.get_bytes(suffix), size, missing_length, checksum }
    }

    /// Stores `event`. A body in it is truncated as by [`Self::store_body`] with `body_prefix_length`.
    #[inline(always)]
    pub fn store_event(&mut self, event: DecoderEvent<'_>, body_prefix_length: usize) -> StoredEventId {
        let stored = match event {
            DecoderEvent::Frame(frame) => self.store_frame(frame, body_prefix_length),
            DecoderEvent::Message(message) => StoredEvent::Message(self.store_message(message, body_prefix_length)),
            DecoderEvent::Tls(event) => StoredEvent::Tls(event.clone()),
            // The remaining variants are rebuilt only to give them the `'static` lifetime.
            DecoderEvent::BytesReceived(length) => StoredEvent::Owned(DecoderEvent::BytesReceived(length)),
            DecoderEvent::ProtocolDetected(protocol) => StoredEvent::Owned(DecoderEvent::ProtocolDetected(protocol)),
            DecoderEvent::Transport(event) => StoredEvent::Owned(DecoderEvent::Transport(event)),
            DecoderEvent::Gap { length, cause } => StoredEvent::Owned(DecoderEvent::Gap { length, cause }),
            DecoderEvent::SyncLost => StoredEvent::Owned(DecoderEvent::SyncLost),
            DecoderEvent::SyncRestored => StoredEvent::Owned(DecoderEvent::SyncRestored),
            DecoderEvent::FramingError { error, is_certain, location } => {
                StoredEvent::Owned(DecoderEvent::FramingError { error, is_certain, location })
            }
            DecoderEvent::RolesSwapped => StoredEvent::Owned(DecoderEvent::RolesSwapped),
        };
        self.events.push(stored);
        StoredEventId(self.events.len() as u32 - 1)
    }

    #[inline(always)]
    fn store_frame(&mut self, frame: &Frame<'_>, body_prefix_length: usize) -> StoredEvent {
        let content = match frame.content {
            FrameContent::ProtocolHeader(protocol) => ContentHandle::ProtocolHeader(protocol),
            FrameContent::Method(method) => ContentHandle::Method(method.get_id()),
            FrameContent::Performative(_) => ContentHandle::Performative,
            FrameContent::Header(_) => ContentHandle::Header,
            FrameContent::Body(body) => ContentHandle::Body(self.store_body(body, body_prefix_length)),
            FrameContent::Heartbeat => ContentHandle::Heartbeat,
            FrameContent::Malformed(malformed) => ContentHandle::Malformed(Box::new(*malformed)),
        };
        let payload = match &content {
            ContentHandle::Body(body) => body.prefix,
            _ => self.store_bytes(frame.payload),
        };
        StoredEvent::Frame { channel: frame.channel, size: frame.size, location: frame.location, payload, content }
    }

    fn store_message(&mut self, message: &v10::Message<'_>, body_prefix_length: usize) -> StoredMessage {
        let sections = self.store_bytes(message.sections.encoded);
        message.with_content(sections, self.store_body(&message.body, body_prefix_length))
    }

    /// Restores the event `id`, and calls `visit` with it. A frame's `sender` and `packet_ref` are not stored, so the
    /// caller supplies them.
    #[inline]
    pub fn with_event(
        &self,
        id: StoredEventId,
        sender: Side,
        packet_ref: PacketRef,
        visit: impl FnOnce(DecoderEvent<'_>),
    ) {
        match self.events[id.0 as usize] {
            StoredEvent::Owned(event) => visit(event),
            StoredEvent::Tls(ref event) => visit(DecoderEvent::Tls(event)),
            StoredEvent::Message(message) => visit(DecoderEvent::Message(&self.decode_message(message))),
            StoredEvent::Frame { channel, size, location, payload, ref content } => {
                let content = self.get_content(content);
                StoredFrame { packet_ref, sender, channel, size, location, content, payload: self.get_bytes(payload) }
                    .decode(|frame| visit(DecoderEvent::Frame(frame)))
                    .expect(REPARSE_MESSAGE);
            }
        }
    }

    #[inline]
    fn get_content<'a>(&'a self, handle: &'a ContentHandle) -> StoredContent<'a> {
        match *handle {
            ContentHandle::ProtocolHeader(protocol) => StoredContent::ProtocolHeader(protocol),
            ContentHandle::Method(id) => StoredContent::Method(id),
            ContentHandle::Performative => StoredContent::Performative,
            ContentHandle::Header => StoredContent::Header,
            ContentHandle::Body(body) => StoredContent::Body(self.get_body(body)),
            ContentHandle::Heartbeat => StoredContent::Heartbeat,
            ContentHandle::Malformed(ref malformed) => StoredContent::Malformed(malformed),
        }
    }

    fn decode_message(&self, stored: StoredMessage) -> v10::Message<'_> {
        let sections = Sections::parse(self.get_bytes(stored.sections)).expect(REPARSE_MESSAGE);
        stored.with_content(sections, self.get_body(stored.body))
    }
}
