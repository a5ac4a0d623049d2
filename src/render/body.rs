//! The text form of a message body.

use std::fmt;

use crate::base::text::SanitizedText;
use crate::body::{BodyFormat, DecodedBody};

/// The number of bytes of each body that are retained if the user sets no limit.
pub const DEFAULT_BODY_LIMIT: usize = 64 << 10;

/// Formats the body as a single line of sanitized text.
impl fmt::Display for DecodedBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.format == BodyFormat::Base64 { "base64:" } else { "" };
        let suffix = if self.truncated { "..." } else { "" };
        write!(f, "{prefix}{}{suffix}", SanitizedText(self.content.to_string().as_bytes()))
    }
}
