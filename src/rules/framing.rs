//! Reports frames that violate the protocol.
//!
//! Packet loss can produce the same symptoms, so a violation is reported only if the stream has no gap or if the peer
//! closes the connection for it.

use std::time::Duration;

use foldhash::HashMap;

use super::engine::{
    ConnectionContext, Decision, Occurrence, OccurrenceHandle, Rule, RuleContext, RuleGroup, declare_rules,
};
use crate::base::text::{HumanCount, SanitizedText};
use crate::base::{PacketRef, Side};
use crate::model::{CloseCause, CloseFrame, Connection, ConnectionId, EventKind, ProtocolViolation};
use crate::wire::{FrameSummary, FrameType, FramingError, Items, v091};

declare_rules! {
    BAD_FRAME_END = "bad-frame-end", Error, Core {
        when: "A frame does not end with 0xCE where its size says, in a stream with no gap.",
        why: "The bytes of two frames got mixed, or a size was computed wrongly. Nearly always, two threads or two \
              forked processes write to one socket. The peer closes the connection.",
        fix: "give each thread and each process its own connection, or make all writes from one thread",
    }
    FRAME_TOO_LARGE = "frame-too-large", Error, Core {
        when: "A frame is over the agreed `frame_max`, or in AMQP 1.0 over the size that the receiver announced.",
        why: "Only bodies are split into several frames. A message's headers must fit in one, so a stack trace or a \
              long history in a header closes the connection, again each time that the message is sent.",
        fix: "keep headers small and move large values into the body, or raise frame_max on both sides",
    }
    INTERLEAVED_CONTENT = "interleaved-content", Error, Core {
        when: "Method, header and body frames are out of sequence on a channel.",
        why: "A message is several frames, and nothing else may come between them on that channel. Two threads that \
              publish on one channel break this, and the broker closes the connection.",
        fix: "give each thread its own channel, or hold a lock around each publish",
    }
    CHANNEL_NOT_OPEN = "channel-not-open", Error, Core {
        when: "A frame comes on a channel that is closed, or `channel.open` on one that is open.",
        why: "The broker closes the whole connection. Usually a channel was closed by an earlier error or by another \
              thread, and the program kept its reference.",
        fix: "stop using a channel once it has closed, and open a new one; do not share channels between threads",
    }
    MALFORMED_FRAME = "malformed-frame", Error, Core {
        when: "A frame's payload does not parse.",
        why: "The sender's encoder is at fault: often a string over 255 bytes where a short one belongs, or a header \
              value of a type that the library writes wrongly. The peer closes the connection.",
        fix: "look at the value that was passed for that field, and upgrade the client library",
    }
}

/// A peer that sends a frame other than a heartbeat this long after a violation has accepted it.
const GRACE_PERIOD: Duration = Duration::from_secs(5);

/// The first violation on a connection. Later ones are its consequences and are not reported.
struct FramingViolation {
    rule: &'static Rule,
    sender: Side,
    packet_ref: PacketRef,
    occurrence: Occurrence,
    /// This is `None` while a gap in the capture can explain the violation.
    handle: Option<OccurrenceHandle>,
}

impl FramingViolation {
    /// Returns whether the peer on `connection` has continued normally after the violation.
    fn is_accepted(&self, connection: &Connection) -> bool {
        let is_closed_normally = connection.has_close_ok
            && connection.close.as_ref().is_some_and(|close| !close.is_error() && close.sender == self.sender);
        let has_later_frame = connection.stats[self.sender.get_peer()].last_frame.is_some_and(|(packet_ref, kind)| {
            packet_ref.duration_since(self.packet_ref) > GRACE_PERIOD && kind.get_frame_type() != FrameType::Heartbeat
        });
        is_closed_normally || has_later_frame
    }

    /// Resolves the provisional occurrence of a violation that the peer has accepted.
    fn resolve_as_accepted<MaybeConnection>(&self, context: &mut RuleContext<MaybeConnection>) {
        let Some(handle) = self.handle else { return };
        // RabbitMQ does send content headers over the limit. Other clients can fail on them even if this one did not.
        if self.sender == Side::Broker && *self.rule == FRAME_TOO_LARGE {
            context.finalize_occurrence(handle);
        } else {
            context.withdraw_occurrence(handle, "the peer accepted the frame and continued");
        }
    }

    /// Returns whether `close` is the peer's response to the violation. `reported_rule` is the rule that `close` names.
    fn is_cause_of(&self, close: &CloseFrame, reported_rule: Option<&Rule>) -> bool {
        let is_forced = matches!(
            close.get_cause(),
            CloseCause::Shutdown | CloseCause::ClosedByOperator | CloseCause::CredentialExpired
        );
        let is_proven_and_plausible = self.handle.is_some() && !is_forced;
        self.sender != close.sender && (reported_rule == Some(self.rule) || is_proven_and_plausible)
    }
}

/// The state of the rules about invalid frames.
#[derive(Default)]
pub struct FramingRules {
    violations: HashMap<ConnectionId, FramingViolation>,
}

impl RuleGroup for FramingRules {
    #[inline]
    fn handle_event(&mut self, context: &mut RuleContext, kind: &EventKind) {
        if let EventKind::Tick = kind {
            self.remove_accepted_violations(context);
        }
    }

    fn handle_connection_event(&mut self, context: &mut ConnectionContext, kind: &EventKind) {
        match *kind {
            EventKind::FramingError { sender, error, is_certain } => {
                self.handle_framing_error(context, sender, error, is_certain);
            }
            EventKind::OversizedHeader { frame, headers } => self.add_largest_header(context, frame, headers),
            EventKind::ProtocolViolation { frame, violation } => {
                self.handle_protocol_violation(context, frame, violation)
            }
            EventKind::ConnectionClosing(close) if close.is_error() => self.handle_error_close(context, close),
            EventKind::ConnectionEnded if !self.violations.is_empty() => self.handle_connection_end(context),
            EventKind::ConnectionFinalized => self.finalize_connection(context),
            _ => {}
        }
    }
}

impl FramingRules {
    /// Returns whether a new violation of `rule` should be recorded. If it is a consequence of an earlier one, or
    /// follows the close of the connection, this logs that.
    fn check_first_violation(&self, context: &mut ConnectionContext, rule: &'static Rule) -> bool {
        if context.connection.close.is_some() {
            context.log_decision(rule, Decision::Exempted, "the connection is already closing");
            return false;
        }
        if self.violations.get(&context.connection_id).is_some_and(|violation| violation.handle.is_some()) {
            context.log_decision(rule, Decision::Replaced, "an earlier invalid frame on the connection is reported");
            return false;
        }
        true
    }

    /// Stores a violation by `sender`, and opens an occurrence if `is_certain` rules out a gap as the cause.
    fn record_violation(
        &mut self,
        context: &mut ConnectionContext,
        rule: &'static Rule,
        sender: Side,
        occurrence: Occurrence,
        is_certain: bool,
    ) {
        let occurrence = address_fix_to_sender(occurrence, rule, sender).with_cost(match sender {
            Side::Client => "the broker closes the connection",
            Side::Broker => "most clients drop the connection",
        });
        let handle = if is_certain {
            Some(context.open_occurrence(rule, sender, occurrence.clone()))
        } else {
            let reason = "a gap or a midstream start can explain the frame, and the peer has not refused it";
            context.log_decision(rule, Decision::Withheld, reason);
            // The earlier violation is the more likely cause of a close that is still to come.
            let earlier = self.violations.get(&context.connection_id);
            if earlier.is_some_and(|earlier| context.packet_ref.duration_since(earlier.packet_ref) < GRACE_PERIOD) {
                return;
            }
            None
        };
        let violation = FramingViolation { rule, sender, packet_ref: context.packet_ref, occurrence, handle };
        self.violations.insert(context.connection_id, violation);
    }

    fn handle_framing_error(
        &mut self,
        context: &mut ConnectionContext,
        sender: Side,
        error: FramingError,
        is_certain: bool,
    ) {
        let (rule, header, predicate, detail) = match error {
            FramingError::InvalidFrameEnd { header, found } => {
                let detail = format!("ends with {found:#04x} and not with 0xce");
                (&BAD_FRAME_END, header, "does not end where its size says".into(), detail)
            }
            FramingError::Oversized(header) => {
                let size = HumanCount(header.size.into());
                let frame_max = HumanCount(context.connection.parameters.frame_max[sender].unwrap_or(0).into());
                (
                    &FRAME_TOO_LARGE,
                    header,
                    format!("has {size} bytes, but the limit is {frame_max}"),
                    "over the limit".into(),
                )
            }
            FramingError::UnknownType(header) => {
                (&MALFORMED_FRAME, header, "is of an unknown type".into(), format!("type {}", header.type_code))
            }
            FramingError::InvalidDataOffset(header) => {
                (&MALFORMED_FRAME, header, "has an impossible data offset".into(), "bad offset".into())
            }
            FramingError::Limit(_) => return,
        };
        if !self.check_first_violation(context, rule) {
            return;
        }

        // The type codes of AMQP 1.0 have other meanings, so its frames are not named by type.
        let frame_type = v091::parse_frame_type(header.type_code).filter(|_| !context.connection.is_v10());
        let label = frame_type.map_or("frame", FrameType::get_name);
        let message = match frame_type {
            Some(_) => format!("a {label} frame from the {sender} {predicate}"),
            None => format!("a frame from the {sender} {predicate}"),
        };
        let detail = format!("{} bytes, {detail}", HumanCount(header.size.into()));
        let evidence = context.create_current_packet_evidence(sender, label, detail).with_channel(header.channel);
        let mut occurrence =
            context.create_occurrence(message).with_channel(Some(header.channel)).with_evidence([evidence]);
        if *rule == FRAME_TOO_LARGE && frame_type != Some(FrameType::Header) {
            occurrence = occurrence.with_fix(
                "the sender must split bodies at the agreed frame size; upgrade the library, and write from one \
                 thread only",
            );
        }
        self.record_violation(context, rule, sender, occurrence, is_certain);
    }

    /// Adds the largest of `headers` to the `frame-too-large` occurrence for the content header `frame`.
    fn add_largest_header(&mut self, context: &mut ConnectionContext, frame: FrameSummary, headers: Items) {
        let Some(violation) = self.violations.get_mut(&context.connection_id) else { return };
        let occurrence = &mut violation.occurrence;
        // With more evidence than the frame itself, the occurrence already names the header of an earlier frame.
        if *violation.rule != FRAME_TOO_LARGE || occurrence.evidence.len() != 1 {
            return;
        }
        let Some(largest) = headers.max_by_key(|header| header.raw.len()) else { return };
        let name = SanitizedText(largest.name);
        let detail = format!("\"{name}\" alone has {} bytes", HumanCount(largest.raw.len() as u64));
        occurrence.message += &format!("; its largest header is \"{name}\"");
        occurrence
            .evidence
            .push(context.create_current_packet_evidence(frame.sender, "header", detail).with_channel(frame.channel));
        if let Some(handle) = violation.handle {
            context.revise_occurrence(handle, |_| occurrence.clone());
        }
    }

    fn handle_protocol_violation(
        &mut self,
        context: &mut ConnectionContext,
        frame: FrameSummary,
        violation: ProtocolViolation,
    ) {
        let rule = match violation {
            ProtocolViolation::Malformed { .. } => &MALFORMED_FRAME,
            ProtocolViolation::InterruptedContent { .. }
            | ProtocolViolation::ExcessBody { .. }
            | ProtocolViolation::UnexpectedContent => &INTERLEAVED_CONTENT,
            ProtocolViolation::ChannelNotOpen(_) | ProtocolViolation::ChannelAlreadyOpen(_) => &CHANNEL_NOT_OPEN,
        };
        if !self.check_first_violation(context, rule) {
            return;
        }
        let connection = context.connection;
        // The state of a channel depends on the frames of both sides.
        let is_certain = connection.is_gap_free_from_start(frame.sender)
            && (*rule != CHANNEL_NOT_OPEN || connection.is_gap_free_since(connection.peers.first_packet));
        let occurrence = describe_protocol_violation(context, frame, violation);
        self.record_violation(context, rule, frame.sender, occurrence, is_certain);
    }

    /// Raises a confirmed finding if `close` responds to the recorded violation, or names a framing error itself.
    fn handle_error_close(&mut self, context: &mut ConnectionContext, close: &CloseFrame) {
        let reported_rule = match close.get_cause() {
            CloseCause::FrameTooLarge => Some(&FRAME_TOO_LARGE),
            CloseCause::BadFrameEnd => Some(&BAD_FRAME_END),
            CloseCause::Undecodable => Some(&MALFORMED_FRAME),
            CloseCause::UnexpectedFrame => Some(&INTERLEAVED_CONTENT),
            CloseCause::ChannelNotOpen => Some(&CHANNEL_NOT_OPEN),
            _ => None,
        };
        let violation = self.violations.get(&context.connection_id);
        let (rule, occurrence) = if violation.is_some_and(|violation| violation.is_cause_of(close, reported_rule))
            && let Some(violation) = self.violations.remove(&context.connection_id)
        {
            if let Some(handle) = violation.handle {
                context.replace_occurrence(handle, "the peer closed the connection, so a confirmed finding is raised");
            }
            (violation.rule, violation.occurrence)
        } else if let Some(rule) = reported_rule {
            let message = format!("the {} refused a frame: {close}", close.sender);
            let occurrence =
                context.create_occurrence(message).with_evidence(context.create_close_and_cause_evidence(close));
            (rule, address_fix_to_sender(occurrence, rule, close.sender.get_peer()))
        } else {
            return;
        };
        let cost = context.describe_disconnect_cost(&format!("the {} closed the connection", close.sender));
        let occurrence =
            occurrence.with_evidence([context.create_close_evidence(close)]).mark_confirmed().with_cost(cost);
        context.mark_disconnect_explained();
        context.raise_finding(rule, close.sender.get_peer(), occurrence);
    }

    /// Attributes a TCP close to the recorded violation. Most clients, and a broker before the login, respond to an
    /// invalid frame without a close frame.
    fn handle_connection_end(&mut self, context: &mut ConnectionContext) {
        if let Some(violation) = self.violations.get(&context.connection_id)
            && let Some(handle) = violation.handle
            && let Some(tcp_close) = context.connection.tcp_close
            && context.connection.close.is_none()
        {
            let evidence = context.create_tcp_close_evidence(tcp_close, "with no close frame");
            let cost = context.describe_disconnect_cost("the connection was lost");
            context
                .revise_occurrence(handle, |_| violation.occurrence.clone().with_evidence([evidence]).with_cost(cost));
            context.mark_disconnect_explained();
        }
    }

    fn remove_accepted_violations(&mut self, context: &mut RuleContext) {
        self.violations.retain(|&connection_id, violation| {
            let Some(connection) = context.model.connections.get(connection_id) else { return false };
            let is_accepted = violation.is_accepted(connection);
            if is_accepted {
                violation.resolve_as_accepted(context);
            }
            !is_accepted
        });
    }

    fn finalize_connection(&mut self, context: &mut ConnectionContext) {
        let Some(violation) = self.violations.remove(&context.connection_id) else { return };
        if violation.is_accepted(context.connection) {
            violation.resolve_as_accepted(context);
        } else if let Some(handle) = violation.handle {
            context.finalize_occurrence(handle);
        }
    }
}

/// Replaces the advice of `rule`, which addresses the client's code, if `sender` of the invalid frame is the broker.
fn address_fix_to_sender(occurrence: Occurrence, rule: &Rule, sender: Side) -> Occurrence {
    // The broker forwards an oversized header as it was published, so the default advice applies to that.
    let is_forwarded_header = *rule == FRAME_TOO_LARGE && occurrence.fix.is_none();
    if sender == Side::Client || is_forwarded_header {
        return occurrence;
    }
    occurrence
        .with_fix("the frame came from the broker's side: look at the broker, and at any proxy that rewrites bytes")
}

/// Describes `frame`, which commits `violation`, and cites the earlier frame with which it conflicts.
fn describe_protocol_violation(
    context: &ConnectionContext,
    frame: FrameSummary,
    violation: ProtocolViolation,
) -> Occurrence {
    let FrameSummary { sender, channel, .. } = frame;
    let name = frame.kind.get_name();
    let create_channel_evidence = |packet_ref, label, detail: &str| {
        context.create_packet_evidence(packet_ref, sender, label, detail).with_channel(channel)
    };
    let create_violation_evidence = |detail: &str| [create_channel_evidence(context.packet_ref, name, detail)];
    let occurrence = match violation {
        ProtocolViolation::Malformed { malformed, size } => context
            .create_occurrence(format!("the {sender}'s {name} frame does not parse: {malformed}"))
            .with_evidence(create_violation_evidence(&format!("{size} bytes"))),
        ProtocolViolation::InterruptedContent { first_frame, method, expected } => context
            .create_occurrence(format!("{name} came in the middle of a message on channel {channel}"))
            .with_evidence([create_channel_evidence(first_frame, method, "begins a message")])
            .with_evidence(create_violation_evidence(&format!("where a {expected} frame belongs"))),
        ProtocolViolation::ExcessBody { first_frame, declared } => {
            let detail = format!("begins a message of {} bytes", HumanCount(declared));
            context
                .create_occurrence(format!("a body on channel {channel} is longer than its header says"))
                .with_evidence([create_channel_evidence(first_frame, "basic.publish", &detail)])
                .with_evidence(create_violation_evidence("too long"))
        }
        ProtocolViolation::UnexpectedContent => context
            .create_occurrence(format!("a {name} frame on channel {channel} belongs to no message"))
            .with_evidence(create_violation_evidence("unannounced")),
        ProtocolViolation::ChannelNotOpen(previous_id) => {
            let close = context.model.channels.get(previous_id).and_then(|previous| previous.close.as_ref());
            let state = if close.is_some() { "had been closed" } else { "is not open" };
            context
                .create_occurrence(format!("{name} was sent on channel {channel}, which {state}"))
                .with_evidence(close.map(|close| context.create_close_evidence(close).with_channel(channel)))
                .with_evidence(create_violation_evidence("on the closed channel"))
        }
        ProtocolViolation::ChannelAlreadyOpen(existing_id) => {
            let opened = context.model.channels.get(existing_id).and_then(|existing| existing.opened);
            context
                .create_occurrence(format!("channel {channel} was opened while it was open"))
                .with_evidence(opened.map(|packet_ref| create_channel_evidence(packet_ref, "channel.open", "")))
                .with_evidence(create_violation_evidence("again"))
                .with_fix("open a channel number again only after its close-ok; allocate channels from one thread")
        }
    };
    occurrence.with_channel(Some(channel))
}
