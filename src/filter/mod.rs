//! The filter language of `-Y` and of the UI. A filter selects what is shown or checked, and never affects the
//! analysis.
//!
//! A [`Filter`] is evaluated against a [`Record`], which resolves each [`Field`] to zero or more values. Frames and
//! messages have one resolver each, over [`FrameView`] and [`MessageView`]. The live types and the rows of the history
//! both implement these traits, so `-Y` and the UI select the same frames and messages.

mod connection_view;
mod error;
mod expression;
mod fields;
mod frame_view;
mod lexer;
mod message_view;
mod parser;
mod record;
mod report_record;

pub use connection_view::ConnectionView;
pub use error::FilterParseError;
use expression::Expression;
pub use fields::{FIELDS, Field, Scope};
use frame_view::FrameResolver;
pub use frame_view::{FrameView, LiveFrame};
use message_view::MessageResolver;
pub use message_view::{MessageRoute, MessageView};
pub use record::Record;
pub use report_record::ReportRecord;

use crate::model::Model;
use crate::pipeline::FrameEvent;
use crate::rules::Finding;

/// A parsed filter. The default filter is empty and matches everything.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    expression: Option<Expression>,
}

impl Filter {
    /// Parses `text`, which may use only the fields that exist in `scope`. A quoted string, or a single word that
    /// cannot be a misspelled field, is a search.
    pub fn parse(text: &str, scope: Scope) -> Result<Self, FilterParseError> {
        let can_be_field = |byte: u8| byte.is_ascii_alphabetic() || b"_.".contains(&byte);
        let is_search = !text.trim().bytes().all(can_be_field);
        Ok(Self { expression: parser::parse_filter(text, scope, is_search)? })
    }

    /// Like [`Self::parse`], but every single word that names no field is a search. The UI shows which applies.
    pub fn parse_interactive(text: &str, scope: Scope) -> Result<Self, FilterParseError> {
        Ok(Self { expression: parser::parse_filter(text, scope, true)? })
    }

    /// Returns whether the filter is a search for one word.
    pub fn is_search(&self) -> bool {
        matches!(self.expression, Some(Expression::AnyValue(Field::Text, _)))
    }

    pub fn is_empty(&self) -> bool {
        self.expression.is_none()
    }

    /// Returns whether the model must retain message properties for this filter.
    pub fn needs_properties(&self) -> bool {
        self.uses_field(|field| matches!(field, Field::Header(_) | Field::Wire(_) | Field::Text))
    }

    /// Returns whether the model must retain message bodies for this filter.
    pub fn needs_bodies(&self) -> bool {
        self.uses_field(|field| matches!(field, Field::Body | Field::Text))
    }

    /// Returns whether the filter refers to a field that names a connection, a client, a queue or an exchange.
    pub fn uses_names(&self) -> bool {
        self.uses_field(Field::is_name)
    }

    /// Returns whether the names of `record` allow a match, whatever the values of the other fields.
    pub fn matches_names(&self, record: &dyn Record) -> bool {
        self.can_match(record, &Field::is_name)
    }

    /// Returns whether `finding` matches, or could match by a value that it discarded at its limit.
    pub fn may_match_finding(&self, model: &Model, finding: &Finding) -> bool {
        self.can_match(&ReportRecord::Finding(model, finding), &|field| report_record::has_all_values(finding, field))
    }

    fn can_match(&self, record: &dyn Record, is_known: &dyn Fn(&Field) -> bool) -> bool {
        self.expression.as_ref().is_none_or(|expression| expression.can_evaluate_to(true, record, is_known))
    }

    fn uses_field(&self, is_match: fn(&Field) -> bool) -> bool {
        self.expression.as_ref().is_some_and(|expression| expression.uses_field(is_match))
    }

    #[inline]
    pub fn matches_record(&self, record: &dyn Record) -> bool {
        self.expression.as_ref().is_none_or(|expression| expression.evaluate(record))
    }

    /// A frame or a message that precedes the window of `--since` matches no filter.
    #[inline]
    pub fn matches_frame(&self, model: &Model, frame: &impl FrameView) -> bool {
        !model.window.is_before(frame.get_packet_ref().time) && self.matches_record(&FrameResolver { model, frame })
    }

    /// Evaluates the filter on the frame that the pipeline has just applied to `model`.
    #[inline]
    pub fn matches_frame_event(&self, model: &Model, event: &FrameEvent<'_>) -> bool {
        self.matches_frame(model, &LiveFrame { model, event })
    }

    #[inline]
    pub fn matches_message(&self, model: &Model, message: &impl MessageView) -> bool {
        !model.window.has_ended_before(message.get_steps().last().map(|step| step.packet_ref))
            && self.matches_record(&MessageResolver { model, message })
    }
}
