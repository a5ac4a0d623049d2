//! Decides whether a binary body contains a credential. Such a body is hidden as a whole, unless it can be decoded.

use super::compression::decompress_body;
use crate::base::redact;

/// Returns whether the binary `bytes` contain a credential, also if they are compressed or in UTF-16. They are only a
/// prefix of the body unless `is_complete`.
pub fn contains_credential(bytes: &[u8], is_complete: bool) -> bool {
    contains_plain_credential(bytes, is_complete)
        // A credential may lie in the part that was not decompressed.
        || decompress_body(bytes)
            .is_some_and(|body| body.is_at_limit || contains_plain_credential(&body.bytes, body.is_complete))
}

fn contains_plain_credential(bytes: &[u8], is_complete: bool) -> bool {
    let has_secrets = |text: &[u8]| !redact::find_secrets_in_part(text, is_complete).is_empty();
    // In UTF-16, every second byte of ASCII text is zero.
    let may_be_utf16 = || memchr::memchr_iter(0, bytes).count() >= bytes.len() / 4;
    let remove_zeros = || bytes.iter().copied().filter(|&byte| byte != 0).collect::<Vec<_>>();
    has_secrets(bytes) || (may_be_utf16() && has_secrets(&remove_zeros()))
}
