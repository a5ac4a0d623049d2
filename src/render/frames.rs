//! Implements the output of `frames`: one line of text or JSON for each frame.

use std::fmt::{self, Display, Write as _};
use std::io::{self, Write};

use anstyle::AnsiColor;

use super::json::JsonObjectWriter;
use super::line_writer::LineWriter;
use super::text_style::TextStyle;
use super::wall_clock::TIME_OF_DAY_OFFSET;
use crate::base::{PacketRef, Side, Timestamp};
use crate::body::{BodyExcerpt, DecodedBody};
use crate::filter::Filter;
use crate::model::{EventMask, Model};
use crate::pipeline::{FrameEvent, Observer};
use crate::report::InputNames;
use crate::wire::v10::Sections;
use crate::wire::{Frame, FrameContent, FrameType, Value};

/// The width of the frame name column of the text output, including at least one space after the name.
const NAME_COLUMN_WIDTH: usize = 20;
/// The number of digits that the whole seconds of a time offset are padded to.
const OFFSET_SECONDS_WIDTH: usize = 3;
/// Padding is sliced from this string, which is faster than a width specifier.
const SPACES: &str = "                    ";

/// One line of `frames --json`.
#[derive(schemars::JsonSchema)]
pub struct FrameLine<'a> {
    /// The number of the packet that completes the frame.
    packet: u64,
    /// The name of the capture file. It is present only if the input has several files.
    file: Option<&'a str>,
    time: &'a str,
    connection: u64,
    #[schemars(rename = "from")]
    sender: Side,
    channel: u16,
    #[schemars(rename = "type")]
    frame_type: FrameType,
    /// The name of the method or performative. It is present only in method frames.
    method: Option<&'static str>,
    /// The size of the frame's payload in bytes.
    size: u32,
    /// The fields of a method, or the `body_size` and the properties of a content header.
    #[schemars(rename = "fields", with = "serde_json::Map<String, serde_json::Value>")]
    frame: &'a Frame<'a>,
    /// All sections except the body of the AMQP 1.0 message that this transfer completes.
    #[schemars(with = "Option<serde_json::Map<String, serde_json::Value>>")]
    sections: Option<Value<'a>>,
    /// The decoded body. It is present only with `--bodies`.
    body: Option<DecodedBody>,
    /// The decoding error. It is present only if the payload is malformed.
    malformed: Option<String>,
}

impl<'a> FrameLine<'a> {
    /// Creates a line without sections or body. `time` is the formatted timestamp of `frame`.
    #[inline]
    pub fn new(frame: &'a Frame<'a>, connection_id: u64, time: &'a str, input_names: &'a InputNames) -> Self {
        let malformed = match frame.content {
            FrameContent::Malformed(error) => Some(error.to_string()),
            _ => None,
        };
        Self {
            packet: frame.packet_ref.packet_id.get_number(),
            file: input_names.get_file_name(frame.packet_ref.packet_id),
            time,
            connection: connection_id,
            sender: frame.sender,
            channel: frame.channel,
            frame_type: frame.get_frame_type(),
            method: frame.get_method_name(),
            size: frame.size,
            frame,
            sections: None,
            body: None,
            malformed,
        }
    }

    /// Appends the line to `output` as a JSON object, omitting absent values.
    ///
    /// A derived `Serialize` would spend most of its time escaping keys and names that are known to need no escaping.
    #[inline]
    pub fn write_json(&self, output: &mut Vec<u8>) -> io::Result<()> {
        let mut object = JsonObjectWriter::new(output);
        object.write_number("packet", self.packet);
        if let Some(file) = self.file {
            object.write_value("file", &file)?;
        }
        object.write_plain_string("time", self.time);
        object.write_number("connection", self.connection);
        object.write_plain_string("from", self.sender.get_name());
        object.write_number("channel", self.channel.into());
        object.write_plain_string("type", self.frame_type.get_name());
        if let Some(method) = self.method {
            object.write_plain_string("method", method);
        }
        object.write_number("size", self.size.into());

        let mut fields = object.begin_object("fields");
        match self.frame.content {
            FrameContent::Header(header) => fields.write_number("body_size", header.body_size),
            FrameContent::ProtocolHeader(protocol) => fields.write_value("protocol", &protocol)?,
            _ => {}
        }
        for field in self.frame.iter_fields() {
            fields.write_field(field)?;
        }
        fields.end_object();

        if let Some(sections) = &self.sections {
            object.write_value("sections", sections)?;
        }
        if let Some(body) = &self.body {
            object.write_value("body", body)?;
        }
        if let Some(error) = &self.malformed {
            object.write_value("malformed", error)?;
        }
        object.end_object();
        Ok(())
    }
}

/// Formats the fields of `frame` as `name=value` pairs on one line. Most fields with a blank value are omitted.
pub fn format_frame_summary<'a>(frame: &'a Frame<'a>) -> impl Display + 'a {
    fmt::from_fn(move |f| {
        match frame.content {
            FrameContent::ProtocolHeader(protocol) => protocol.fmt(f)?,
            FrameContent::Header(header) => write!(f, "body_size={}", header.body_size)?,
            FrameContent::Body(body) if body.missing_length > 0 => {
                write!(f, "size={} missing={}", body.size, body.missing_length)?;
            }
            FrameContent::Body(body) => write!(f, "size={}", body.size)?,
            FrameContent::Malformed(error) => write!(f, "MALFORMED: {error}")?,
            _ => {}
        }
        let mut needs_separator = !matches!(frame.content, FrameContent::Method(_) | FrameContent::Performative(_));
        for field in frame.iter_fields().filter(|field| !field.value.is_blank() || is_zero_significant(field.name)) {
            if needs_separator {
                f.write_str(" ")?;
            }
            needs_separator = true;
            // The name comes from the specification, so it needs no sanitizing.
            f.write_str(str::from_utf8(field.name).unwrap_or_default())?;
            f.write_str("=")?;
            field.value.fmt(f)?;
        }
        Ok(())
    })
}

/// Returns whether zero is a meaningful value of the field `name`, as opposed to an unset default.
#[inline]
fn is_zero_significant(name: &[u8]) -> bool {
    matches!(
        name,
        b"delivery_tag"
            | b"heartbeat"
            | b"prefetch_count"
            | b"delivery_id"
            | b"first"
            | b"link_credit"
            | b"message_count"
    )
}

/// The packet and connection that a cached line prefix was formatted for.
#[derive(Clone, Copy, PartialEq)]
struct PrefixKey {
    packet_ref: PacketRef,
    connection_id: u64,
}

/// An [`Observer`] that prints every frame that matches its filter.
pub struct FramePrinter {
    pub writer: LineWriter,
    input_names: InputNames,
    style: TextStyle,
    filter: Filter,
    includes_bodies: bool,
    /// The text columns before the channel, which all frames of a packet share.
    prefix: String,
    prefix_key: Option<PrefixKey>,
    /// The displayed timestamp of the packet of `prefix_key`.
    timestamp: String,
}

impl FramePrinter {
    pub fn new(
        writer: LineWriter,
        input_names: InputNames,
        style: TextStyle,
        filter: Filter,
        includes_bodies: bool,
    ) -> Self {
        Self {
            writer,
            input_names,
            style,
            filter,
            includes_bodies,
            prefix: String::new(),
            prefix_key: None,
            timestamp: String::new(),
        }
    }

    /// Formats `timestamp` and `prefix` for `key`. Time offsets are relative to `start_time`.
    fn update_prefix(&mut self, key: PrefixKey, start_time: Timestamp) {
        let previous_key = self.prefix_key.replace(key);
        let PrefixKey { packet_ref, connection_id } = key;
        packet_ref.time.update_text(&mut self.timestamp, previous_key.map(|key| key.packet_ref.time));
        if self.writer.is_json() {
            return;
        }
        let location = self.input_names.locate_packet(packet_ref.packet_id);
        let offset = packet_ref.time.duration_since(start_time);
        let digit_count = offset.as_secs().max(1).ilog10() as usize + 1;
        let padding = &SPACES[..OFFSET_SECONDS_WIDTH.saturating_sub(digit_count)];
        let time_of_day = &self.timestamp[TIME_OF_DAY_OFFSET..];
        let columns =
            format_args!("{location:>7} {time_of_day} {padding}+{}.{:06}", offset.as_secs(), offset.subsec_micros());
        self.prefix.clear();
        _ = write!(self.prefix, "{}  conn {connection_id:<2} ch ", self.style.apply_dim(columns));
    }

    #[inline]
    fn print_text_line(&mut self, frame: &Frame<'_>, sections: Option<Value<'_>>, body: Option<DecodedBody>) {
        let color = match frame.sender {
            Side::Client => AnsiColor::Green,
            Side::Broker => AnsiColor::Blue,
        };
        let name = frame.get_name();
        let padding = &SPACES[..NAME_COLUMN_WIDTH.saturating_sub(name.len()).max(1)];
        self.writer.write_line(|line| {
            line.extend_from_slice(self.prefix.as_bytes());
            write!(
                line,
                "{:<2} {} {}{padding}{}",
                frame.channel,
                frame.sender.get_arrow(),
                self.style.apply_style(color.on_default(), name),
                format_frame_summary(frame)
            )?;
            if let Some(sections) = sections.filter(|sections| !sections.is_blank()) {
                write!(line, " {sections}")?;
            }
            if let Some(body) = body {
                write!(line, " {body}")?;
            }
            let trailing_space_count = line.iter().rev().take_while(|&&byte| byte == b' ').count();
            line.truncate(line.len() - trailing_space_count);
            Ok(())
        });
    }
}

impl Observer for FramePrinter {
    fn get_event_mask(&self) -> EventMask {
        EventMask::ALL_FRAMES
    }

    /// A filter matches a settlement or a confirm by its message.
    fn needs_traces(&self) -> bool {
        !self.filter.is_empty()
    }

    fn on_frame(&mut self, model: &Model, event: &FrameEvent<'_>) {
        if !self.filter.matches_frame_event(model, event) {
            return;
        }
        let frame = event.frame;
        let connection_id = model.connections[event.connection].sequential_id;
        let prefix_key = PrefixKey { packet_ref: frame.packet_ref, connection_id };
        if self.prefix_key != Some(prefix_key) {
            self.update_prefix(prefix_key, model.start_time);
        }
        let excerpt = if self.includes_bodies { BodyExcerpt::from_frame(model, event) } else { None };
        let body = excerpt.map(|excerpt| excerpt.decode_content());
        let sections = event.message.map(|message| Value::Map(Sections::iter_fields(message.sections.encoded)));
        if self.writer.is_json() {
            let entry = FrameLine {
                sections,
                body,
                ..FrameLine::new(frame, connection_id, &self.timestamp, &self.input_names)
            };
            self.writer.write_line(|line| entry.write_json(line));
        } else {
            self.print_text_line(frame, sections, body);
        }
    }
}
