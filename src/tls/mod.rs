//! Passive TLS decryption with a key log, as a [`StreamTransform`](crate::stream::StreamTransform).
//!
//! It supports TLS 1.2 and TLS 1.3 with AES-GCM and ChaCha20-Poly1305.

mod cipher;
mod context;
mod deframer;
mod event;
mod hello;
mod keylog;
mod record_decryptor;
mod session;
mod session_state;

pub use context::TlsContext;
pub use deframer::is_record_start;
pub use event::{ApplicationProtocol, CipherSuiteId, DecryptionError, TlsAlert, TlsEvent, TlsVersion};
pub use hello::parse_application_protocol;
pub use keylog::KeyLog;
pub use session::TlsSession;
