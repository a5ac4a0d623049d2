//! Turns a stored frame into a field tree and a byte dump, with the byte range of each field.

use std::fmt::Display;
use std::ops::Range;

use ratatui::text::Line;

use crate::base::find_subslice_range;
use crate::base::text::{HumanBytes, SanitizedText};
use crate::history::{BodyRecord, FrameRow, RedactedBytes, RowKind};
use crate::tui::theme::{ACCENT, PLAIN, WARNING};
use crate::tui::widgets::paint::{self, build_span};
use crate::wire::v10::Sections;
use crate::wire::v091::{FRAME_END, HEADER_LENGTH};
use crate::wire::{Field, FrameType, Value};

/// A field table can have a million entries, and the tree is rebuilt for every draw.
const MAX_NODES: usize = 2000;
/// The length in bytes above which a value is replaced by its size.
const MAX_VALUE_LENGTH: usize = 16 << 10;
const INDENT: &str = "  ";
/// The class id and the method id at the start of a 0-9-1 method's payload.
const METHOD_ID_RANGE: Range<usize> = 0..4;
/// The body size in the payload of a 0-9-1 content header, after the class id and the weight.
const BODY_SIZE_RANGE: Range<usize> = 4..12;

/// One line of the field tree. A field whose value wraps has several.
pub struct FieldNode {
    /// The field's name, or an empty string for a line that is not a field.
    pub name: String,
    pub line: Line<'static>,
    /// The field's indices in [`Dissection::bytes`].
    pub range: Range<usize>,
}

/// The field tree of one frame, and the bytes to which its nodes refer.
#[derive(Default)]
pub struct Dissection {
    pub nodes: Vec<FieldNode>,
    /// The frame's bytes, with `None` for each byte of a redacted credential.
    pub bytes: Vec<Option<u8>>,
    /// The reason why bytes are missing from the dump. It is empty if none are.
    pub notice: &'static str,
    /// The width to which the tree's lines are wrapped.
    width: u16,
}

/// Returns the name of the format of `body`, and its content wrapped to `width`, with JSON keys highlighted.
pub fn format_body(body: &BodyRecord<'_>, width: u16) -> (String, Vec<Line<'static>>) {
    let (format_name, content) = body.format_content();
    let lines = content.lines().flat_map(|line| format_body_line(line, width)).take(MAX_NODES).collect();
    (format_name, lines)
}

fn format_body_line(line: &str, width: u16) -> Vec<Line<'static>> {
    let line = SanitizedText(line.as_bytes()).to_string();
    match line.split_once("\": ") {
        Some((key, value)) if key.trim_start().starts_with('"') && key.len() < usize::from(width / 2) => {
            paint::wrap_text(build_span(format!("{key}\": "), ACCENT), value, PLAIN, width)
        }
        _ => paint::wrap_text("".into(), &line, PLAIN, width),
    }
}

/// Returns the first byte of a 0-9-1 frame of `frame_type`. A protocol header is not framed.
fn get_type_code(frame_type: FrameType) -> Option<u8> {
    match frame_type {
        FrameType::ProtocolHeader => None,
        FrameType::Method => Some(1),
        FrameType::Header => Some(2),
        FrameType::Body => Some(3),
        FrameType::Heartbeat => Some(8),
    }
}

fn offset_range(range: Range<usize>, offset: usize) -> Range<usize> {
    range.start + offset..range.end + offset
}

impl Dissection {
    /// Dissects `frame` for a tree that is `width` columns wide.
    pub fn new(frame: &FrameRow<'_>, width: u16) -> Self {
        let mut dissection = Self { width, ..Self::default() };
        let has_framing = dissection.add_frame_header(frame);
        dissection.add_payload(frame);
        let sections_offset = dissection.append_bytes(&frame.sections);
        for field in Sections::iter_fields(frame.sections.bytes) {
            dissection.add_field(0, field, frame.sections.bytes, sections_offset);
        }
        if let Some(body) = &frame.body {
            dissection.add_body(body);
        }
        let is_complete = dissection.bytes.len() == HEADER_LENGTH + frame.size as usize;
        if has_framing && is_complete {
            dissection.add_framing_field("end", format!("{FRAME_END:#x}"), &[FRAME_END]);
        }
        dissection.notice = match frame.header.kind {
            RowKind::TcpFin | RowKind::TransportEvent => "This row is not a frame.",
            RowKind::Malformed => "The bytes of a malformed frame are not shown, since they could hold a credential.",
            _ if frame.body.is_some_and(|body| body.is_redacted()) => {
                "The body's bytes are not shown, since they may hold a credential."
            }
            _ if has_framing && !is_complete => "Only the start is kept.",
            _ => "",
        };
        dissection
    }

    /// Returns the index of the innermost node that contains the byte at `offset`.
    pub fn find_node_at(&self, offset: usize) -> Option<usize> {
        let containing_nodes = self.nodes.iter().enumerate().filter(|(_, node)| node.range.contains(&offset));
        containing_nodes.min_by_key(|(_, node)| node.range.len()).map(|(index, _)| index)
    }

    /// Adds the header of a well-formed 0-9-1 frame, which the history does not store because it follows from the
    /// type, channel and size. Returns whether `frame` has such a header.
    fn add_frame_header(&mut self, frame: &FrameRow<'_>) -> bool {
        if !frame.is_v10
            && frame.header.kind != RowKind::Malformed
            && let Some(frame_type) = frame.frame_type
            && let Some(type_code) = get_type_code(frame_type)
        {
            self.add_framing_field("type", frame_type.get_name(), &[type_code]);
            self.add_framing_field("channel", frame.header.channel, &frame.header.channel.to_be_bytes());
            self.add_framing_field("size", frame.size, &frame.size.to_be_bytes());
            return true;
        }
        false
    }

    fn add_payload(&mut self, frame: &FrameRow<'_>) {
        let header = &frame.header;
        let payload = frame.payload.bytes;
        let offset = self.append_bytes(&frame.payload);
        let payload_range = offset..offset + payload.len();
        match header.kind {
            RowKind::Method | RowKind::Amqp08Method => {
                self.add_node(0, "method", header.name, offset_range(METHOD_ID_RANGE, offset));
            }
            RowKind::Performative => self.add_node(0, "performative", header.name, payload_range),
            RowKind::Header => {
                let size_bytes = payload.get(BODY_SIZE_RANGE).and_then(|bytes| bytes.try_into().ok());
                let body_size = size_bytes.map_or(0, u64::from_be_bytes);
                self.add_node(0, "body_size", body_size, offset_range(BODY_SIZE_RANGE, offset));
            }
            RowKind::ProtocolHeader => self.add_node(0, "protocol", header.description, payload_range),
            RowKind::Malformed | RowKind::TcpFin | RowKind::TransportEvent => {
                let label = build_span(format!("{} ", header.name), ACCENT);
                self.add_lines("", paint::wrap_text(label, header.description, WARNING, self.width), 0..0);
            }
            RowKind::Body | RowKind::Heartbeat => {}
        }
        frame.decode(|decoded_frame| {
            for field in decoded_frame.iter_fields() {
                self.add_field(0, field, payload, offset);
            }
        });
    }

    fn add_body(&mut self, body: &BodyRecord<'_>) {
        let range = self.append_plain_bytes(body.bytes);
        let (format_name, mut lines) = format_body(body, self.width.saturating_sub(INDENT.len() as u16));
        for line in &mut lines {
            line.spans.insert(0, build_span(INDENT, PLAIN));
        }
        self.add_node(0, "body", format_name, range.clone());
        self.add_lines("", lines, range);
    }

    fn add_framing_field(&mut self, name: &str, value: impl Display, bytes: &[u8]) {
        let range = self.append_plain_bytes(bytes);
        self.add_node(0, name, value, range);
    }

    /// Adds `field` and its children. It borrows from `source`, which starts at `source_offset` in the dump.
    fn add_field(&mut self, depth: usize, field: Field<'_>, source: &[u8], source_offset: usize) {
        let range = find_subslice_range(source, field.raw).map_or(0..0, |range| offset_range(range, source_offset));
        let name = &SanitizedText(if field.name.is_empty() { b"-" } else { field.name }).to_string();
        match field.value {
            Value::Map(children) | Value::List(children) if !children.is_empty() => {
                self.add_node(depth, name, "", range);
                for child in children {
                    if self.nodes.len() >= MAX_NODES {
                        self.add_node(depth + 1, "and more", "", 0..0);
                        break;
                    }
                    self.add_field(depth + 1, child, source, source_offset);
                }
            }
            Value::Text(bytes) | Value::Bytes(bytes) if bytes.len() > MAX_VALUE_LENGTH => {
                self.add_node(depth, name, format!("{}, too long to show", HumanBytes(bytes.len() as u64)), range);
            }
            value => self.add_node(depth, name, value, range),
        }
    }

    fn add_node(&mut self, depth: usize, name: &str, value: impl Display, range: Range<usize>) {
        let label = format!("{}{name} ", INDENT.repeat(depth));
        let lines = paint::wrap_text(build_span(format!("{label:<14}"), ACCENT), &value.to_string(), PLAIN, self.width);
        self.add_lines(name, lines, range);
    }

    fn add_lines(&mut self, name: &str, lines: Vec<Line<'static>>, range: Range<usize>) {
        self.nodes.extend(lines.into_iter().map(|line| FieldNode { name: name.into(), line, range: range.clone() }));
    }

    /// Returns the range of `bytes` in the dump.
    fn append_plain_bytes(&mut self, bytes: &[u8]) -> Range<usize> {
        let offset = self.bytes.len();
        self.bytes.extend(bytes.iter().copied().map(Some));
        offset..self.bytes.len()
    }

    /// Returns the offset of `redacted` in the dump.
    fn append_bytes(&mut self, redacted: &RedactedBytes<'_>) -> usize {
        let offset = self.append_plain_bytes(redacted.bytes).start;
        for range in &redacted.redacted_ranges {
            self.bytes.get_mut(offset_range(range.clone(), offset)).unwrap_or_default().fill(None);
        }
        offset
    }
}
