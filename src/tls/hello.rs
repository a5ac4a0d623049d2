//! Parses `ClientHello` and `ServerHello`, the only handshake messages that decryption with a key log needs.

use ring::digest::{SHA256, digest};
use tls_parser::{TlsExtension, TlsMessage, TlsMessageHandshake, parse_tls_extensions, parse_tls_message_handshake};

use super::deframer::HEADER_LENGTH;
use super::event::{ApplicationProtocol, CipherSuiteId, TlsVersion};
use super::keylog::Random;
use crate::base::text::contains_substring;

// These are the handshake message types of the two hellos.
const CLIENT_HELLO: u8 = 1;
const SERVER_HELLO: u8 = 2;

/// The length in bytes of a handshake message header: the type and a 24-bit length.
const MESSAGE_HEADER_LENGTH: usize = 4;
/// The cipher suites and the extensions of a hello can occupy 64 KiB each, and its other fields are small.
const MAX_HELLO_LENGTH: usize = 132 << 10;
/// A `HelloRetryRequest` is a `ServerHello` whose random is the SHA-256 digest of this label.
const HELLO_RETRY_REQUEST_LABEL: &[u8] = b"HelloRetryRequest";

/// A parsed hello message.
pub enum Hello {
    Client { random: Random, server_name: Option<Box<[u8]>>, application_protocol: ApplicationProtocol },
    Server(ServerHello),
}

/// The parameters that the server selected.
#[derive(Clone, Copy)]
pub struct ServerHello {
    pub random: Random,
    pub version: TlsVersion,
    pub cipher: CipherSuiteId,
}

/// Reassembles a hello that is fragmented over several records of one direction.
#[derive(Default)]
pub struct HelloReader {
    partial_message: Vec<u8>,
}

impl HelloReader {
    /// Appends `fragment`, the content of a handshake record. Returns the hello that it completes, if any.
    pub fn push_fragment(&mut self, fragment: &[u8]) -> Option<Hello> {
        // A hello always starts a record, so other handshake messages need not be reassembled.
        if self.partial_message.is_empty() && !matches!(fragment.first(), Some(&(CLIENT_HELLO | SERVER_HELLO))) {
            return None;
        }
        self.partial_message.extend_from_slice(fragment);
        let &[_message_type, high, middle, low] = self.partial_message.first_chunk()?;
        let message_length = MESSAGE_HEADER_LENGTH + u32::from_be_bytes([0, high, middle, low]) as usize;
        if self.partial_message.len() < message_length && message_length <= MAX_HELLO_LENGTH {
            return None;
        }
        parse_hello(&std::mem::take(&mut self.partial_message))
    }
}

/// Parses a handshake `message`. Returns `None` if it is malformed, a `HelloRetryRequest`, or not a hello.
fn parse_hello(message: &[u8]) -> Option<Hello> {
    let (_, message) = parse_tls_message_handshake(message).ok()?;
    match message {
        TlsMessage::Handshake(TlsMessageHandshake::ClientHello(hello)) => {
            let extensions = parse_extensions(hello.ext);
            let server_name = extensions.iter().find_map(|extension| match extension {
                TlsExtension::SNI(names) => names.first().map(|&(_name_type, name)| name.into()),
                _ => None,
            });
            let application_protocol = find_application_protocol(&extensions);
            Some(Hello::Client { random: hello.random.try_into().ok()?, server_name, application_protocol })
        }
        TlsMessage::Handshake(TlsMessageHandshake::ServerHello(hello))
            if hello.random != digest(&SHA256, HELLO_RETRY_REQUEST_LABEL).as_ref() =>
        {
            // TLS 1.3 is selected in an extension, and leaves the version field at TLS 1.2.
            let selected_version = parse_extensions(hello.ext).into_iter().find_map(|extension| match extension {
                TlsExtension::SupportedVersions(versions) => versions.first().copied(),
                _ => None,
            });
            Some(Hello::Server(ServerHello {
                random: hello.random.try_into().ok()?,
                version: TlsVersion(selected_version.unwrap_or(hello.version).0),
                cipher: CipherSuiteId(hello.cipher.0),
            }))
        }
        _ => None,
    }
}

/// Returns what the `ClientHello` in `record` offers. An incomplete hello counts as one without an ALPN extension.
pub fn parse_application_protocol(record: &[u8]) -> ApplicationProtocol {
    match record.get(HEADER_LENGTH..).and_then(parse_hello) {
        Some(Hello::Client { application_protocol, .. }) => application_protocol,
        _ => ApplicationProtocol::Unspecified,
    }
}

fn find_application_protocol(extensions: &[TlsExtension<'_>]) -> ApplicationProtocol {
    let offered = extensions.iter().find_map(|extension| match extension {
        TlsExtension::ALPN(names) if !names.is_empty() => Some(names),
        _ => None,
    });
    // AMQP has no registered ALPN identifier, so any name that contains `amqp` counts.
    match offered {
        None => ApplicationProtocol::Unspecified,
        Some(names) if names.iter().any(|name| contains_substring(&name.to_ascii_lowercase(), "amqp")) => {
            ApplicationProtocol::Amqp
        }
        Some(_) => ApplicationProtocol::Other,
    }
}

/// Parses the extensions of a hello. The result is empty if they are absent or malformed.
fn parse_extensions(encoded: Option<&[u8]>) -> Vec<TlsExtension<'_>> {
    parse_tls_extensions(encoded.unwrap_or_default()).map(|(_, extensions)| extensions).unwrap_or_default()
}
