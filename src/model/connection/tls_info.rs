//! The observed parameters and the decryption state of a connection's TLS session.

use crate::base::{Name, PacketRef, PerSide, Side};
use crate::tls::{CipherSuiteId, DecryptionError, TlsAlert, TlsEvent, TlsVersion};

/// The handshake parameters and decryption status of a TLS session.
#[derive(Clone, Default)]
pub struct TlsInfo {
    /// The packet in which TLS was detected in each direction.
    pub started: PerSide<Option<PacketRef>>,
    /// The Server Name Indication of the ClientHello.
    pub server_name: Option<Name>,
    pub negotiated: Option<(TlsVersion, CipherSuiteId)>,
    /// The first fatal alert, with its sender and packet.
    pub fatal_alert: Option<(Side, PacketRef, TlsAlert)>,
    /// The reason why each direction currently cannot be decrypted.
    pub decryption_errors: PerSide<Option<(DecryptionError, PacketRef)>>,
    /// Whether decryption has succeeded in at least one direction.
    pub is_decrypted: bool,
}

impl TlsInfo {
    /// Returns the decryption error of the client's direction, or else that of the broker's.
    pub fn get_decryption_error(&self) -> Option<(DecryptionError, PacketRef)> {
        self.decryption_errors[Side::Client].or(self.decryption_errors[Side::Broker])
    }

    pub(crate) fn apply_event(&mut self, sender: Side, packet_ref: PacketRef, event: &TlsEvent) {
        match *event {
            TlsEvent::ClientHello { ref server_name, .. } => self.server_name = server_name.as_deref().map(Name::from),
            TlsEvent::ServerHello { version, cipher } => self.negotiated = Some((version, cipher)),
            TlsEvent::Alert(alert) => {
                if alert.is_fatal && self.fatal_alert.is_none() {
                    self.fatal_alert = Some((sender, packet_ref, alert));
                }
            }
            TlsEvent::Decrypting => {
                self.is_decrypted = true;
                self.decryption_errors[sender] = None;
            }
            TlsEvent::DecryptionFailed(error) => self.decryption_errors[sender] = Some((error, packet_ref)),
        }
    }
}
