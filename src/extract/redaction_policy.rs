//! The redaction policy of an extract: secrets become pseudonyms, and all values keep their types.

use super::allowlist::FieldScope;
use super::pseudonymizer::Pseudonymizer;
use super::streams::FILL_BYTE;
use crate::wire::redact::{FieldPath, RedactedCopy, RedactionPolicy, ValueEncoding};
use crate::wire::v10::{Performative, ValueLayout};
use crate::wire::v091::Method;
use crate::wire::{Field, FrameContent, Value};

/// The size in bytes of the length field of an AMQP 0-9-1 long string.
const LONG_STRING_PREFIX_LENGTH: usize = size_of::<u32>();
const INTEGER_WIDTHS: [usize; 4] = [8, 4, 2, 1];

/// Replaces secret values with pseudonyms, and SASL data with [`FILL_BYTE`].
pub struct PseudonymPolicy<'a> {
    pseudonymizer: &'a Pseudonymizer,
    /// If this is set, every application value that is not on the allowlist is secret.
    allowlist_scope: Option<FieldScope>,
    login: Option<SaslLogin<'a>>,
}

impl<'a> PseudonymPolicy<'a> {
    pub fn new(pseudonymizer: &'a Pseudonymizer, allowlist_scope: Option<FieldScope>) -> Self {
        Self { pseudonymizer, allowlist_scope, login: None }
    }

    /// Keeps the user name if `content` is a SASL login, because the analysis identifies a client by it.
    #[inline]
    pub fn with_login_from(self, content: FrameContent<'a>) -> Self {
        Self { login: SaslLogin::from_frame(content), ..self }
    }

    /// Overwrites the encoding of `number` in `field`.
    fn replace_integer(&self, copy: &mut RedactedCopy<'_>, field: &Field<'_>, number: i128) {
        // An element of an AMQP 1.0 array has no type tag. No tag is 0x00 or 0xff, so none can pass for a high byte.
        let encoded = number.to_be_bytes();
        let is_width = |width: &usize| field.raw.ends_with(&encoded[encoded.len() - width..]);
        // AMQP 1.0 can encode zero in the type tag alone, and zero is its own pseudonym.
        let Some(width) = INTEGER_WIDTHS.into_iter().find(is_width) else { return };
        let pseudonym = self.pseudonymizer.permute_integer(number).to_be_bytes();
        copy.get_mut(&field.raw[field.raw.len() - width..]).copy_from_slice(&pseudonym[pseudonym.len() - width..]);
    }

    /// Overwrites the content of a SASL response or challenge, or of `update-secret`.
    fn replace_credential(&self, copy: &mut RedactedCopy<'_>, encoded: &[u8], encoding: ValueEncoding) {
        let prefix_length = match encoding {
            ValueEncoding::V10 => ValueLayout::parse(encoded).map_or(0, |layout| layout.prefix_length),
            ValueEncoding::V091Field | ValueEncoding::V091TableValue => LONG_STRING_PREFIX_LENGTH,
        };
        let content = copy.get_mut(encoded.get(prefix_length..).unwrap_or_default());
        content.fill(FILL_BYTE);
        if let Some(login) = &self.login {
            let response_prefix = login.build_response_prefix(content.len());
            let length = response_prefix.len().min(content.len());
            content[..length].copy_from_slice(&response_prefix[..length]);
        }
    }
}

impl RedactionPolicy for PseudonymPolicy<'_> {
    const PRESERVES_STRUCTURE: bool = true;

    fn is_secret(&self, path: &FieldPath<'_>, value: Value<'_>) -> bool {
        self.allowlist_scope.is_some_and(|scope| scope.is_unneeded_value(path, value))
    }

    fn replace_text(&mut self, copy: &mut RedactedCopy<'_>, secret: &[u8]) {
        self.pseudonymizer.replace_credential(copy.get_mut(secret));
    }

    fn replace_value(&mut self, copy: &mut RedactedCopy<'_>, field: &Field<'_>, encoding: ValueEncoding) {
        match field.value {
            Value::Secret => self.replace_credential(copy, field.raw, encoding),
            Value::Text(text) | Value::Bytes(text) | Value::ReplyText(text) => {
                self.pseudonymizer.replace_string(copy.get_mut(text));
            }
            Value::Signed(number) | Value::TimestampMillis(number) => self.replace_integer(copy, field, number.into()),
            Value::Unsigned(number) | Value::Timestamp(number) => self.replace_integer(copy, field, number.into()),
            value => {
                // The width of every other scalar is a power of two. A type tag or a decimal's scale may precede it.
                let width = field.raw.len().checked_ilog2().map_or(0, |exponent| 1 << exponent);
                let content = copy.get_mut(&field.raw[field.raw.len() - width..]);
                self.pseudonymizer.replace_scalar(content, matches!(value, Value::Char(_)));
            }
        }
    }
}

/// The non-secret part of a `PLAIN` or `AMQPLAIN` login.
struct SaslLogin<'a> {
    mechanism: &'a [u8],
    user: &'a [u8],
}

impl<'a> SaslLogin<'a> {
    #[inline]
    fn from_frame(content: FrameContent<'a>) -> Option<Self> {
        let (mechanism, response) = match content {
            FrameContent::Method(&Method::ConnectionStartOk { mechanism, response, .. }) => (mechanism, response),
            FrameContent::Performative(Performative::SaslInit(init)) => (init.mechanism, init.initial_response?),
            _ => return None,
        };
        Some(Self { mechanism, user: response.get_user(mechanism)? })
    }

    /// Returns the bytes before the password in a well-formed response of `response_length` bytes.
    fn build_response_prefix(&self, response_length: usize) -> Vec<u8> {
        if self.mechanism == b"PLAIN" {
            return [b"\0", self.user, b"\0"].concat();
        }
        // An AMQPLAIN response is a field table without its length, with the long strings LOGIN and PASSWORD.
        let user_length = self.user.len() as u32;
        let mut prefix = [&b"\x05LOGINS"[..], &user_length.to_be_bytes(), self.user, b"\x08PASSWORDS"].concat();
        let password_length = response_length.saturating_sub(prefix.len() + LONG_STRING_PREFIX_LENGTH) as u32;
        prefix.extend(password_length.to_be_bytes());
        prefix
    }
}
