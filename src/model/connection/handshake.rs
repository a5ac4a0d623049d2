//! The progress of a connection's handshake, and what the broker announces in it.

use super::leg_matching::LegMatching;
use crate::base::Name;
use crate::model::frame_ref::FrameRef;
use crate::model::method::{AmqpMethod, PerformativeId};
use crate::wire::v091::MethodId;
use crate::wire::{FrameKind, FrameType, Items};

/// The phases of the handshake of either protocol version, in the order in which they occur.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum HandshakePhase {
    /// No frame has been received.
    #[default]
    Initial,
    /// The client has sent its protocol header.
    HeaderSent,
    /// The broker has offered its SASL mechanisms.
    MechanismsOffered,
    /// The SASL exchange is in progress.
    Authenticating,
    /// The broker has accepted the credentials.
    Tuning,
    /// The client has stated its limits.
    Tuned,
    /// The connection can carry channels.
    Open,
}

impl HandshakePhase {
    /// Returns the phase that a frame of `kind` starts, or `None` if it is not a handshake frame.
    fn from_frame_kind(kind: FrameKind) -> Option<Self> {
        use {MethodId as V091, PerformativeId as V10};
        if kind.get_frame_type() == FrameType::ProtocolHeader {
            return Some(Self::HeaderSent);
        }
        match AmqpMethod::from_frame_kind(kind)? {
            AmqpMethod::V091(method) => match method {
                V091::ConnectionStart => Some(Self::MechanismsOffered),
                V091::ConnectionStartOk | V091::ConnectionSecure | V091::ConnectionSecureOk => {
                    Some(Self::Authenticating)
                }
                V091::ConnectionTune => Some(Self::Tuning),
                V091::ConnectionTuneOk | V091::ConnectionOpen | V091::ConnectionOpenOk => Some(Self::Tuned),
                _ => None,
            },
            AmqpMethod::V10(performative) => match performative {
                V10::SaslMechanisms => Some(Self::MechanismsOffered),
                V10::SaslInit | V10::SaslChallenge | V10::SaslResponse | V10::SaslOutcome => Some(Self::Authenticating),
                V10::Open => Some(Self::Tuned),
                _ => None,
            },
        }
    }
}

/// The progress of the connection handshake.
#[derive(Default)]
pub struct Handshake {
    pub phase: HandshakePhase,
    /// The latest handshake frame from the client.
    pub last_client_frame: Option<FrameRef>,
    /// The frame in which the client stated its limits and heartbeat timeout.
    pub tune_frame: Option<FrameRef>,
    /// If the start of the connection is not in the capture, its frames are compared with others in place of the
    /// handshake, to find the other leg of a proxy. This is set until that comparison ends.
    pub(crate) leg_matching: Option<Box<LegMatching>>,
    /// The size in bytes of the client's login, measured as a broker compares it with its frame size limit.
    pub login_size: u32,
}

impl Handshake {
    /// Returns the phase that a frame of `kind` implies, or `None` if the frame can occur in the current phase.
    ///
    /// A frame that belongs to no handshake implies an open connection, whichever frames preceded it.
    pub(super) fn get_implied_phase(&self, kind: FrameKind) -> Option<HandshakePhase> {
        match HandshakePhase::from_frame_kind(kind) {
            None if self.phase > HandshakePhase::Initial && can_interrupt_handshake(kind) => None,
            phase => Some(phase.unwrap_or(HandshakePhase::Open)),
        }
    }

    /// Advances to `phase`, unless a later phase has been reached.
    pub(crate) fn advance_to(&mut self, phase: HandshakePhase) {
        self.phase = self.phase.max(phase);
    }

    pub(crate) fn record_tune_frame(&mut self, frame_ref: FrameRef) {
        self.last_client_frame = Some(frame_ref.clone());
        self.tune_frame = Some(frame_ref);
    }
}

/// Returns whether a frame of `kind` can occur during a handshake without being a step of it.
fn can_interrupt_handshake(kind: FrameKind) -> bool {
    matches!(kind, FrameKind::Heartbeat | FrameKind::Malformed(..))
        || matches!(
            AmqpMethod::from_frame_kind(kind),
            Some(
                AmqpMethod::V091(MethodId::ConnectionClose | MethodId::ConnectionCloseOk)
                    | AmqpMethod::V10(PerformativeId::Close)
            )
        )
}

/// The values that the broker sends in its handshake. A field is `None` if it was not sent or not captured.
#[derive(Clone, Default)]
pub struct ServerInfo {
    pub product: Option<Name>,
    pub version: Option<Name>,
    pub cluster_name: Option<Name>,
    /// The name of the node, which only the broker's state has.
    pub node: Option<Name>,
    /// The `frame_max` that the broker proposed in `connection.tune`.
    pub offered_frame_max: Option<u32>,
    /// The `channel_max` that the broker proposed in `connection.tune`.
    pub offered_channel_max: Option<u16>,
}

impl ServerInfo {
    pub(crate) fn read_properties(&mut self, properties: Items<'_>) {
        let get_property = |name| properties.get_text(name).map(Name::from);
        self.product = get_property("product");
        self.version = get_property("version");
        self.cluster_name = get_property("cluster_name");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_implied_phase(phase: HandshakePhase, kind: FrameKind) -> Option<HandshakePhase> {
        Handshake { phase, ..Handshake::default() }.get_implied_phase(kind)
    }

    #[test]
    fn close_implies_an_open_connection_only_as_the_first_frame() {
        let close = FrameKind::Method(MethodId::ConnectionClose);
        assert_eq!(get_implied_phase(HandshakePhase::Initial, close), Some(HandshakePhase::Open));
        assert_eq!(get_implied_phase(HandshakePhase::Authenticating, close), None);
    }

    #[test]
    fn malformed_frame_advances_the_phase_only_if_it_names_a_handshake_method() {
        let get_phase_after = |method_name| {
            get_implied_phase(HandshakePhase::HeaderSent, FrameKind::Malformed(FrameType::Method, method_name))
        };
        assert_eq!(get_phase_after(Some("connection.start-ok")), Some(HandshakePhase::Authenticating));
        assert_eq!(get_phase_after(Some("open")), Some(HandshakePhase::Tuned));
        assert_eq!(get_phase_after(Some("basic.ack")), None);
        assert_eq!(get_phase_after(None), None);
    }
}
