//! The part of a body that a frame or a message shows, together with the bytes that precede it.

use std::borrow::Cow;

use super::decoded::{DecodedBody, has_binary_label};
use super::opaque;
use crate::base::redact::{self, REDACTION_PLACEHOLDER};
use crate::base::text::contains_substring;
use crate::model::{Message, Model};
use crate::pipeline::FrameEvent;
use crate::wire::{Body, FrameContent, v10};

/// The maximum ratio of the bytes that are searched for a frame to its size. It keeps the time for a body of very
/// many frames linear.
const MAX_CONTEXT_RATIO: usize = 128;

/// A range of the bytes of a body.
///
/// A credential can start in one frame and end in the next, so the bytes of a frame are searched together with all
/// those before it. If these were not retained or not captured, the whole frame is hidden.
#[derive(Clone, Copy)]
pub struct BodyExcerpt<'a> {
    /// The body from its start to the end of the excerpt, or `None` if that is not available.
    prefix: Option<&'a [u8]>,
    /// The offset of the excerpt in the body.
    start: usize,
    /// Whether `prefix` is the whole body.
    is_complete: bool,
    /// The source of the content type and the content encoding.
    message: Option<&'a Message>,
}

impl<'a> BodyExcerpt<'a> {
    /// Creates the excerpt of the first `bytes` of a body, which has no further bytes if `is_complete`.
    #[inline]
    pub fn from_prefix(bytes: &'a [u8], is_complete: bool, message: Option<&'a Message>) -> Self {
        Self { prefix: Some(bytes), start: 0, is_complete, message }
    }

    /// Creates the excerpt that the model has retained for `message`, which requires a nonzero `body_limit` option.
    #[inline]
    pub fn from_message(message: &'a Message) -> Self {
        Self::from_prefix(message.get_body(), message.is_body_complete(), Some(message))
    }

    /// Returns the payload of an AMQP 0-9-1 body frame, or the body of the AMQP 1.0 message that a transfer completes,
    /// up to the `body_limit` option.
    #[inline]
    pub fn from_frame(model: &'a Model, event: &FrameEvent<'a>) -> Option<Self> {
        let (body, bytes) = match event.frame.content {
            FrameContent::Body(body) => (body, body.prefix),
            _ => {
                let transferred = event.message.filter(|transferred| !transferred.is_secret)?;
                (&transferred.body, transferred.get_readable_head())
            }
        };
        let retained = &bytes[..bytes.len().min(model.options.body_limit)];
        let is_complete = retained.len() == bytes.len() && body.prefix.len() >= body.size as usize;
        let message = event.context.get_message(model);
        let is_only_frame = message.is_some_and(|message| message.metadata.size_bytes == u64::from(body.size));
        Some(if is_only_frame || event.message.is_some() {
            Self::from_prefix(retained, is_complete, message)
        } else {
            Self::from_fragment(retained, body, message)
        })
    }

    /// Creates the excerpt of the `retained` bytes of `frame`, which is not known to be the only frame of its body.
    #[inline(never)]
    fn from_fragment(retained: &'a [u8], frame: &Body<'_>, message: Option<&'a Message>) -> Self {
        let hidden = Self { prefix: None, start: 0, is_complete: false, message };
        let Some(message) = message else {
            // The content header was not captured, or this is a proxy's copy of a message.
            let is_document = retained.len() == frame.size as usize
                && retained.starts_with(b"{")
                && serde_json::from_slice::<serde::de::IgnoredAny>(retained).is_ok();
            return if is_document { Self::from_prefix(retained, true, None) } else { hidden };
        };
        // The model appends a frame to the retained body only if no byte before it is missing. A frame that equals
        // the end of that body by chance shows only bytes that an earlier frame has shown.
        let prefix = message.get_body();
        let is_complete = message.is_body_complete();
        let is_affordable = is_complete || prefix.len() <= MAX_CONTEXT_RATIO * frame.size as usize;
        match is_affordable.then(|| prefix.strip_suffix(retained)).flatten() {
            Some(preceding) => Self { prefix: Some(prefix), start: preceding.len(), is_complete, ..hidden },
            None => hidden,
        }
    }

    /// Returns the bytes as they were on the wire. They may be shown only if [`Self::redact_bytes`] returns `None`.
    #[inline]
    pub fn get_original_bytes(&self) -> &'a [u8] {
        self.prefix.map_or(&[], |prefix| &prefix[self.start..])
    }

    #[inline]
    pub fn is_whole_body(&self) -> bool {
        self.is_complete && self.start == 0
    }

    /// Returns whether [`Self::decode_content`] depends on a content type or encoding of a binary format.
    #[inline]
    pub fn needs_content_type(&self) -> bool {
        self.start == 0 && redact::is_binary(self.get_original_bytes()) && has_binary_label(self.message)
    }

    /// Returns the text that replaces the bytes, or `None` if they contain no credential.
    ///
    /// Text keeps its form. A binary body becomes its decoded content as JSON.
    #[inline]
    pub fn redact_bytes(&self) -> Option<Vec<u8>> {
        let Some(prefix) = self.prefix else { return Some(REDACTION_PLACEHOLDER.into()) };
        if redact::is_binary(prefix) {
            return self.redact_binary(prefix);
        }
        let mut secrets = redact::find_secrets_in_part(prefix, self.is_complete);
        secrets.retain_mut(|range| {
            *range = range.start.saturating_sub(self.start)..range.end.saturating_sub(self.start);
            range.end > 0
        });
        (!secrets.is_empty()).then(|| redact::redact_ranges(self.get_original_bytes(), secrets).into_owned())
    }

    #[inline(never)]
    fn redact_binary(&self, prefix: &[u8]) -> Option<Vec<u8>> {
        let has_credential = opaque::contains_credential(prefix, self.is_complete);
        if self.start > 0 {
            return has_credential.then(|| REDACTION_PLACEHOLDER.into());
        }
        // Decoding can reveal a credential that the encoded bytes do not.
        let is_decodable = has_binary_label(self.message)
            || (v10::parse_body_value(prefix).is_some() && redact::may_contain_secrets(prefix));
        if !has_credential && !is_decodable {
            return None;
        }
        let content = match DecodedBody::from_bytes(prefix, self.is_complete, self.message).content {
            serde_json::Value::String(text) => text,
            content => content.to_string(),
        };
        (has_credential || contains_substring(content.as_bytes(), REDACTION_PLACEHOLDER)).then(|| content.into_bytes())
    }

    /// Returns the value of the filter field `body`, with which a filter cannot probe for a credential.
    pub fn get_searchable_bytes(&self) -> Cow<'a, [u8]> {
        self.redact_bytes().map_or(self.get_original_bytes().into(), Cow::Owned)
    }

    /// Decodes the excerpt for display. A later frame of a body cannot be decoded alone, so it is text or Base64.
    pub fn decode_content(&self) -> DecodedBody {
        match self.prefix {
            Some(prefix) if self.start == 0 => DecodedBody::from_bytes(prefix, self.is_complete, self.message),
            _ => DecodedBody::from_redacted_fragment(&self.get_searchable_bytes(), !self.is_complete),
        }
    }
}
