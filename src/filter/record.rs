//! The interface between an expression and the data that it is evaluated on.

use std::time::Duration;

use super::fields::Field;
use crate::base::{PacketRef, redact};
use crate::model::Model;
use crate::wire::{self, Value};

/// One value of a field. Durations are numbers in seconds, and sizes are numbers in bytes.
#[derive(Clone, Copy)]
pub enum FieldValue<'a> {
    Text(&'a [u8]),
    Number(f64),
    Flag(bool),
    /// A value that is present but cannot be compared: a table or a credential.
    Opaque,
}

/// Anything that a filter can select.
pub trait Record {
    /// Returns whether any value of `field` satisfies `predicate`. A field that the record lacks has no values.
    fn matches_any_value(&self, field: &Field, predicate: &Predicate<'_>) -> bool;
}

/// A condition on one [`FieldValue`], with a method to apply it to each type of source data.
pub struct Predicate<'a>(pub(super) &'a dyn Fn(FieldValue<'_>) -> bool);

impl Predicate<'_> {
    pub(super) fn test_value(&self, value: FieldValue<'_>) -> bool {
        (self.0)(value)
    }

    pub(super) fn test_flag(&self, flag: bool) -> bool {
        self.test_value(FieldValue::Flag(flag))
    }

    pub(super) fn test_number(&self, number: impl Into<u64>) -> bool {
        self.test_value(FieldValue::Number(number.into() as f64))
    }

    pub(super) fn test_duration(&self, duration: Duration) -> bool {
        self.test_value(FieldValue::Number(duration.as_secs_f64()))
    }

    /// Tests `text` that this program produced, and that therefore needs no redaction.
    pub(super) fn test_str(&self, text: &str) -> bool {
        self.test_value(FieldValue::Text(text.as_bytes()))
    }

    /// Tests `text` from the wire after redacting it, so that a filter cannot probe for a credential.
    pub(super) fn test_wire_text(&self, text: &[u8]) -> bool {
        self.test_value(FieldValue::Text(&redact::redact_secrets(text)))
    }

    /// Tests the wire text of a field that may be absent.
    pub(super) fn test_optional_text(&self, text: Option<&[u8]>) -> bool {
        text.is_some_and(|text| self.test_wire_text(text))
    }

    /// Tests the packet number of `packet_ref` if `field` is [`Field::Packet`], and otherwise its capture-relative
    /// time.
    pub(super) fn test_packet_ref(&self, field: &Field, packet_ref: PacketRef, model: &Model) -> bool {
        match field {
            Field::Packet => self.test_number(packet_ref.packet_id.get_number()),
            _ => self.test_duration(packet_ref.time.duration_since(model.start_time)),
        }
    }

    /// Tests the values of those `wire_fields` that are called `name`.
    pub(super) fn test_named_field<'a>(
        &self,
        mut wire_fields: impl Iterator<Item = wire::Field<'a>>,
        name: &[u8],
    ) -> bool {
        wire_fields.any(|wire_field| wire_field.name == name && self.test_wire_value(wire_field.value))
    }

    /// Tests the values of `wire_fields` as they are displayed, including those in nested tables and lists.
    pub(super) fn test_displayed_values<'a>(&self, mut wire_fields: impl Iterator<Item = wire::Field<'a>>) -> bool {
        wire_fields.any(|wire_field| self.test_displayed_value(wire_field.value))
    }

    fn test_displayed_value(&self, value: Value<'_>) -> bool {
        match value {
            Value::Map(mut items) | Value::List(mut items) => items.any(|item| self.test_displayed_value(item.value)),
            Value::Null | Value::Secret => false,
            Value::Text(_) | Value::Bytes(_) | Value::ReplyText(_) => self.test_wire_value(value),
            scalar => self.test_str(&scalar.to_string()),
        }
    }

    /// Tests a decoded AMQP value. A null counts as absent, and a list counts as one value per element.
    fn test_wire_value(&self, value: Value<'_>) -> bool {
        match value {
            Value::Null => false,
            Value::Bool(flag) => self.test_flag(flag),
            Value::Text(text) | Value::Bytes(text) => self.test_wire_text(text),
            Value::ReplyText(text) => self.test_wire_text(&wire::redact_reply_text(text)),
            Value::List(mut items) => items.any(|item| self.test_wire_value(item.value)),
            Value::Map(_) | Value::Secret => self.test_value(FieldValue::Opaque),
            scalar => {
                if let Some(integer) = scalar.as_integer() {
                    return self.test_value(FieldValue::Number(integer as f64));
                }
                // Floats and decimals compare as they are displayed, so that an `f32` of 1.1 equals the literal `1.1`.
                let displayed = scalar.to_string();
                match displayed.parse() {
                    Ok(number) => self.test_value(FieldValue::Number(number)),
                    Err(_) => self.test_str(&displayed),
                }
            }
        }
    }
}
