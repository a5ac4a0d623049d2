//! A frame that closes a connection, a channel or a link, and the values that its error text quotes.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use super::close_cause::{CloseCause, ErrorCode, classify_error};
use super::frame_ref::{ChannelCounters, FrameRef};
use super::method::{AmqpMethod, PerformativeId};
use crate::base::text::parse_number_after;
use crate::base::{Name, PacketRef, Side};
use crate::wire::v091::MethodId;

/// The range of the specification's error codes. Some clients close normally with 0 or with a code of their own.
const ERROR_CODES: Range<u16> = 300..600;
/// The condition that stands for the SASL codes `sys`, `sys-perm` and `sys-temp`.
pub(super) const SASL_SYSTEM_ERROR: &str = "system error";

/// A `connection.close` or `channel.close`, or an AMQP 1.0 `close`, `end`, `detach` or failed `sasl-outcome`.
#[derive(Clone, Debug)]
pub struct CloseFrame {
    pub packet_ref: PacketRef,
    pub sender: Side,
    pub method: AmqpMethod,
    /// This is set only in AMQP 0-9-1.
    pub reply_code: Option<u16>,
    /// The error condition, which is set only in AMQP 1.0.
    pub condition: Option<Name>,
    /// The reply text or error description, without any raw frame bytes that it quoted.
    pub reply_text: Name,
    /// The method that the frame's `class_id` and `method_id` name as the cause.
    pub failing_method: Option<MethodId>,
    /// The client's frame that caused the close, and the number of that frame's channel.
    pub offending_frame: Option<(FrameRef, u16)>,
    /// The counters of the closed channel at the time of this frame.
    pub counters: ChannelCounters,
}

impl CloseFrame {
    /// Creates a close without a reply code, a condition or a text.
    pub(super) fn new(packet_ref: PacketRef, sender: Side, method: AmqpMethod) -> Self {
        Self {
            packet_ref,
            sender,
            method,
            reply_code: None,
            condition: None,
            reply_text: Name::default(),
            failing_method: None,
            offending_frame: None,
            counters: ChannelCounters::default(),
        }
    }

    pub fn is_error(&self) -> bool {
        self.condition.is_some() || self.reply_code.is_some_and(|code| ERROR_CODES.contains(&code))
    }

    /// Returns the reason for the close.
    pub fn get_cause(&self) -> CloseCause {
        let is_login_response = self.method == PerformativeId::SaslOutcome.into()
            || self.failing_method == Some(MethodId::ConnectionStartOk);
        let code = match (self.reply_code, &self.condition) {
            (_, Some(condition)) => ErrorCode::Condition(condition),
            (Some(code), None) if self.is_error() => ErrorCode::Reply(code),
            _ => return CloseCause::Normal,
        };
        match classify_error(code, &self.reply_text) {
            CloseCause::Other if is_login_response => CloseCause::LoginRefused,
            cause => cause,
        }
    }

    /// Returns whether this is a `sasl-outcome` that reports a fault of the broker, and not wrong credentials.
    pub fn is_sasl_system_error(&self) -> bool {
        self.condition.as_deref() == Some(SASL_SYSTEM_ERROR.as_bytes())
    }

    /// Returns the delivery tag that the close reports as unknown.
    pub fn get_unknown_tag(&self) -> Option<u64> {
        // Brokers differ in whether they quote the tag.
        let tag = ["tag ", "tag '"].into_iter().find_map(|marker| parse_number_after(&self.reply_text, marker));
        tag.filter(|_| self.get_cause() == CloseCause::UnknownTag)
    }

    /// Returns the acknowledgement timeout that the text of a [`CloseCause::AckTimeout`] states.
    pub fn get_ack_timeout(&self) -> Option<Duration> {
        parse_number_after(&self.reply_text, "used: ").map(Duration::from_millis)
    }

    /// Returns the first single-quoted name that follows `marker` in `reply_text`. For the marker `"exchange "` and
    /// RabbitMQ's text "no exchange 'x' in vhost '/'", that is `x`.
    pub fn find_quoted_name(&self, marker: &str) -> Option<&[u8]> {
        let remaining = memchr::memmem::find_iter(&self.reply_text, marker.as_bytes())
            .find_map(|offset| self.reply_text[offset + marker.len()..].strip_prefix(b"'"))?;
        // Quotes within the name are not escaped, so it ends at a quote before a separator, or else at the last quote.
        let length = remaining.windows(2).position(|pair| matches!(pair, b"' " | b"':"));
        Some(&remaining[..length.or_else(|| memchr::memrchr(b'\'', remaining))?])
    }
}

/// Formats the condition or the reply code, followed by the text.
impl fmt::Display for CloseFrame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.reply_text.is_empty() { "" } else { " " };
        match (&self.condition, self.reply_code) {
            (Some(condition), _) => write!(f, "{condition}{separator}{}", self.reply_text),
            (None, Some(code)) => write!(f, "{code}{separator}{}", self.reply_text),
            (None, None) => self.reply_text.fmt(f),
        }
    }
}
