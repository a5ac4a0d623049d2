//! Reports what is missing from the capture, and accumulates it as [`Coverage`].

mod coverage;
mod declarations;
mod flow_table;
mod skipped;

pub use coverage::{Coverage, Deficiency};
use declarations::{
    CAPTURE_GAP, ENCRYPTED, FILE_CUT_SHORT, JOINED_MIDSTREAM, LIMIT_REACHED, NOT_DECODED, ONE_SIDED, SNAPLEN,
};
use flow_table::{FlowTable, TableFull};
use foldhash::{HashMap, HashSet};

use super::engine::{ConnectionContext, Occurrence, OccurrenceHandle, Rule, RuleContext, RuleGroup};
use crate::base::text::format_count;
use crate::base::{Limit, PacketRef, Side};
use crate::capture::SourceEvent;
use crate::model::{ConnectionId, EventKind, TlsInfo};
use crate::stream::GapCause;
use crate::tls::DecryptionError;
use crate::wire::{FramingError, Protocol, SkippedFlow};

pub(super) static RULES: &[&Rule] = declarations::RULES;

/// If a side has sent this many frames and no packet of its peer was captured, not even a TCP ACK, the capture is
/// unidirectional.
const MIN_UNIDIRECTIONAL_FRAMES: u64 = 5;

/// The state of the rules about the capture.
#[derive(Default)]
pub struct CaptureRules {
    pub coverage: Coverage,
    /// The provisional `encrypted` occurrence of each connection. It is withdrawn if a key arrives later.
    encrypted: HashMap<ConnectionId, OccurrenceHandle>,
    /// The connections for which `one-sided` has been raised.
    unidirectional: HashSet<ConnectionId>,
    /// The connections for which `not-decoded` has been raised.
    undecoded: HashSet<ConnectionId>,
    /// The connections with a framing error, and whether the frame boundary was certain at each of their errors.
    framing_errors: HashMap<ConnectionId, bool>,
    flow_table: FlowTable,
    has_reported_finding_limit: bool,
}

impl RuleGroup for CaptureRules {
    #[inline(always)]
    fn handle_event(&mut self, context: &mut RuleContext, kind: &EventKind) {
        match *kind {
            EventKind::Source(event) => self.handle_source_event(context, event),
            EventKind::PacketSkipped(error) => skipped::report_packet(context, &mut self.coverage, error),
            EventKind::FlowSkipped(flow) => self.handle_skipped_flow(context, flow),
            EventKind::LimitReached(limit) => self.report_limit(context, limit),
            EventKind::Tick | EventKind::CaptureFinished
                if context.has_finding_overflow() && !self.has_reported_finding_limit =>
            {
                self.has_reported_finding_limit = true;
                self.report_limit(context, Limit::Findings);
            }
            _ => {}
        }
    }

    fn handle_connection_event(&mut self, context: &mut ConnectionContext, kind: &EventKind) {
        match *kind {
            EventKind::MidstreamStart => {
                self.report_midstream_start(context);
                self.record_broker(context);
            }
            EventKind::ConnectionOpened => self.record_broker(context),
            EventKind::CoordinatorAttached => report_transactions(context),
            EventKind::FramingError { error, is_certain, .. } if !matches!(error, FramingError::Oversized(_)) => {
                *self.framing_errors.entry(context.connection_id).or_insert(true) &= is_certain;
            }
            EventKind::Gap { sender, length, cause } => self.report_gap(context, sender, length, cause),
            EventKind::Unidirectional(captured_side) => self.report_unidirectional(context, captured_side),
            EventKind::TlsChanged => self.check_decryption(context),
            EventKind::ProtocolDetected(side) => self.check_protocol_support(context, side),
            EventKind::ConnectionFinalized => self.finalize_connection(context),
            _ => {}
        }
    }
}

impl CaptureRules {
    #[inline(never)]
    fn handle_skipped_flow(&mut self, context: &mut RuleContext, flow: &SkippedFlow) {
        match self.flow_table.add_flow(flow) {
            Ok(Some(group)) => skipped::report_flows(context, &mut self.coverage, &group),
            Ok(None) => {}
            Err(TableFull) => self.report_limit(context, Limit::Servers),
        }
    }

    /// Records the connection's broker, and reports the earlier skipped flows that went to it.
    fn record_broker(&mut self, context: &mut ConnectionContext) {
        match self.flow_table.add_broker(context.connection.peers.endpoints[Side::Broker]) {
            Ok(groups) => {
                for group in groups {
                    skipped::report_flows(&mut context.create_global_context(), &mut self.coverage, &group);
                }
            }
            Err(TableFull) => self.report_limit(&mut context.create_global_context(), Limit::Servers),
        }
    }

    fn report_midstream_start(&mut self, context: &mut ConnectionContext) {
        self.coverage.midstream_connections += 1;
        context.raise_finding_with(&JOINED_MIDSTREAM, (), |context| {
            let first_frame = Side::BOTH
                .into_iter()
                .find_map(|side| context.create_last_frame_evidence(side, "its first frame in the capture"));
            context
                .create_occurrence("a connection was already open when the capture began")
                .with_evidence(first_frame)
                .with_cost("deliveries and publishes from before are not judged")
        });
    }

    fn report_gap(&mut self, context: &mut ConnectionContext, sender: Side, length: u32, cause: GapCause) {
        let (rule, predicate) = match cause {
            GapCause::Lost => {
                self.coverage.gaps += 1;
                self.coverage.lost_bytes += u64::from(length);
                (&CAPTURE_GAP, "are missing")
            }
            GapCause::SnapLength => {
                self.coverage.truncated_bytes += u64::from(length);
                (&SNAPLEN, "were cut off by the snap length")
            }
        };
        context.raise_finding_with(rule, (), |context| {
            let detail = format!("{} {predicate}", format_count(length, "byte"));
            context
                .create_occurrence(format!("bytes from the {sender} {predicate}"))
                .with_evidence([context.create_current_packet_evidence(sender, "gap", detail)])
                .with_cost("frames are missing, and no verdict rests on their absence")
        });
    }

    fn report_unidirectional(&mut self, context: &mut ConnectionContext, captured_side: Side) {
        if !self.unidirectional.insert(context.connection_id) {
            return;
        }
        self.coverage.one_sided += 1;
        let evidence =
            context.create_current_packet_evidence(captured_side, "TCP ACK", "of bytes that were not captured");
        let occurrence = context
            .create_occurrence(format!("only what the {captured_side} sent is in the capture"))
            .with_evidence([evidence])
            .with_cost("tags, confirms and heartbeats cannot be judged");
        context.raise_finding(&ONE_SIDED, (), occurrence);
    }

    /// Opens or withdraws the connection's `encrypted` occurrence, to match the state of its decryption.
    fn check_decryption(&mut self, context: &mut ConnectionContext) {
        let Some(tls) = &context.connection.tls else { return };
        if let Some((error, packet_ref)) = tls.get_decryption_error() {
            self.encrypted.entry(context.connection_id).or_insert_with(|| {
                self.coverage.encrypted += 1;
                open_encrypted_occurrence(context, tls, error, packet_ref)
            });
        } else if let Some(handle) = self.encrypted.remove(&context.connection_id) {
            self.coverage.encrypted -= 1;
            context.withdraw_occurrence(handle, "a key for the connection became available");
        }
    }

    fn check_protocol_support(&mut self, context: &mut ConnectionContext, side: Side) {
        if let Some((protocol, packet_ref)) = context.connection.stats[side].protocol_header
            && matches!(protocol, Protocol::Amqp010 | Protocol::Stream)
            && self.undecoded.insert(context.connection_id)
        {
            self.coverage.not_decoded += u64::from(protocol.is_amqp());
            self.coverage.stream_connections += u64::from(!protocol.is_amqp());
            let occurrence = context
                .create_occurrence(format!("a connection speaks {protocol}, which is not decoded"))
                .with_evidence([context.create_packet_evidence(packet_ref, side, "data", protocol.to_string())]);
            context.raise_finding(&NOT_DECODED, protocol, occurrence);
        }
    }

    fn finalize_connection(&mut self, context: &mut ConnectionContext) {
        let stats = &context.connection.stats;
        let is_only_captured_side = |&side: &Side| {
            stats[side].frame_count >= MIN_UNIDIRECTIONAL_FRAMES && !stats[side.get_peer()].has_packets()
        };
        if let Some(captured_side) = Side::BOTH.into_iter().find(is_only_captured_side) {
            self.report_unidirectional(context, captured_side);
        }
        if stats.iter().any(|direction| direction.frame_count > 0) {
            self.record_broker(context);
        }
        self.check_undecoded_bytes(context);
        if let Some(handle) = self.encrypted.remove(&context.connection_id) {
            context.finalize_occurrence(handle);
        }
        self.unidirectional.remove(&context.connection_id);
        self.undecoded.remove(&context.connection_id);
    }

    /// Reports a connection of which the decoder discarded bytes, unless a known cause accounts for them.
    fn check_undecoded_bytes(&mut self, context: &mut ConnectionContext) {
        let connection = context.connection;
        let are_errors_certain = self.framing_errors.remove(&context.connection_id);
        // After a certain framing error, the receiver cannot read the remaining bytes either.
        let is_accounted_for = are_errors_certain == Some(true)
            || connection.stats.iter().any(|stats| stats.lost_byte_count > 0)
            || self.encrypted.contains_key(&context.connection_id)
            || self.undecoded.contains(&context.connection_id);
        let [client_header, broker_header] =
            Side::BOTH.map(|side| connection.stats[side].protocol_header.map(|(protocol, _)| protocol));
        let is_version_unsupported =
            client_header == broker_header && matches!(client_header, Some(Protocol::AmqpOther(_)));
        let has_discarded_bytes = are_errors_certain.is_some()
            || is_version_unsupported
            || connection.stats.iter().any(|stats| stats.byte_count > 0 && stats.is_desynchronized());
        if has_discarded_bytes && !is_accounted_for {
            self.coverage.not_decoded += 1;
            let evidence = context.create_current_packet_evidence(Side::Client, "packet", "the connection's last");
            let occurrence = context
                .create_occurrence("a connection has bytes in which no frame was found")
                .with_evidence([evidence])
                .with_cost("whatever they contain is not seen")
                .with_fix(JOINED_MIDSTREAM.fix);
            context.raise_finding(&NOT_DECODED, "bytes", occurrence);
        }
    }

    fn report_limit(&mut self, context: &mut RuleContext, limit: Limit) {
        if limit.affects_coverage() {
            self.coverage.limits_reached.insert(limit.get_description());
        }
        raise_limit_finding(context, limit);
    }

    fn report_early_end(
        &mut self,
        context: &mut RuleContext,
        input_name: &str,
        last_packet: Option<PacketRef>,
        occurrence: Occurrence,
    ) {
        self.coverage.files_cut_short += 1;
        let last_packet = last_packet.map(|packet_ref| {
            context.create_packet_evidence(packet_ref, Side::Client, "packet", "the last that was read")
        });
        let occurrence = occurrence.with_evidence(last_packet).with_cost("whatever followed is not seen");
        context.raise_finding(&FILE_CUT_SHORT, input_name, occurrence);
    }

    fn handle_source_event(&mut self, context: &mut RuleContext, event: &SourceEvent) {
        match event {
            SourceEvent::InputTruncated { input_name, last_packet, reason } => {
                let occurrence = match reason {
                    Some(reason) => context
                        .create_occurrence(format!("{input_name} could not be read to its end: {reason}"))
                        .with_fix(
                            "if it is a copy, copy it again as binary and compare checksums; otherwise capture again",
                        ),
                    None => context.create_occurrence(format!("{input_name} ends inside a packet")).with_fix(
                        "stop the capture with Ctrl-C before copying the file, or write it with `tcpdump -U`",
                    ),
                };
                self.report_early_end(context, input_name, *last_packet, occurrence);
            }
            SourceEvent::InterfaceFailed { interface_name, last_packet, reason } => {
                let occurrence = context
                    .create_occurrence(format!("the capture on interface {interface_name} ended early: {reason}"))
                    .with_fix(
                        "a restarted container or VPN deletes its interface; capture with `-i any`, which outlasts \
                         single interfaces, or choose another from `amqpscope -D`",
                    );
                self.report_early_end(context, interface_name, *last_packet, occurrence);
            }
            SourceEvent::PacketsDropped(count) => {
                self.coverage.dropped_packets += count;
                let occurrence = context
                    .create_occurrence("the kernel dropped packets while capturing")
                    .with_count(*count)
                    .with_cost("frames may be missing");
                context.raise_finding(&CAPTURE_GAP, "dropped", occurrence);
            }
            SourceEvent::WindowStarted(_) | SourceEvent::LimitReached(_) | SourceEvent::KeyLog(_) => {}
        }
    }
}

/// Reports that the connection's figures are not exact, because the model applies each outcome before its commit.
fn report_transactions(context: &mut ConnectionContext) {
    let evidence = context.create_current_packet_evidence(Side::Client, "attach", "to a transaction coordinator");
    let occurrence = context
        .create_occurrence("a connection uses AMQP 1.0 transactions, whose commits and rollbacks are not followed")
        .with_evidence([evidence])
        .with_cost("counts, fates and findings include any work that was rolled back")
        .with_fix("find the rollbacks among the transfers to the coordinator, with `amqpscope frames --bodies`");
    context.raise_finding(&NOT_DECODED, "transactions", occurrence);
}

/// Raises `limit-reached` without changing the coverage.
pub(super) fn raise_limit_finding(context: &mut RuleContext, limit: Limit) {
    let occurrence = context
        .create_occurrence(format!("the limit on {} was reached: {}", limit.get_description(), limit.format_value()))
        .with_evidence([context.create_current_packet_evidence(Side::Client, "packet", "the first past the limit")])
        .with_cost(limit.get_consequence());
    context.raise_finding(&LIMIT_REACHED, limit, occurrence);
}

/// Opens an `encrypted` occurrence for `error`, which was detected in the packet `packet_ref`.
fn open_encrypted_occurrence(
    context: &mut ConnectionContext,
    tls: &TlsInfo,
    error: DecryptionError,
    packet_ref: PacketRef,
) -> OccurrenceHandle {
    let cipher = tls.negotiated.map(|(version, cipher)| format!("{version}, {cipher}")).unwrap_or_default();
    let (cause, fix) = match error {
        DecryptionError::NoKey => ("there is no key for it".into(), ENCRYPTED.fix),
        DecryptionError::WrongKey => {
            ("the key in the log does not fit".into(), "pass the key log that was written during this very capture")
        }
        DecryptionError::UnsupportedCipher => (
            format!("its cipher is not supported ({cipher})"),
            "have the client use AES-GCM or ChaCha20-Poly1305, with TLS 1.2 or 1.3",
        ),
        DecryptionError::HandshakeMissing => (
            "its handshake is not in the capture".into(),
            "start the capture first, then restart the client with a key log, and pass that with `--keylog FILE`",
        ),
    };
    let sender = if tls.decryption_errors[Side::Client].is_some() { Side::Client } else { Side::Broker };
    let occurrence = context
        .create_occurrence(format!("a connection is encrypted, and {cause}"))
        .with_evidence([context.create_packet_evidence(packet_ref, sender, "TLS record", cipher)])
        .with_cost("none of its frames is seen")
        .with_fix(fix);
    context.open_occurrence(&ENCRYPTED, error as u8, occurrence)
}
