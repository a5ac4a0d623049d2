//! Reports connections that fail before they are open: in TCP, TLS, protocol negotiation, authentication or tuning.

mod login;

use std::collections::VecDeque;
use std::time::Duration;

use super::engine::{
    ConnectionContext, Decision, Evidence, Occurrence, OccurrenceHandle, Rule, RuleContext, RuleGroup, declare_rules,
};
use crate::base::text::HumanDuration;
use crate::base::{PacketRef, Side};
use crate::model::{CloseCause, Connection, EventKind, HandshakePhase, TcpClose};
use crate::wire::v091::MethodId;
use crate::wire::{ConnectionInfo, Protocol};
use login::{NO_CONNECTION_COST, check_silent_refusal, report_refused_login};

declare_rules! {
    HANDSHAKE_FAILED = "handshake-failed", Error, Core {
        when: "A connection is dropped during its handshake with no close frame. A bare TCP health check is no \
               finding.",
        why: "Until a connection is open, the broker reports most faults only in its own log: limits that it does not \
              accept, a handshake slower than ten seconds, or a certificate that TLS refuses.",
        fix: "look in the broker's log at this time",
    }
    WRONG_PROTOCOL = "wrong-protocol", Error, Core {
        when: "HTTP, TLS, MQTT, STOMP, Kafka or a refused AMQP version comes to an AMQP port, or AMQP to a TLS or HTTP \
               port.",
        why: "The two sides never understand each other. The client reports something obscure, such as an invalid \
              frame or a wrong version number.",
        fix: "use the right port and scheme: amqp:// on 5672, amqps:// on 5671, and the management API on 15672",
    }
    CONNECTION_REFUSED = "connection-refused", Warning, Core, nondeterministic {
        when: "A SYN to an AMQP port is reset. A note if a connection succeeds a moment later, as in the fallback from \
               IPv6 to IPv4.",
        why: "Nothing listens there: the broker is down or still starting, or it listens on another address. In a \
              container, `localhost` is the container itself.",
        fix: "check that the broker is running and listens on this address; wait for it before connecting",
    }
}

/// Returns the rules of this module and its submodule.
pub(super) fn list_rules() -> Vec<&'static Rule> {
    [login::RULES, RULES].concat()
}

/// A client that falls back to a second address, as from IPv6 to IPv4, does so within this time.
const FALLBACK_WINDOW: Duration = Duration::from_secs(1);
/// A refusal is finalized after this time. It exceeds `FALLBACK_WINDOW`, because a connection is reported after its
/// SYN.
const REFUSAL_RETENTION_TIME: Duration = Duration::from_secs(3);
const MAX_PENDING_REFUSALS: usize = 256;
/// A side that disconnects after waiting this long for its peer has timed out.
const MIN_TIMEOUT: Duration = Duration::from_secs(1);
/// RabbitMQ's default `handshake_timeout` is 10 s. A drop after this shorter wait is attributed to it.
const MIN_DEFAULT_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(9);

/// A refused connection attempt that a successful fallback can still downgrade.
struct Refusal {
    broker_port: u16,
    packet_ref: PacketRef,
    handle: OccurrenceHandle,
}

/// The protocol with which a side started, and the packet that shows it.
#[derive(Clone, Copy)]
struct InitialProtocol {
    protocol: Protocol,
    sender: Side,
    packet_ref: PacketRef,
}

impl InitialProtocol {
    /// Returns TLS if only `sender` uses it, and otherwise the protocol of its first bytes, after decryption.
    fn from_connection(connection: &Connection, sender: Side) -> Option<Self> {
        let get_tls_start = |side| connection.tls.as_ref().and_then(|tls| tls.started[side]);
        let (protocol, packet_ref) = match (get_tls_start(sender), get_tls_start(sender.get_peer())) {
            (Some(packet_ref), None) => (Protocol::Tls, packet_ref),
            _ => connection.stats[sender].protocol_header?,
        };
        Some(Self { protocol, sender, packet_ref })
    }

    fn to_evidence(self, context: &ConnectionContext) -> Evidence {
        let label = if self.protocol.is_amqp() { "protocol-header" } else { "data" };
        context.create_packet_evidence(self.packet_ref, self.sender, label, self.protocol.to_string())
    }
}

/// The state of the rules about failed handshakes.
#[derive(Default)]
pub struct HandshakeRules {
    /// The recent refusals, oldest first.
    refusals: VecDeque<Refusal>,
}

impl RuleGroup for HandshakeRules {
    #[inline]
    fn handle_event(&mut self, context: &mut RuleContext, kind: &EventKind) {
        if let EventKind::ConnectionRefused(attempt) = kind {
            self.handle_refusal(context, attempt);
        }
    }

    fn handle_connection_event(&mut self, context: &mut ConnectionContext, kind: &EventKind) {
        match kind {
            EventKind::Connected if !self.refusals.is_empty() => self.check_fallback(context),
            EventKind::ProtocolDetected(_) => check_protocol_mismatch(context),
            EventKind::TlsChanged => check_tls_alert(context),
            EventKind::ConnectionClosing(close) if close.get_cause() == CloseCause::LoginRefused => {
                report_refused_login(context, close);
            }
            EventKind::ConnectionEnded if context.connection.handshake.phase != HandshakePhase::Open => {
                handle_end_during_handshake(context);
            }
            _ => {}
        }
    }
}

impl HandshakeRules {
    /// Opens a `connection-refused` occurrence for `attempt`, whose SYN the current packet resets.
    fn handle_refusal(&mut self, context: &mut RuleContext, attempt: &ConnectionInfo) {
        let now = context.packet_ref.time;
        while let Some(expired) = self
            .refusals
            .pop_front_if(|refusal| now.differs_by_more_than(refusal.packet_ref.time, REFUSAL_RETENTION_TIME))
        {
            context.finalize_occurrence(expired.handle);
        }
        if self.refusals.len() == MAX_PENDING_REFUSALS
            && let Some(oldest) = self.refusals.pop_front()
        {
            context.finalize_occurrence(oldest.handle);
        }

        let client = attempt.endpoints[Side::Client];
        let broker = attempt.endpoints[Side::Broker];
        let mut occurrence = context
            .create_occurrence(format!("nothing listens at {broker}"))
            .with_evidence([
                context.create_packet_evidence(attempt.first_packet, Side::Client, "TCP SYN", format!("to {broker}")),
                context.create_current_packet_evidence(Side::Broker, "TCP RST", "refused"),
            ])
            .with_cost("the client could not connect");
        occurrence.subject.address = Some(client);
        let handle = context.open_occurrence(&CONNECTION_REFUSED, (client.get_ip(), broker), occurrence);
        self.refusals.push_back(Refusal { broker_port: broker.port, packet_ref: context.packet_ref, handle });
    }

    /// Downgrades the latest refusal on the same port if the event's connection started just after it.
    fn check_fallback(&mut self, context: &mut ConnectionContext) {
        let info = &context.connection.peers;
        if !info.has_start {
            return;
        }
        let broker = info.endpoints[Side::Broker];
        let index = self.refusals.iter().rposition(|refusal| {
            refusal.broker_port == broker.port
                && !info.first_packet.time.differs_by_more_than(refusal.packet_ref.time, FALLBACK_WINDOW)
        });
        let Some(refusal) = index.and_then(|index| self.refusals.remove(index)) else { return };
        let accepted_syn = context.create_packet_evidence(
            info.first_packet,
            Side::Client,
            "TCP SYN",
            format!("to {broker}, accepted"),
        );
        context.revise_occurrence(refusal.handle, |occurrence| {
            Occurrence { cost: None, ..occurrence }
                .with_evidence([accepted_syn])
                .downgrade_to_note("a connection to the same port succeeded immediately afterwards")
                .with_fix("none needed; to skip the first attempt, name the address that the broker listens on")
        });
        context.finalize_occurrence(refusal.handle);
    }
}

/// Raises `wrong-protocol` if both sides have identified their protocols and these differ.
fn check_protocol_mismatch(context: &mut ConnectionContext) {
    let connection = context.connection;
    if check_unexpected_proxy_header(context) {
        return;
    }
    let [Some(client), Some(broker)] = Side::BOTH.map(|side| InitialProtocol::from_connection(connection, side)) else {
        return;
    };
    let requested = client.protocol;
    let offered = broker.protocol;
    if requested == offered || requested == Protocol::Stream || context.is_disconnect_explained() {
        return;
    }
    let is_complete = connection.peers.has_start && connection.is_gap_free_since(PacketRef::default());
    if requested.is_v10() && offered.is_v10() && !is_complete {
        let reason =
            "each side sends a second AMQP 1.0 header after SASL, and the first may be missing from the capture";
        context.log_decision(&WRONG_PROTOCOL, Decision::Withheld, reason);
        return;
    }

    let port = connection.peers.endpoints[Side::Broker].port;
    let (message, fix) = match (requested, offered) {
        (Protocol::Amqp10, Protocol::Amqp10Sasl) => (
            "the client spoke AMQP 1.0 without SASL, which the broker requires".into(),
            "turn on SASL in the client, by giving it a user and password",
        ),
        (Protocol::Amqp091, Protocol::Amqp10Sasl) => (
            format!("the broker refused {requested}, and answered with the header of {offered}"),
            "if the broker has only AMQP 1.0, use a client for that; RabbitMQ 4 answers so only to other bytes before \
             the client's, such as a PROXY header that it does not expect",
        ),
        _ if requested.is_amqp() && offered.is_amqp() => (
            format!("the broker refused {requested}, and answered with the header of {offered}"),
            "use a client for a version that the broker has; RabbitMQ 4 has AMQP 0-9-1 and 1.0, whichever header it \
             answers with",
        ),
        (_, Protocol::Tls) => (
            format!("the client spoke {requested} to port {port}, which speaks TLS"),
            "turn on TLS in the client (amqps://), or use the plain port, usually 5672",
        ),
        (Protocol::Tls, _) if offered.is_amqp() => (
            format!("the client spoke TLS to port {port}, which speaks plain AMQP"),
            "use the TLS port, usually 5671, or turn off TLS in the client (amqp://)",
        ),
        _ => {
            let offered = if offered.is_amqp() { "AMQP".into() } else { offered.to_string() };
            (format!("the client spoke {requested} to port {port}, which speaks {offered}"), select_port_fix(requested))
        }
    };
    let occurrence = context
        .create_occurrence(message)
        .with_evidence([client.to_evidence(context), broker.to_evidence(context)])
        .mark_confirmed()
        .with_cost(NO_CONNECTION_COST)
        .with_fix(fix);
    context.mark_disconnect_explained();
    context.raise_finding(&WRONG_PROTOCOL, (requested, offered), occurrence);
}

/// Raises `wrong-protocol` and returns `true` if the broker has refused a connection that began with a PROXY header.
///
/// RabbitMQ 4 answers bytes that it does not expect with the AMQP 1.0 header, even if its client uses AMQP 0-9-1.
fn check_unexpected_proxy_header(context: &mut ConnectionContext) -> bool {
    let connection = context.connection;
    let [client, broker] = Side::BOTH.map(|side| InitialProtocol::from_connection(connection, side));
    let Some(broker) = broker.filter(|broker| broker.protocol == Protocol::Amqp10Sasl) else { return false };
    // An AMQP 1.0 broker may send its header first, so a silent client is evidence only once the connection has ended.
    let is_refused = client.map_or(connection.ended.is_some(), |client| client.protocol == Protocol::Amqp091);
    if !is_refused || connection.peers.proxied_client.is_none() || context.is_disconnect_explained() {
        return false;
    }
    let occurrence = context
        .create_occurrence("the broker refused a connection that began with a PROXY header")
        .with_evidence([client, Some(broker)].into_iter().flatten().map(|side| side.to_evidence(context)))
        .with_cost(NO_CONNECTION_COST)
        .with_fix(
            "set `proxy_protocol = true` on the broker, or stop the proxy from sending the header (`send-proxy`)",
        );
    context.mark_disconnect_explained();
    context.raise_finding(&WRONG_PROTOCOL, "PROXY", occurrence);
    true
}

/// Returns the advice for a client that sent `protocol` to the wrong port.
fn select_port_fix(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Http => "point the HTTP client or health check at the management port, usually 15672",
        Protocol::Mqtt => "use the port of the MQTT plugin, usually 1883",
        Protocol::Stomp => "use the port of the STOMP plugin, usually 61613",
        Protocol::Kafka => "a Kafka client cannot talk to an AMQP broker; correct the address",
        _ => WRONG_PROTOCOL.fix,
    }
}

/// Raises `handshake-failed` if a fatal TLS alert precedes the AMQP handshake.
fn check_tls_alert(context: &mut ConnectionContext) {
    let connection = context.connection;
    let Some(tls) = &connection.tls else { return };
    let Some((sender, packet_ref, alert)) = tls.fatal_alert else { return };
    let (Some(client_hello), Some(_)) = (tls.started[Side::Client], tls.started[Side::Broker]) else { return };
    if connection.handshake.phase >= HandshakePhase::MechanismsOffered || context.is_disconnect_explained() {
        return;
    }

    let fix = match sender {
        _ if !is_certificate_alert(alert.code) => {
            "check that both sides share a TLS version and a cipher; the broker's log has more"
        }
        Side::Client => {
            "give the client the CA of the broker's certificate, and connect by a name that the certificate has"
        }
        Side::Broker => "give the client a certificate that the broker's CA has signed",
    };
    let server_name = tls.server_name.clone().unwrap_or_default();
    let occurrence = context
        .create_occurrence(format!("the {sender} ended the TLS handshake with the alert {alert}"))
        .with_evidence([
            context.create_packet_evidence(client_hello, Side::Client, "TLS hello", server_name.to_string()),
            context.create_packet_evidence(packet_ref, sender, "TLS alert", alert.to_string()),
        ])
        .mark_confirmed()
        .with_cost(NO_CONNECTION_COST)
        .with_fix(fix);
    context.mark_disconnect_explained();
    context.raise_finding(&HANDSHAKE_FAILED, alert.code, occurrence);
}

/// Returns whether the TLS alert description `code` reports a missing or an unacceptable certificate.
fn is_certificate_alert(code: u8) -> bool {
    use tls_parser::TlsAlertDescription as Description;
    matches!(
        Description(code),
        Description::NoCertificate
            | Description::BadCertificate
            | Description::UnsupportedCertificate
            | Description::CertificateRevoked
            | Description::CertificateExpired
            | Description::CertificateUnknown
            | Description::UnknownCa
            | Description::CertificateRequired
    )
}

/// Diagnoses a TCP close, without a close frame, of a connection that was not yet open.
fn handle_end_during_handshake(context: &mut ConnectionContext) {
    let connection = context.connection;
    let Some(tcp_close) = connection.tcp_close else { return };
    if connection.close.is_some()
        || check_unexpected_proxy_header(context)
        || !context.check_disconnect_unexplained(&HANDSHAKE_FAILED)
    {
        return;
    }
    let phase = connection.handshake.phase;
    if phase == HandshakePhase::Initial
        || connection.protocol.is_some_and(|protocol| !protocol.is_v091() && !protocol.is_v10())
    {
        check_foreign_protocol(context, tcp_close);
        return;
    }
    if !connection.is_gap_free_since(connection.peers.first_packet) || connection.is_undecrypted() {
        let reason = "the rest of the handshake may be in bytes that are missing or encrypted";
        context.log_decision(&HANDSHAKE_FAILED, Decision::Withheld, reason);
        return;
    }

    let last_request = create_last_handshake_frame_evidence(context);
    let wait =
        last_request.as_ref().map_or(Duration::ZERO, |request| context.packet_ref.duration_since(request.packet_ref));
    let disconnect =
        context.create_tcp_close_evidence(tcp_close, format!("after {}, with no close frame", HumanDuration(wait)));
    let evidence: Vec<Evidence> = last_request.into_iter().chain([disconnect]).collect();
    context.mark_disconnect_explained();
    if tcp_close.sender == Side::Broker
        && phase == HandshakePhase::Authenticating
        && is_waiting_for_broker(connection)
        && check_silent_refusal(context, wait, &evidence)
    {
        return;
    }

    let port = connection.peers.endpoints[Side::Broker].port;
    if connection.stats[Side::Broker].byte_count == 0
        && let Some(service) = get_non_amqp_service(port)
    {
        let message = format!("the client spoke AMQP to port {port}, which is for {service}, and got no answer");
        let occurrence = context.create_occurrence(message).with_evidence(evidence).with_cost(NO_CONNECTION_COST);
        context.raise_finding(&WRONG_PROTOCOL, port, occurrence);
        return;
    }
    let occurrence = match tcp_close.sender {
        Side::Broker => describe_abort_by_broker(context),
        Side::Client => describe_abort_by_client(context, wait),
    };
    let occurrence = occurrence.with_evidence(evidence).with_cost(NO_CONNECTION_COST);
    // The advice distinguishes the causes, and unlike the message it contains no measured time.
    context.raise_finding(&HANDSHAKE_FAILED, (tcp_close.sender, phase as u8, occurrence.fix.clone()), occurrence);
}

/// Returns evidence for the client's last handshake method, or else its protocol header.
fn create_last_handshake_frame_evidence(context: &ConnectionContext) -> Option<Evidence> {
    if let Some(frame) = &context.connection.handshake.last_client_frame {
        return Some(context.create_frame_evidence(Side::Client, frame));
    }
    let (protocol, packet_ref) = context.connection.stats[Side::Client].protocol_header?;
    Some(InitialProtocol { protocol, sender: Side::Client, packet_ref }.to_evidence(context))
}

/// Returns whether the next step of the handshake is the broker's.
fn is_waiting_for_broker(connection: &Connection) -> bool {
    let last_frame = connection.handshake.last_client_frame.as_ref();
    connection.stats[Side::Broker].last_data < connection.stats[Side::Client].last_data
        || last_frame.is_some_and(|frame| frame.method == MethodId::ConnectionStartOk.into())
}

fn describe_abort_by_broker(context: &ConnectionContext) -> Occurrence {
    let connection = context.connection;
    if let Some(InvalidTuning { cause, fix }) = find_invalid_tuning(connection) {
        return context
            .create_occurrence(format!("the broker hung up because {cause}"))
            .with_evidence(context.create_tune_frame_evidence())
            .with_fix(fix);
    }
    let broker_data = connection.stats[Side::Broker].last_data;
    let idle_time = broker_data.map_or(Duration::ZERO, |sent| context.packet_ref.duration_since(sent));
    if is_waiting_for_broker(connection) || idle_time < MIN_TIMEOUT {
        let fix = match broker_data {
            None => {
                "look in the broker's log; a proxy with no live broker behind it does this, and so does a broker that \
                 expects a PROXY header"
            }
            Some(_) => "look in the broker's log at this time, and at any proxy or firewall in between",
        };
        return context.create_occurrence("the broker's side hung up during the handshake").with_fix(fix);
    }
    let message =
        format!("the broker hung up after the client had not continued the handshake for {}", HumanDuration(idle_time));
    let is_default_timeout =
        context.packet_ref.duration_since(connection.peers.first_packet) >= MIN_DEFAULT_HANDSHAKE_TIMEOUT;
    context.create_occurrence(message).with_fix(if is_default_timeout {
        "find out what holds the client up; the broker's `handshake_timeout` is 10 s by default"
    } else {
        "find out what holds the client up, and which timeout of the broker or a proxy is this short"
    })
}

/// Describes a client that disconnected at the time `wait` after its last handshake frame.
fn describe_abort_by_client(context: &ConnectionContext, wait: Duration) -> Occurrence {
    if is_waiting_for_broker(context.connection) && wait >= MIN_TIMEOUT {
        let wait = HumanDuration(wait);
        return context
            .create_occurrence(format!("the client gave up after the broker had not answered its handshake for {wait}"))
            .with_fix("look at the broker's load and log, and at any proxy or authentication backend in between");
    }
    let occurrence = context
        .create_occurrence("the client left during the handshake")
        .with_fix("none, if this is a health check; otherwise look in the client's log");
    if context.connection.handshake.phase <= HandshakePhase::MechanismsOffered {
        occurrence.downgrade_to_note("the client disconnected before the login, as a health check does")
    } else {
        occurrence
    }
}

/// Returns the service of a well-known port other than AMQP's. Some of these wait for the rest of a request, and so
/// never respond to an AMQP protocol header.
fn get_non_amqp_service(port: u16) -> Option<&'static str> {
    match port {
        80 | 443 | 15671 | 15672 | 15692 => Some("HTTP"),
        1883 | 8883 => Some("MQTT"),
        61613 | 61614 => Some("STOMP"),
        5551 | 5552 => Some("RabbitMQ's stream protocol"),
        4369 | 25672 => Some("traffic between nodes"),
        _ => None,
    }
}

/// Raises `wrong-protocol` if the client sent a known protocol other than AMQP to an AMQP port and got no response.
fn check_foreign_protocol(context: &mut ConnectionContext, tcp_close: TcpClose) {
    let connection = context.connection;
    let client = InitialProtocol::from_connection(connection, Side::Client).filter(|client| {
        matches!(client.protocol, Protocol::Http | Protocol::Mqtt | Protocol::Stomp | Protocol::Kafka | Protocol::Ssh)
    });
    let Some(client) = client else {
        if connection.is_undecrypted() {
            context.log_decision(&HANDSHAKE_FAILED, Decision::Withheld, "the connection is encrypted");
        } else {
            let reason = "no decodable handshake began, as in a TCP health check";
            context.log_decision(&HANDSHAKE_FAILED, Decision::Exempted, reason);
        }
        return;
    };
    let broker_stats = &connection.stats[Side::Broker];
    let may_have_responded = !broker_stats.has_packets() || broker_stats.byte_count + broker_stats.lost_byte_count > 0;
    let port = connection.peers.endpoints[Side::Broker].port;
    let occurrence = context
        .create_occurrence(format!("the client spoke {} to port {port}, which is for AMQP", client.protocol))
        .with_evidence([client.to_evidence(context), context.create_tcp_close_evidence(tcp_close, "with no answer")])
        .with_cost(NO_CONNECTION_COST)
        .with_fix(select_port_fix(client.protocol))
        .mark_suspected_if(may_have_responded, "the broker's answer is not in the capture");
    context.raise_finding(&WRONG_PROTOCOL, client.protocol, occurrence);
}

/// The description of a value in `connection.tune-ok` that the broker does not accept.
struct InvalidTuning {
    cause: String,
    fix: String,
}

/// Compares the limits in the client's `connection.tune-ok` with those that the broker offered and requires.
fn find_invalid_tuning(connection: &Connection) -> Option<InvalidTuning> {
    if connection.is_v10() {
        return None;
    }
    // In both values, 0 means no limit.
    let check_maximum = |parameter: &str, requested: u32, offered: Option<u32>| {
        let offered = offered.filter(|&offered| offered != 0 && (requested == 0 || requested > offered))?;
        Some(InvalidTuning {
            cause: format!("{parameter} {requested} is more than the {offered} that it offered"),
            fix: format!("set {parameter} to {offered}, or leave it unset"),
        })
    };
    let server = &connection.server;
    let frame_max = connection.parameters.frame_max[Side::Client]?;
    if let Some(invalid) = check_maximum("frame_max", frame_max, server.offered_frame_max) {
        return Some(invalid);
    }
    let channel_max = connection.parameters.channel_max?;
    if let Some(invalid) = check_maximum("channel_max", channel_max.into(), server.offered_channel_max.map(u32::from)) {
        return Some(invalid);
    }
    let minimum = server.get_profile().min_frame_max?;
    (1..minimum).contains(&frame_max).then(|| InvalidTuning {
        cause: format!("frame_max {frame_max} is below its minimum"),
        fix: format!("set frame_max to 131072 or upgrade the client; this broker needs at least {minimum}"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tls::TlsAlert;

    #[test]
    fn certificate_alerts_match_their_names() {
        for code in 0..=u8::MAX {
            let name = TlsAlert { code, is_fatal: true }.to_string();
            assert_eq!(is_certificate_alert(code), name.contains("certificate") || name.ends_with("_ca"), "{name}");
        }
    }
}
