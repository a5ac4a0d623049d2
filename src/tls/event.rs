//! The events that a TLS session reports, and the protocol values in them.

use std::fmt::{self, Write};

use tls_parser::{TlsAlertDescription, TlsCipherSuite};

/// An event in one direction of a TLS session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TlsEvent {
    ClientHello {
        /// The host name in the server name indication extension.
        server_name: Option<Box<[u8]>>,
        application_protocol: ApplicationProtocol,
    },
    ServerHello {
        version: TlsVersion,
        cipher: CipherSuiteId,
    },
    /// An alert that was sent in plaintext or could be decrypted.
    Alert(TlsAlert),
    /// Application data is decrypted from here on. This supersedes an earlier [`Self::DecryptionFailed`].
    Decrypting,
    /// Records are not decrypted from here on. This supersedes an earlier [`Self::Decrypting`].
    DecryptionFailed(DecryptionError),
}

/// What the application-layer protocol negotiation (ALPN) extension of a `ClientHello` offers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ApplicationProtocol {
    /// The extension is absent, as it is with nearly all AMQP clients.
    #[default]
    Unspecified,
    /// At least one of the offered protocols is AMQP.
    Amqp,
    Other,
}

// The doc comments on this type are part of the published JSON schema.
/// The reason why the records of one side are not decrypted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[schemars(rename = "Obstacle")]
pub enum DecryptionError {
    /// The key log, if there is one, has no line for this connection.
    NoKey,
    WrongKey,
    UnsupportedCipher,
    HandshakeMissing,
}

/// A protocol version in its wire encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TlsVersion(pub u16);

impl TlsVersion {
    const SSL_3_0: Self = Self(0x0300);
    const TLS_1_0: Self = Self(0x0301);
    pub const TLS_1_2: Self = Self(0x0303);
    pub const TLS_1_3: Self = Self(0x0304);
}

impl fmt::Display for TlsVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::SSL_3_0 {
            formatter.write_str("SSL 3.0")
        } else if (Self::TLS_1_0.0..=Self::TLS_1_3.0).contains(&self.0) {
            write!(formatter, "TLS 1.{}", self.0 - Self::TLS_1_0.0)
        } else {
            write!(formatter, "TLS of version {:#06x}", self.0)
        }
    }
}

/// The number of a cipher suite. It is displayed as the suite's name in the IANA registry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CipherSuiteId(pub u16);

impl fmt::Display for CipherSuiteId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match TlsCipherSuite::from_id(self.0) {
            Some(suite) => formatter.write_str(suite.name),
            None => write!(formatter, "cipher suite {:#06x}", self.0),
        }
    }
}

/// A TLS alert. It is displayed as its name in the specification, such as `unknown_ca`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TlsAlert {
    pub code: u8,
    pub is_fatal: bool,
}

impl fmt::Display for TlsAlert {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // `tls_parser` formats a known code as a camel case name, and an unknown one with digits.
        let camel_case_name = TlsAlertDescription(self.code).to_string();
        if !camel_case_name.bytes().all(|byte| byte.is_ascii_alphabetic()) {
            return write!(formatter, "alert {}", self.code);
        }
        for (index, letter) in camel_case_name.char_indices() {
            if index > 0 && letter.is_uppercase() {
                formatter.write_char('_')?;
            }
            formatter.write_char(letter.to_ascii_lowercase())?;
        }
        Ok(())
    }
}
