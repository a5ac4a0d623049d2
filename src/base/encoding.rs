//! Converts the bytes of a text file to UTF-8.
//!
//! A byte order mark selects UTF-8, UTF-16LE or UTF-16BE and is removed. A file without one is UTF-8. Malformed
//! sequences become U+FFFD.

use std::borrow::Cow;

use encoding_rs::UTF_8;

/// The result of [`decode_text`].
pub struct DecodedText<'a> {
    pub text: Cow<'a, str>,
    /// Whether `text` contains U+FFFD in place of a malformed sequence.
    pub is_malformed: bool,
}

/// Decodes a complete file. It does not copy valid UTF-8.
pub fn decode_text(bytes: &[u8]) -> DecodedText<'_> {
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    DecodedText { text, is_malformed }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "größe = \"😀\"\r\n";

    fn encode_variants() -> [Vec<u8>; 4] {
        let text_with_bom = format!("\u{feff}{TEXT}");
        [
            TEXT.into(),
            text_with_bom.as_bytes().into(),
            text_with_bom.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            text_with_bom.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ]
    }

    #[test]
    fn byte_order_mark_selects_the_encoding() {
        for bytes in encode_variants() {
            let decoded = decode_text(&bytes);
            assert_eq!(decoded.text, TEXT);
            assert!(!decoded.is_malformed);
        }
    }

    #[test]
    fn malformed_sequence_is_replaced_and_reported() {
        let decoded = decode_text(b"gr\xf6sse");
        assert_eq!(decoded.text, "gr\u{fffd}sse");
        assert!(decoded.is_malformed);
    }
}
