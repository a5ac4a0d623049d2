//! SASL data and tokens, as both protocol versions decode them.

use std::fmt;

use super::v091::table;
use crate::base::redact::REDACTION_PLACEHOLDER;

/// A SASL challenge, a SASL response or a token. It exposes nothing but the user name, not even through `Debug`.
#[derive(Clone, Copy)]
pub struct Credential<'a>(&'a [u8]);

impl<'a> Credential<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// Returns the user name in a response for the SASL `mechanism`, or `None` if the mechanism is unknown or the
    /// response is malformed.
    pub fn get_user(self, mechanism: &[u8]) -> Option<&'a [u8]> {
        match mechanism {
            // With any other number of NUL-separated parts, the second part might be the password.
            b"PLAIN" => match self.0.split(|&byte| byte == 0).take(4).collect::<Vec<_>>()[..] {
                [_authorization_identity, user, _password] => Some(user),
                _ => None,
            },
            // This mechanism sends an AMQP 0-9-1 field table without its length, also over AMQP 1.0.
            b"AMQPLAIN" => table::parse_entries(self.0).ok()?.get_text("LOGIN"),
            _ => None,
        }
    }
}

impl fmt::Debug for Credential<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(REDACTION_PLACEHOLDER)
    }
}
