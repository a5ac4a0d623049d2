//! Implements the output of `messages`: one line of text or JSON for each message trace.

use std::fmt::{self, Display};
use std::io::Write;

use serde::Serialize;

use super::client_name::format_client_name;
use super::format::format_time_offset;
use super::line_writer::LineWriter;
use super::text_style::TextStyle;
use super::wall_clock::format_time_of_day;
use crate::base::text::{HumanBytes, HumanCount, HumanDuration, SanitizedText};
use crate::base::{Name, Timestamp};
use crate::body::{BodyExcerpt, DecodedBody};
use crate::filter::Filter;
use crate::model::trace::{Fate, Step, StepDetail, StepKind, TracedCopy};
use crate::model::{ChannelRef, ClientKey, EventKind, Message, MessageTrace, Model, ModelEvent, TextField};
use crate::pipeline::Observer;
use crate::report::{InputNames, to_seconds};
use crate::rules::Severity;

/// One line of `messages --json`.
#[derive(Serialize, schemars::JsonSchema)]
pub struct MessageLine<'a> {
    /// The message number. Messages are numbered from 1 in the order in which they first appear.
    message: u64,
    time: Timestamp,
    vhost: Option<&'a Name>,
    #[schemars(with = "String")]
    exchange: SanitizedText<'a>,
    #[schemars(with = "String")]
    routing_key: SanitizedText<'a>,
    /// The size of the body in bytes.
    size: u64,
    fate: Fate,
    deliveries: u64,
    /// Whether identical messages were in flight at the same time, so that a step may belong to another of them.
    ambiguous: bool,
    /// The copy of the message in each queue that has delivered it, or that a known binding routes it to.
    copies: Vec<CopyEntry<'a>>,
    /// This is present, and true, if an earlier line has the same message number and the steps up to that time.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    continued: bool,
    /// The message number of the request that this message replies to.
    #[serde(skip_serializing_if = "Option::is_none")]
    reply_to_message: Option<u64>,
    #[schemars(with = "serde_json::Map<String, serde_json::Value>")]
    properties: MessageProperties<'a>,
    steps: Vec<StepEntry<'a>>,
    /// The number of steps that were dropped from the middle of a trace that exceeded the step limit.
    omitted_steps: u64,
    /// The decoded body. It is present only with `--bodies`.
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<DecodedBody>,
}

impl<'a> MessageLine<'a> {
    pub fn new(model: &'a Model, trace: &'a MessageTrace, input_names: &'a InputNames, includes_body: bool) -> Self {
        let message = &trace.message;
        Self {
            message: trace.sequential_id,
            time: trace.get_first_packet().time,
            vhost: model.brokers.get_vhost_name(trace.vhost_key),
            exchange: SanitizedText(message.get_text(TextField::Exchange)),
            routing_key: SanitizedText(message.get_text(TextField::RoutingKey)),
            size: message.metadata.size_bytes,
            fate: trace.get_fate(),
            deliveries: trace.delivery_count,
            ambiguous: trace.is_ambiguous,
            copies: trace.copies.iter().map(|copy| CopyEntry::new(model, copy)).collect(),
            continued: trace.is_continued,
            reply_to_message: trace.request,
            properties: MessageProperties(message),
            steps: trace.steps.iter().map(|step| StepEntry::new(model, step, input_names)).collect(),
            omitted_steps: trace.omitted_step_count,
            body: includes_body.then(|| BodyExcerpt::from_message(message).decode_content()),
        }
    }
}

/// The copy of a message in one queue.
#[derive(Serialize, schemars::JsonSchema)]
struct CopyEntry<'a> {
    queue: Option<&'a Name>,
    fate: Fate,
    deliveries: u64,
    /// This is present, and true, if the queue was purged or deleted while the copy was requeued.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    dropped: bool,
}

impl<'a> CopyEntry<'a> {
    fn new(model: &'a Model, copy: &TracedCopy) -> Self {
        Self {
            queue: model.topology.get_queue_name(copy.queue),
            fate: copy.get_fate(),
            deliveries: copy.delivery_count,
            dropped: copy.is_dropped,
        }
    }
}

/// One event in the trace of a message.
#[derive(Serialize, schemars::JsonSchema)]
struct StepEntry<'a> {
    step: StepKind,
    packet: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<&'a str>,
    time: Timestamp,
    connection: u64,
    channel: u16,
    #[schemars(with = "String")]
    client: &'a ClientKey,
    #[serde(skip_serializing_if = "Option::is_none")]
    method: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    queue: Option<&'a Name>,
    /// The delivery tag or the confirm sequence number.
    #[serde(skip_serializing_if = "Option::is_none")]
    tag: Option<u64>,
    /// The seconds since the step that this step responds to.
    #[serde(skip_serializing_if = "Option::is_none")]
    elapsed: Option<f64>,
    /// The message number of the reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    reply: Option<u64>,
    /// The exchange that the message was republished to.
    #[serde(skip_serializing_if = "Option::is_none")]
    exchange: Option<&'a Name>,
    /// The routing key that the message was republished with.
    #[serde(skip_serializing_if = "Option::is_none")]
    routing_key: Option<&'a Name>,
    /// The reason why the message was dead-lettered.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a Name>,
}

impl<'a> StepEntry<'a> {
    fn new(model: &'a Model, step: &'a Step, input_names: &'a InputNames) -> Self {
        let mut entry = Self {
            step: step.kind,
            packet: step.packet_ref.packet_id.get_number(),
            file: input_names.get_file_name(step.packet_ref.packet_id),
            time: step.packet_ref.time,
            connection: step.channel_ref.connection_id,
            channel: step.channel_ref.channel,
            client: &model.clients[step.channel_ref.client],
            method: step.get_method_name(),
            queue: model.topology.get_queue_name(step.queue),
            tag: step.get_tag(),
            elapsed: step.elapsed.map(|elapsed| to_seconds(elapsed.to_duration())),
            reply: matches!(step.kind, StepKind::Replied | StepKind::Answered).then_some(step.number),
            exchange: None,
            routing_key: None,
            reason: None,
        };
        match step.detail.as_deref() {
            Some(StepDetail::Route { exchange, routing_key }) => {
                entry.exchange = Some(exchange);
                entry.routing_key = Some(routing_key);
            }
            Some(StepDetail::DeadLetter(x_death)) => {
                entry.queue = entry.queue.or(Some(&x_death.queue));
                entry.reason = Some(&x_death.reason);
            }
            None => {}
        }
        entry
    }
}

/// Serializes the properties of a message as a map, directly from their wire encoding.
struct MessageProperties<'a>(&'a Message);

impl Serialize for MessageProperties<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter_properties().map(|field| (SanitizedText(field.name), field.value)))
    }
}

/// Formats a route as `exchange/routing_key`. For the default exchange, only the key is shown, which names the queue.
pub fn format_route<'a>(exchange: &'a [u8], routing_key: &'a [u8]) -> impl Display + 'a {
    fmt::from_fn(move |f| {
        if exchange.is_empty() {
            SanitizedText(routing_key).fmt(f)
        } else {
            write!(f, "{}/{}", SanitizedText(exchange), SanitizedText(routing_key))
        }
    })
}

/// Formats `step` without its packet number, as in "delivered from orders after 2 ms".
pub fn describe_step<'a>(model: &'a Model, step: &'a Step) -> impl Display + 'a {
    describe_step_with(model, step, "")
}

/// Formats the client of `step`, as in " by worker (connection 2)", unless the client step before it has the same
/// channel or the step is the broker's response.
fn format_step_client<'a>(model: &'a Model, step: &'a Step, earlier_steps: &'a [Step]) -> impl Display + 'a {
    let has_client = |step: &&Step| step.kind.is_delivery() || step.kind.is_sent_by_client();
    let get_channel = |step: &Step| (step.channel_ref.connection_id, step.channel_ref.channel);
    let is_evident = earlier_steps.iter().rfind(has_client).map(get_channel) == Some(get_channel(step));
    fmt::from_fn(move |f| {
        let preposition = match step.kind {
            kind if kind.is_delivery() => "to",
            kind if kind.is_sent_by_client() && !is_evident => "by",
            _ => return Ok(()),
        };
        let ChannelRef { connection_id, .. } = step.channel_ref;
        write!(f, " {preposition} {} (connection {connection_id})", format_client_name(model, step.channel_ref))
    })
}

/// Like [`describe_step`], with `client` before the elapsed time.
fn describe_step_with<'a>(model: &'a Model, step: &'a Step, client: impl Display + 'a) -> impl Display + 'a {
    fmt::from_fn(move |f| {
        f.write_str(step.kind.get_name())?;
        match (step.detail.as_deref(), model.topology.get_queue_name(step.queue)) {
            (Some(StepDetail::Route { exchange, routing_key }), _) => {
                write!(f, " to {}", format_route(exchange, routing_key))?;
            }
            (Some(StepDetail::DeadLetter(x_death)), _) => write!(f, " from {} ({})", x_death.queue, x_death.reason)?,
            (None, Some(queue)) if step.kind.is_delivery() => write!(f, " from {queue}")?,
            _ if step.kind == StepKind::Replied => write!(f, " with #{}", step.number)?,
            _ => {}
        }
        client.fmt(f)?;
        if let Some(elapsed) = step.elapsed {
            write!(f, " after {}", HumanDuration(elapsed.to_duration()))?;
        }
        Ok(())
    })
}

/// An [`Observer`] that prints each trace that matches its filter when the trace or the capture ends.
pub struct MessagePrinter {
    pub writer: LineWriter,
    pub input_names: InputNames,
    pub style: TextStyle,
    pub filter: Filter,
    pub includes_bodies: bool,
}

impl MessagePrinter {
    fn print_trace(&mut self, model: &Model, trace: &MessageTrace) {
        if !self.filter.matches_message(model, trace) {
            return;
        }
        if self.writer.is_json() {
            self.writer.write_json_line(&MessageLine::new(model, trace, &self.input_names, self.includes_bodies));
            return;
        }
        let style = self.style;
        self.writer.write_line(|line| {
            write!(line, "{}:", format_trace_heading(model, trace, style))?;
            for (index, step) in trace.steps.iter().enumerate() {
                if index == MessageTrace::STEPS_BEFORE_OMISSION && trace.omitted_step_count > 0 {
                    write!(line, " > {} more steps", HumanCount(trace.omitted_step_count))?;
                }
                let separator = if index == 0 { " " } else { " > " };
                let location = self.input_names.locate_packet(step.packet_ref.packet_id);
                let packet = style.apply_dim(format!("[{location}]"));
                let client = format_step_client(model, step, &trace.steps[..index]);
                write!(line, "{separator}{} {packet}", describe_step_with(model, step, client))?;
            }
            let pending_copies = trace.copies.iter().filter(|copy| copy.is_pending && trace.delivery_count > 0);
            for queue in pending_copies.filter_map(|copy| model.topology.get_queue_name(copy.queue)) {
                write!(line, " > still pending in {queue}")?;
            }
            if self.includes_bodies {
                write!(line, "  {}", BodyExcerpt::from_message(&trace.message).decode_content())?;
            }
            Ok(())
        });
    }
}

impl Observer for MessagePrinter {
    fn needs_traces(&self) -> bool {
        true
    }

    fn on_event(&mut self, model: &Model, event: &ModelEvent<'_>) {
        match event.kind {
            EventKind::TraceEnded(trace) => self.print_trace(model, trace),
            EventKind::CaptureFinished => {
                let mut remaining_traces: Vec<_> = model.traces.iter().collect();
                remaining_traces.sort_unstable_by_key(|trace| trace.sequential_id);
                for trace in remaining_traces {
                    self.print_trace(model, trace);
                }
            }
            _ => {}
        }
    }
}

/// Formats the part of a text line that precedes the steps: number, time, fate, route, size and message id.
fn format_trace_heading<'a>(model: &'a Model, trace: &'a MessageTrace, style: TextStyle) -> impl Display + 'a {
    fmt::from_fn(move |f| {
        let time = trace.get_first_packet().time;
        let offset = format_time_offset(time, model.start_time);
        let time_of_day = format_time_of_day(time);
        write!(f, "{}  ", style.apply_dim(format_args!("#{:<3} {time_of_day} {offset:>9}", trace.sequential_id)))?;
        match trace.get_fate() {
            fate @ (Fate::Acked | Fate::Delivered | Fate::Open) => write!(f, "{:<9}", fate.get_name())?,
            fate => write!(f, "{:<9}", style.apply_severity_color(Severity::Warning, fate.get_name()))?,
        }
        let message = &trace.message;
        let route = format_route(message.get_text(TextField::Exchange), message.get_text(TextField::RoutingKey));
        write!(f, " {}, {}", style.apply_bold(route), HumanBytes(message.metadata.size_bytes))?;
        let message_id = message.get_text(TextField::MessageId);
        if !message_id.is_empty() {
            write!(f, ", id {}", SanitizedText(message_id))?;
        }
        if let Some(request_number) = trace.request {
            write!(f, ", reply to #{request_number}")?;
        }
        if trace.is_continued {
            f.write_str(", continued")?;
        }
        if trace.is_ambiguous {
            f.write_str(", ambiguous among identical messages")?;
        }
        Ok(())
    })
}
