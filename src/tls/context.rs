//! The state that all TLS sessions share.

use super::keylog::KeyLog;

/// The key log and the buffers that all TLS sessions share.
#[derive(Default)]
pub struct TlsContext {
    pub key_log: KeyLog,
    /// The content of the record that was decrypted last. Reusing the buffer avoids an allocation per record.
    pub(super) plaintext: Vec<u8>,
    /// The memory in bytes that all sessions use to buffer input while they wait for keys.
    pub(super) buffered_size: usize,
}
