//! Records each frame and transport event as a row of the frame log.

use slotmap::SecondaryMap;

use super::body::BodyRecord;
use super::codec::{append_value, decode_record};
use super::frame_row::{FrameRow, MessageSummary, PropertySource, RowHeader, RowKind};
use super::redacted::{RedactedBytes, RedactedText};
use crate::base::text::HumanBytes;
use crate::base::{PacketRef, PerSide, Side};
use crate::body::BodyExcerpt;
use crate::filter::{FrameView, LiveFrame, MessageRoute};
use crate::model::{ChannelId, Connection, ConnectionId, Message, Model};
use crate::pipeline::FrameEvent;
use crate::render::frames::format_frame_summary;
use crate::storage::RecordLog;
use crate::stream::{CloseKind, TransportEvent};
use crate::wire::v10::Performative;
use crate::wire::{Body, DecoderEvent, Frame, FrameContent, FramingError, Protocol};

/// A payload or a set of sections that exceeds this many bytes is not stored. Its frame still has a row.
const MAX_STORED_PAYLOAD_LENGTH: usize = 1 << 20;

/// All frames and transport events, numbered from 0 in the order in which they were decoded.
pub struct FrameHistory {
    log: RecordLog,
    /// The row number of the latest content header that each side has sent on each channel.
    content_header_rows: SecondaryMap<ChannelId, PerSide<u64>>,
}

impl FrameHistory {
    pub(super) fn new(log: RecordLog) -> Self {
        Self { log, content_header_rows: SecondaryMap::new() }
    }

    /// Returns the log, whose record numbers are the row numbers.
    pub fn get_log(&self) -> &RecordLog {
        &self.log
    }

    /// Returns the result of `inspect` on the row `number`, or `None` if that row is not retained.
    pub fn with_row<R>(&self, number: u64, inspect: impl FnOnce(&FrameRow<'_>) -> R) -> Option<R> {
        let record = self.log.get(number)?;
        let row = decode_record(&record)?;
        Some(inspect(&row))
    }

    pub(super) fn record_frame(&mut self, model: &Model, event: &FrameEvent<'_>) {
        let frame = event.frame;
        let connection = &model.connections[event.connection];
        let live_frame = LiveFrame { model, event };
        let message = live_frame.get_message();
        let description = describe_undecodable_frame(frame);
        let header = RowHeader {
            packet_ref: frame.packet_ref,
            connection_id: connection.sequential_id,
            sender: frame.sender,
            channel: frame.channel,
            kind: get_row_kind(frame, connection),
            name: frame.get_name(),
            description: &description,
        };
        let mut body_buffer = Vec::new();
        let row = FrameRow {
            frame_type: live_frame.get_frame_type(),
            size: frame.size,
            is_v10: connection.is_v10(),
            tag: live_frame.get_tag(),
            message_id: live_frame.get_message_id(),
            is_content: event.context.content_sender.is_some()
                || matches!(event.frame.content, FrameContent::Performative(Performative::Transfer(_))),
            queue_name: live_frame.get_queue_name().map(RedactedText),
            consumer_tag: live_frame.get_consumer_tag().map(RedactedText),
            message: message.map(|message| self.summarize_message(event, message)),
            body: BodyExcerpt::from_frame(model, event).map(|excerpt| BodyRecord::new(excerpt, &mut body_buffer)),
            ..FrameRow::new(header, connection)
        };
        let has_fields = !matches!(row.header.kind, RowKind::Malformed | RowKind::Body);
        let payload = omit_if_oversized(if has_fields { frame.payload } else { &[] });
        let sections = omit_if_oversized(event.message.map_or(&[], |message| message.sections.encoded));
        self.log.append_timestamped_record(frame.packet_ref.time, |page| {
            append_value(page, &row);
            RedactedBytes::append_to(page, payload, |redactor| redactor.redact_frame(frame));
            RedactedBytes::append_to(page, sections, |redactor| redactor.redact_sections(sections));
        });
    }

    #[inline]
    fn summarize_message<'a>(&mut self, event: &FrameEvent<'_>, message: &'a Message) -> MessageSummary<'a> {
        let route = MessageRoute::from_message(message);
        MessageSummary {
            exchange: RedactedText(route.exchange),
            routing_key: RedactedText(route.routing_key),
            is_redelivered: message.metadata.is_redelivered,
            property_source: self.track_property_source(event),
        }
    }

    /// Returns where the message properties for the next row are stored, and remembers that row if it is a content
    /// header.
    ///
    /// A delivered message can have properties that its trace lacks, such as `x-death`, so the frames that carry it
    /// must not refer to the trace.
    #[inline]
    fn track_property_source(&mut self, event: &FrameEvent<'_>) -> PropertySource {
        let Some(sender) = event.context.content_sender else { return PropertySource::Trace };
        let row_number = self.log.get_next_number();
        match event.frame.content {
            FrameContent::Header(_) => {
                if let Some(entry) = self.content_header_rows.entry(event.context.channel) {
                    entry.or_default()[sender] = row_number;
                }
                PropertySource::None
            }
            FrameContent::Body(_) => match self.content_header_rows.get(event.context.channel) {
                Some(header_rows) => PropertySource::HeaderRow { distance: row_number - header_rows[sender] },
                None => PropertySource::None,
            },
            FrameContent::Performative(_) => PropertySource::Sections,
            _ => PropertySource::None,
        }
    }

    /// Records `event` if it is one that the frame list shows.
    pub(super) fn record_transport_event(
        &mut self,
        model: &Model,
        connection_id: ConnectionId,
        sender: Side,
        packet_ref: PacketRef,
        event: &DecoderEvent<'_>,
    ) {
        let Some((name, description)) = describe_transport_event(event) else { return };
        let connection = &model.connections[connection_id];
        let is_fin = matches!(event, DecoderEvent::Transport(TransportEvent::Closed(CloseKind::Fin)));
        let header = RowHeader {
            packet_ref,
            connection_id: connection.sequential_id,
            sender,
            channel: 0,
            kind: if is_fin { RowKind::TcpFin } else { RowKind::TransportEvent },
            name,
            description: &description,
        };
        self.log.append_timestamped_record(packet_ref.time, |page| {
            append_value(page, &FrameRow::new(header, connection));
            // The payload and the sections are both empty.
            RedactedBytes::append_to(page, &[], |_| {});
            RedactedBytes::append_to(page, &[], |_| {});
        });
    }
}

fn omit_if_oversized(bytes: &[u8]) -> &[u8] {
    if bytes.len() > MAX_STORED_PAYLOAD_LENGTH { &[] } else { bytes }
}

fn get_row_kind(frame: &Frame<'_>, connection: &Connection) -> RowKind {
    match frame.content {
        FrameContent::ProtocolHeader(_) => RowKind::ProtocolHeader,
        FrameContent::Method(_) if connection.protocol == Some(Protocol::Amqp08) => RowKind::Amqp08Method,
        FrameContent::Method(_) => RowKind::Method,
        FrameContent::Performative(_) => RowKind::Performative,
        FrameContent::Header(_) => RowKind::Header,
        FrameContent::Body(_) => RowKind::Body,
        FrameContent::Heartbeat => RowKind::Heartbeat,
        FrameContent::Malformed(_) => RowKind::Malformed,
    }
}

/// Returns the summary of `frame` if decoding its row would not reproduce it, and otherwise an empty string.
fn describe_undecodable_frame(frame: &Frame<'_>) -> String {
    match frame.content {
        FrameContent::ProtocolHeader(_)
        | FrameContent::Malformed(_)
        | FrameContent::Body(Body { missing_length: 1.., .. }) => format_frame_summary(frame).to_string(),
        _ => String::new(),
    }
}

/// Returns the name and the description of the row for `event`, or `None` if the frame list does not show it.
fn describe_transport_event(event: &DecoderEvent<'_>) -> Option<(&'static str, String)> {
    Some(match *event {
        DecoderEvent::Transport(TransportEvent::Closed(CloseKind::Fin)) => ("TCP FIN", String::new()),
        DecoderEvent::Transport(TransportEvent::Closed(CloseKind::Reset)) => ("TCP RST", String::new()),
        DecoderEvent::Transport(TransportEvent::ZeroWindow) => {
            ("TCP window", "closed: this side has stopped reading".into())
        }
        DecoderEvent::Transport(TransportEvent::WindowReopened) => ("TCP window", "open again".into()),
        DecoderEvent::Gap { length, .. } => ("gap", format!("{} are not in the capture", HumanBytes(length.into()))),
        DecoderEvent::ProtocolDetected(protocol) => ("greeting", protocol.to_string()),
        DecoderEvent::FramingError { error, .. } => ("bad framing", describe_framing_error(error)),
        _ => return None,
    })
}

fn describe_framing_error(error: FramingError) -> String {
    match error {
        FramingError::InvalidFrameEnd { header, .. } => {
            format!("a frame of {} lacks its end marker", HumanBytes(header.size.into()))
        }
        FramingError::UnknownType(_) => "a frame of an unknown type".into(),
        FramingError::InvalidDataOffset(_) => "a frame with an impossible data offset".into(),
        FramingError::Oversized(header) => {
            format!("a frame of {}, more than was agreed", HumanBytes(header.size.into()))
        }
        FramingError::Limit(limit) => format!("past the limit on the {}", limit.get_description()),
    }
}
