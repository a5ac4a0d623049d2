//! The syntax tree of a filter, and its evaluation.

use std::cmp::Ordering;

use super::fields::Field;
use super::record::{FieldValue, Predicate, Record};

/// The right operand of a comparison, in each type that it can be interpreted as.
#[derive(Clone, Debug)]
pub struct Literal {
    pub text: Vec<u8>,
    /// The numeric value, if there is one. `false` and `true` are 0 and 1.
    pub number: Option<f64>,
}

impl Literal {
    /// Returns the ordering of `value` relative to this literal, or `None` if they are not comparable.
    fn compare_value(&self, value: FieldValue<'_>) -> Option<Ordering> {
        match value {
            FieldValue::Text(text) => Some(text.cmp(&self.text)),
            FieldValue::Number(number) => number.partial_cmp(&self.number?),
            FieldValue::Flag(flag) => f64::from(u8::from(flag)).partial_cmp(&self.number?),
            FieldValue::Opaque => None,
        }
    }
}

/// One of the operators `<`, `<=`, `>` and `>=`, as a test of how the field's value is ordered relative to the literal.
pub type OrderOperator = fn(Ordering) -> bool;

/// A condition on a single value of a field.
#[derive(Clone, Debug)]
pub enum Comparison {
    /// Any value but `false` matches.
    Present,
    OneOf(Vec<Literal>),
    Order(OrderOperator, Literal),
    Contains(Vec<u8>),
    Matches(regex::bytes::Regex),
}

impl Comparison {
    fn matches_value(&self, value: FieldValue<'_>) -> bool {
        match (self, value) {
            (Self::Present, _) => !matches!(value, FieldValue::Flag(false)),
            (Self::OneOf(literals), _) => {
                literals.iter().any(|literal| literal.compare_value(value) == Some(Ordering::Equal))
            }
            // Text is ordered numerically against a number, since properties such as `expiration` hold numbers as text.
            (Self::Order(operator, literal), FieldValue::Text(text)) if literal.number.is_some() => {
                let number = std::str::from_utf8(text).ok().and_then(|text| text.parse().ok());
                number.and_then(|number| literal.compare_value(FieldValue::Number(number))).is_some_and(operator)
            }
            (Self::Order(operator, literal), _) => literal.compare_value(value).is_some_and(operator),
            (Self::Contains(needle), FieldValue::Text(text)) => memchr::memmem::find(text, needle).is_some(),
            (Self::Matches(pattern), FieldValue::Text(text)) => pattern.is_match(text),
            (Self::Contains(_) | Self::Matches(_), _) => false,
        }
    }
}

/// A boolean expression over the fields of a [`Record`].
#[derive(Clone, Debug)]
pub enum Expression {
    /// At least one value of the field matches.
    AnyValue(Field, Comparison),
    /// The field is present and none of its values matches.
    NoValue(Field, Comparison),
    Not(Box<Self>),
    And(Vec<Self>),
    Or(Vec<Self>),
}

impl Expression {
    pub fn evaluate(&self, record: &dyn Record) -> bool {
        let has_match = |field, comparison: &Comparison| {
            record.matches_any_value(field, &Predicate(&|value| comparison.matches_value(value)))
        };
        match self {
            Self::AnyValue(field, comparison) => has_match(field, comparison),
            Self::NoValue(field, comparison) => {
                record.matches_any_value(field, &Predicate(&|_| true)) && !has_match(field, comparison)
            }
            Self::Not(operand) => !operand.evaluate(record),
            Self::And(operands) => operands.iter().all(|operand| operand.evaluate(record)),
            Self::Or(operands) => operands.iter().any(|operand| operand.evaluate(record)),
        }
    }

    /// Returns whether the expression can have the `expected` result for `record`, if each comparison of a field for
    /// which `is_known` is false can have either result.
    pub fn can_evaluate_to(&self, expected: bool, record: &dyn Record, is_known: &dyn Fn(&Field) -> bool) -> bool {
        let can_operand_match = |operand: &Self| operand.can_evaluate_to(expected, record, is_known);
        match (self, expected) {
            (Self::AnyValue(field, _) | Self::NoValue(field, _), _) => {
                !is_known(field) || self.evaluate(record) == expected
            }
            (Self::Not(operand), _) => operand.can_evaluate_to(!expected, record, is_known),
            (Self::And(operands), true) | (Self::Or(operands), false) => operands.iter().all(can_operand_match),
            (Self::And(operands), false) | (Self::Or(operands), true) => operands.iter().any(can_operand_match),
        }
    }

    /// Returns whether the expression refers to a field that satisfies `is_match`.
    pub fn uses_field(&self, is_match: fn(&Field) -> bool) -> bool {
        match self {
            Self::AnyValue(field, _) | Self::NoValue(field, _) => is_match(field),
            Self::Not(operand) => operand.uses_field(is_match),
            Self::And(operands) | Self::Or(operands) => operands.iter().any(|operand| operand.uses_field(is_match)),
        }
    }
}
