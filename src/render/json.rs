//! Writes JSON that is safe to print: terminal control and bidirectional formatting characters are escaped.

use std::borrow::Cow;
use std::fmt::Write as _;
use std::io::{self, BufWriter, Write};

use serde::Serialize;

use crate::base::text::{is_plain_ascii, is_unsafe_char};
use crate::wire::{Field, Value};

const PRETTY_BUFFER_BYTES: usize = 64 << 10;
/// The lowest control character that `serde_json` does not escape.
const ASCII_DELETE: u8 = 0x7f;

/// Serializes `value` as indented JSON with a trailing newline.
pub fn to_pretty_json(value: &impl Serialize) -> String {
    let mut json = Vec::new();
    write_pretty_json(&mut json, value).expect("serialized maps must have string keys");
    String::from_utf8(json).expect("serde_json must produce valid UTF-8")
}

/// Streams `value` to `output` as indented JSON with a trailing newline.
pub fn write_pretty_json(output: impl Write, value: &impl Serialize) -> io::Result<()> {
    let mut output = BufWriter::with_capacity(PRETTY_BUFFER_BYTES, EscapingWriter(output));
    serde_json::to_writer_pretty(&mut output, value)?;
    output.write_all(b"\n")?;
    output.flush()
}

/// Applies [`escape_unsafe_characters`] to each write.
///
/// No write may end within a UTF-8 sequence. That holds behind a `BufWriter`, because `serde_json` writes whole
/// characters and `BufWriter` does not split a write.
struct EscapingWriter<W>(W);

impl<W: Write> Write for EscapingWriter<W> {
    fn write(&mut self, json: &[u8]) -> io::Result<usize> {
        self.0.write_all(&escape_unsafe_characters(json))?;
        Ok(json.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Replaces the unsafe characters that `serde_json` leaves in `json` with `\uXXXX` escapes.
///
/// Such characters can occur only inside strings, so `json` does not have to be parsed.
pub fn escape_unsafe_characters(json: &[u8]) -> Cow<'_, [u8]> {
    // Unlike `any`, a fold has no early exit, so the compiler can vectorize it.
    if json.iter().fold(0, |max_byte, &byte| byte.max(max_byte)) < ASCII_DELETE {
        return Cow::Borrowed(json);
    }
    let mut escaped = String::with_capacity(json.len());
    for character in String::from_utf8_lossy(json).chars() {
        if character >= char::from(ASCII_DELETE) && is_unsafe_char(character) {
            _ = write!(escaped, "\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    Cow::Owned(escaped.into())
}

/// Appends a compact JSON object to a buffer without escaping its keys.
///
/// Every member is written with a trailing comma, and [`Self::end_object`] removes the last one.
pub struct JsonObjectWriter<'a> {
    output: &'a mut Vec<u8>,
    /// Whether the object is a member of another object, and so needs a trailing comma itself.
    is_nested: bool,
}

impl<'a> JsonObjectWriter<'a> {
    #[inline]
    pub fn new(output: &'a mut Vec<u8>) -> Self {
        output.push(b'{');
        Self { output, is_nested: false }
    }

    #[inline]
    fn write_parts(&mut self, parts: &[&[u8]]) {
        for part in parts {
            self.output.extend_from_slice(part);
        }
    }

    #[inline(always)]
    pub fn write_number(&mut self, key: impl AsRef<[u8]>, number: u64) {
        self.write_parts(&[b"\"", key.as_ref(), b"\":", itoa::Buffer::new().format(number).as_bytes(), b","]);
    }

    /// Writes a string member. The caller guarantees that `text` needs no escaping.
    #[inline(always)]
    pub fn write_plain_string(&mut self, key: impl AsRef<[u8]>, text: impl AsRef<[u8]>) {
        self.write_parts(&[b"\"", key.as_ref(), b"\":\"", text.as_ref(), b"\","]);
    }

    /// Writes a member whose `value` is serialized and escaped by `serde_json`.
    #[inline(always)]
    pub fn write_value(&mut self, key: impl AsRef<[u8]>, value: &impl Serialize) -> io::Result<()> {
        self.write_parts(&[b"\"", key.as_ref(), b"\":"]);
        serde_json::to_writer(&mut *self.output, value)?;
        self.output.push(b',');
        Ok(())
    }

    /// Writes `field` as a member. Its name must come from the specification, not from the wire, as it is not escaped.
    #[inline(always)]
    pub fn write_field(&mut self, field: Field<'_>) -> io::Result<()> {
        let Field { name, value, .. } = field;
        match value {
            Value::Unsigned(number) => self.write_number(name, number),
            Value::Bool(flag) => self.write_parts(&[b"\"", name, if flag { b"\":true," } else { b"\":false," }]),
            Value::Text(text) if is_plain_ascii(text) => self.write_plain_string(name, text),
            _ => self.write_value(name, &value)?,
        }
        Ok(())
    }

    /// Starts a nested object. The caller must call [`Self::end_object`] on the returned writer.
    #[inline]
    pub fn begin_object(&mut self, key: &str) -> JsonObjectWriter<'_> {
        self.write_parts(&[b"\"", key.as_bytes(), b"\":"]);
        JsonObjectWriter { is_nested: true, ..JsonObjectWriter::new(self.output) }
    }

    #[inline]
    pub fn end_object(self) {
        self.output.pop_if(|last_byte| *last_byte == b',');
        self.output.extend_from_slice(if self.is_nested { b"}," } else { b"}" });
    }
}
