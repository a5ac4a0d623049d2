//! Decoded field values of both protocol versions, and their text and JSON forms.
//!
//! Values borrow from the frame that contains them. A credential is decoded as [`Value::Secret`], which has no content,
//! and `Display` and `Serialize` redact the credentials that are embedded in text.

use std::borrow::Cow;
use std::fmt::{self, Display};

use base64::Engine;
use serde::ser::{Serialize, SerializeMap, Serializer};

use crate::base::text::SanitizedText;
use crate::base::{Timestamp, redact};

/// The Unix time of 2200-01-01. Later timestamps are displayed as plain numbers, since they are not plausible dates.
const MAX_DATE_SECONDS: u64 = 7_258_118_400;

/// The value of a method argument, a property, a performative field, or an item of a map or list.
#[derive(Clone, Copy, Debug)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Signed(i64),
    Unsigned(u64),
    Float(f32),
    Double(f64),
    /// An AMQP 0-9-1 decimal, whose value is `digits / 10^scale`.
    Decimal {
        scale: u8,
        digits: i32,
    },
    /// An AMQP 0-9-1 timestamp in seconds since the Unix epoch. Some clients send milliseconds instead.
    Timestamp(u64),
    /// An AMQP 1.0 timestamp in milliseconds since the Unix epoch.
    TimestampMillis(i64),
    Char(char),
    Uuid(&'a [u8; 16]),
    /// A string or symbol. It is not validated as UTF-8.
    Text(&'a [u8]),
    /// A peer's error text, which may quote the bytes of a frame. See [`redact_reply_text`].
    ReplyText(&'a [u8]),
    Bytes(&'a [u8]),
    Map(Items<'a>),
    List(Items<'a>),
    /// A credential, whose content is withheld.
    Secret,
}

impl<'a> Value<'a> {
    /// Returns the bytes of a string or a binary, without redacting them.
    pub fn as_text(self) -> Option<&'a [u8]> {
        match self {
            Self::Text(text) | Self::Bytes(text) => Some(text),
            _ => None,
        }
    }

    /// Returns an integer or a timestamp, if it fits an `i64`.
    pub fn as_integer(self) -> Option<i64> {
        match self {
            Self::Signed(number) | Self::TimestampMillis(number) => Some(number),
            Self::Unsigned(number) | Self::Timestamp(number) => number.try_into().ok(),
            _ => None,
        }
    }

    /// Returns the items of a map or a list. Any other value has none.
    pub fn as_items(self) -> Items<'a> {
        match self {
            Self::Map(items) | Self::List(items) => items,
            _ => Items::EMPTY,
        }
    }

    /// Returns whether the value is null, false, zero or empty. One-line summaries omit such values.
    pub fn is_blank(self) -> bool {
        match self {
            Self::Null | Self::Bool(false) | Self::Unsigned(0) | Self::Text([]) | Self::ReplyText([]) => true,
            Self::Map(items) => items.is_empty(),
            _ => false,
        }
    }
}

/// A value with its name and its encoded bytes.
#[derive(Clone, Copy, Debug)]
pub struct Field<'a> {
    /// The field name or map key. It is empty for a list element.
    pub name: &'a [u8],
    pub value: Value<'a>,
    /// The encoded value, including its type tag and length. It is not redacted.
    pub raw: &'a [u8],
}

impl Field<'_> {
    /// Replaces the value with [`Value::Secret`] if it `is_secret`, unless it only says whether it is set.
    #[inline]
    fn into_redacted(mut self, is_secret: bool) -> Self {
        if is_secret && !matches!(self.value, Value::Null | Value::Bool(_)) {
            self.value = Value::Secret;
        }
        self
    }
}

/// An iterator that decodes the items of a map or list on demand. It yields [`Value::Secret`] for a sensitive name.
#[derive(Clone, Copy, Debug)]
pub struct Items<'a> {
    /// The encoded items that have not been read yet.
    pub(super) remaining: &'a [u8],
    pub(super) read_item: ReadItemFn,
    /// State for `read_item`: an array's element type, a composite's descriptor, or a table's dialect.
    pub(super) type_code: u8,
    /// State for `read_item`: the index of the next field, or the number of zero-width elements left.
    pub(super) index: u8,
    /// Whether the previous item was the name of a credential that the next item holds.
    pub(super) follows_label: bool,
}

/// Decodes the next item and advances past it. Returns `None` if no further item can be decoded.
pub(super) type ReadItemFn = for<'a> fn(&mut Items<'a>) -> Option<Field<'a>>;

impl<'a> Items<'a> {
    pub const EMPTY: Self = Self::new(&[], |_| None);

    #[inline]
    pub(super) const fn new(encoded: &'a [u8], read_item: ReadItemFn) -> Self {
        Self { remaining: encoded, read_item, type_code: 0, index: 0, follows_label: false }
    }

    pub fn is_empty(&self) -> bool {
        self.remaining.is_empty()
    }

    /// Returns the value of the first entry called `name`, or [`Value::Secret`] if that name is sensitive.
    pub fn get(self, name: &str) -> Option<Value<'a>> {
        let field = self.iter_unredacted().find(|field| field.name == name.as_bytes())?;
        Some(field.into_redacted(redact::is_sensitive_name(field.name)).value)
    }

    /// Returns the value of the first entry called `name`, if it is a string or a binary.
    pub fn get_text(self, name: &str) -> Option<&'a [u8]> {
        self.get(name)?.as_text()
    }

    /// Iterates over the items including their credentials. The result is for matching and redaction, not for display.
    pub fn iter_unredacted(self) -> impl Iterator<Item = Field<'a>> {
        self.iter_with_reader(self.read_item)
    }

    /// Iterates like [`Self::iter_unredacted`] with a statically known `read_item`, which the compiler can inline.
    #[inline]
    pub(super) fn iter_with_reader(
        self,
        read_item: impl Fn(&mut Self) -> Option<Field<'a>>,
    ) -> impl Iterator<Item = Field<'a>> {
        UnredactedItems { items: self, read_item }
    }

    /// Returns the next item without redacting it, and whether its name or the item before it marks it as a credential.
    #[inline]
    pub(super) fn read_classified_item(&mut self) -> Option<(Field<'a>, bool)> {
        if self.remaining.is_empty() {
            return None;
        }
        let field = (self.read_item)(self)?;
        let is_labelled = self.follows_label && (field.name.is_empty() || field.name.eq_ignore_ascii_case(b"value"));
        self.follows_label = matches!(field.value, Value::Text(text) if redact::labels_next_value(field.name, text));
        Some((field, is_labelled || redact::is_sensitive_name(field.name)))
    }

    /// Returns the bytes that have been read since `self.remaining` was `start`.
    #[inline]
    pub(super) fn get_consumed_bytes(&self, start: &'a [u8]) -> &'a [u8] {
        &start[..start.len() - self.remaining.len()]
    }
}

impl<'a> Iterator for Items<'a> {
    type Item = Field<'a>;

    #[inline]
    fn next(&mut self) -> Option<Field<'a>> {
        self.read_classified_item().map(|(field, is_secret)| field.into_redacted(is_secret))
    }
}

/// The iterator that [`Items::iter_with_reader`] returns.
struct UnredactedItems<'a, ReadItem> {
    items: Items<'a>,
    read_item: ReadItem,
}

impl<'a, ReadItem: Fn(&mut Items<'a>) -> Option<Field<'a>>> Iterator for UnredactedItems<'a, ReadItem> {
    type Item = Field<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Field<'a>> {
        if self.items.is_empty() { None } else { (self.read_item)(&mut self.items) }
    }
}

/// Redacts the frame bytes that a broker quotes in its error `text`, because they can be a login.
pub fn redact_reply_text(text: &[u8]) -> Cow<'_, [u8]> {
    redact::redact_ranges(text, redact::find_erlang_binaries(text))
}

impl Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Null => f.write_str("null"),
            Self::Bool(flag) => flag.fmt(f),
            // `Timestamp` displays microseconds, so the digits below each type's resolution are removed.
            Self::TimestampMillis(millis) if (0..MAX_DATE_SECONDS as i64 * 1000).contains(&millis) => {
                f.write_str(&Timestamp::from_nanos(millis as u64 * 1_000_000).to_string().replace("000Z", "Z"))
            }
            Self::Timestamp(seconds @ ..MAX_DATE_SECONDS) => {
                f.write_str(&Timestamp::from_nanos(seconds * 1_000_000_000).to_string().replace(".000000", ""))
            }
            Self::Signed(number) | Self::TimestampMillis(number) => number.fmt(f),
            Self::Unsigned(number) | Self::Timestamp(number) => number.fmt(f),
            Self::Float(number) => number.fmt(f),
            Self::Double(number) => number.fmt(f),
            Self::Decimal { scale, digits } => write!(f, "{:.*}", scale.into(), decimal_to_f64(scale, digits)),
            Self::Char(character) => write!(f, "'{}'", SanitizedText(character.encode_utf8(&mut [0; 4]).as_bytes())),
            Self::Uuid(bytes) => write_uuid(f, bytes),
            Self::Text(text) | Self::Bytes(text) => {
                f.write_str("\"")?;
                SanitizedText(text).fmt(f)?;
                f.write_str("\"")
            }
            Self::ReplyText(text) => write!(f, "\"{}\"", SanitizedText(&redact_reply_text(text))),
            Self::Secret => f.write_str(redact::REDACTION_PLACEHOLDER),
            Self::Map(items) | Self::List(items) => {
                let is_map = matches!(self, Self::Map(_));
                f.write_str(if is_map { "{" } else { "[" })?;
                for (index, item) in items.enumerate() {
                    if index > 0 {
                        f.write_str(", ")?;
                    }
                    if is_map {
                        write!(f, "{}: ", SanitizedText(item.name))?;
                    }
                    item.value.fmt(f)?;
                }
                f.write_str(if is_map { "}" } else { "]" })
            }
        }
    }
}

/// Writes `bytes` as hexadecimal groups of 8, 4, 4, 4 and 12 digits.
fn write_uuid(f: &mut fmt::Formatter<'_>, bytes: &[u8; 16]) -> fmt::Result {
    for (index, byte) in bytes.iter().enumerate() {
        let separator = if matches!(index, 4 | 6 | 8 | 10) { "-" } else { "" };
        write!(f, "{separator}{byte:02x}")?;
    }
    Ok(())
}

fn decimal_to_f64(scale: u8, digits: i32) -> f64 {
    f64::from(digits) / 10_f64.powi(scale.into())
}

/// Text that is valid UTF-8 becomes a string. Other text becomes `{"base64": "..."}`, so that no byte is lost.
impl Serialize for Value<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Null => serializer.serialize_unit(),
            Self::Bool(flag) => serializer.serialize_bool(flag),
            Self::Signed(number) | Self::TimestampMillis(number) => serializer.serialize_i64(number),
            Self::Char(character) => serializer.serialize_char(character),
            Self::Uuid(_) => serializer.collect_str(self),
            Self::Unsigned(number) | Self::Timestamp(number) => serializer.serialize_u64(number),
            Self::Float(number) => serializer.serialize_f32(number),
            Self::Double(number) => serializer.serialize_f64(number),
            Self::Decimal { scale, digits } => serializer.serialize_f64(decimal_to_f64(scale, digits)),
            Self::ReplyText(text) => SanitizedText(&redact_reply_text(text)).serialize(serializer),
            Self::Secret => serializer.serialize_str(redact::REDACTION_PLACEHOLDER),
            Self::Map(items) => serializer.collect_map(items.map(|item| (SanitizedText(item.name), item.value))),
            Self::List(items) => serializer.collect_seq(items.map(|item| item.value)),
            Self::Text(bytes) | Self::Bytes(bytes) => {
                let bytes = redact::redact_secrets(bytes);
                if let Ok(text) = std::str::from_utf8(&bytes) {
                    return serializer.serialize_str(text);
                }
                let mut map = serializer.serialize_map(Some(1))?;
                map.serialize_entry("base64", &base64::engine::general_purpose::STANDARD.encode(bytes))?;
                map.end()
            }
        }
    }
}
