//! The state that all streams of an extract share, and the redaction of decoded content.

use std::io;

use super::allowlist::FieldScope;
use super::pseudonymizer::Pseudonymizer;
use super::redaction_policy::PseudonymPolicy;
use super::streams::{ScrubbedStreams, StreamOffset};
use crate::base::redact;
use crate::wire::redact::{Redactor, ValueEncoding};
use crate::wire::{Field, Frame, Value, v10};

/// The application data that is kept with its credentials replaced. By default, it is pseudonymized.
#[derive(Clone, Copy)]
pub struct KeptContent {
    pub bodies: bool,
    /// The values of application headers and client properties.
    pub headers: bool,
}

impl KeptContent {
    /// Names what an extract overwrites.
    pub fn describe_overwritten(self) -> &'static str {
        match (self.bodies, self.headers) {
            (false, false) => "credentials, bodies and header values",
            (false, true) => "recognized credentials and bodies",
            (true, false) => "recognized credentials, header values, and binary or incomplete bodies",
            (true, true) => "recognized credentials, and binary or incomplete bodies",
        }
    }
}

/// The origin of a body, which determines how much of it may be kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BodyRole {
    Application,
    /// A request to the management node or to a transaction coordinator, which is part of the protocol.
    Control,
    /// A token, or a body with missing bytes, which may have held the name that identifies a credential.
    Unsearchable,
}

/// The output streams, the pseudonymization key and the memory accounting of an extract.
pub struct ScrubContext {
    pub streams: ScrubbedStreams,
    kept_content: KeptContent,
    /// The total size of the incomplete messages that are buffered, over all streams.
    pub buffered_size_bytes: u64,
    /// The number of messages that exceeded the limit on `buffered_size_bytes`.
    pub oversized_message_count: u64,
    pseudonymizer: Pseudonymizer,
    /// The reusable buffer for the copy that a [`Redactor`] needs.
    copy_buffer: Vec<u8>,
}

impl ScrubContext {
    pub fn new(streams: ScrubbedStreams, kept_content: KeptContent) -> io::Result<Self> {
        Ok(Self {
            streams,
            kept_content,
            buffered_size_bytes: 0,
            oversized_message_count: 0,
            pseudonymizer: Pseudonymizer::new()?,
            copy_buffer: Vec::new(),
        })
    }

    /// Writes the payload of a method, a content header or a performative at `position`, with its secrets replaced.
    #[inline]
    pub fn write_redacted_payload(&mut self, position: StreamOffset, frame: &Frame<'_>) {
        frame.payload.clone_into(&mut self.copy_buffer);
        let scope = self.get_allowlist_scope(FieldScope::from_frame(frame));
        let policy = PseudonymPolicy::new(&self.pseudonymizer, scope).with_login_from(frame.content);
        Redactor::new(frame.payload, &mut self.copy_buffer, policy).redact_frame(frame);
        self.streams.write_bytes(position, &self.copy_buffer);
    }

    /// Returns the `encoded` non-body sections of an AMQP 1.0 message, with their secrets replaced.
    pub fn redact_sections(&mut self, encoded: &[u8]) -> &[u8] {
        encoded.clone_into(&mut self.copy_buffer);
        let policy = PseudonymPolicy::new(&self.pseudonymizer, self.get_allowlist_scope(FieldScope::MessageSections));
        Redactor::new(encoded, &mut self.copy_buffer, policy).redact_sections(encoded);
        &self.copy_buffer
    }

    #[inline]
    fn get_allowlist_scope(&self, scope: FieldScope) -> Option<FieldScope> {
        (!self.kept_content.headers).then_some(scope)
    }

    /// Replaces the secrets in `body` if it may be kept and that can be done in place, and otherwise replaces all of it
    /// with a pseudonym.
    ///
    /// `is_encoded` means that `body` consists of AMQP 1.0 sections. Such a body is kept only if it is a single
    /// section, which can be traversed. An AMQP 0-9-1 body may also be such a section.
    pub fn scrub_body(&mut self, body: &mut [u8], is_encoded: bool, role: BodyRole) {
        let may_keep = role == BodyRole::Control || (role == BodyRole::Application && self.kept_content.bodies);
        if may_keep
            && let Some(value) = v10::parse_body_value(body)
            && (role == BodyRole::Control || can_redact_in_place(value))
        {
            let scope = self.get_allowlist_scope(FieldScope::from_management_body(value));
            let policy = PseudonymPolicy::new(&self.pseudonymizer, scope.filter(|_| role == BodyRole::Control));
            (*body).clone_into(&mut self.copy_buffer);
            Redactor::new(body, &mut self.copy_buffer, policy)
                .redact_fields([Field { name: &[], value, raw: body }], ValueEncoding::V10);
            body.copy_from_slice(&self.copy_buffer);
        } else if may_keep && !is_encoded && !redact::is_binary(body) {
            for range in redact::find_secrets(body) {
                if redact::follows_json_key(body, range.start) {
                    self.pseudonymizer.replace_with_json_number(&mut body[range]);
                } else {
                    self.pseudonymizer.replace_credential(&mut body[range]);
                }
            }
        } else {
            self.pseudonymizer.replace_body(body, is_encoded);
        }
    }
}

/// Returns whether a [`Redactor`] finds every credential that the display of the AMQP 1.0 body `value` hides.
fn can_redact_in_place(value: Value<'_>) -> bool {
    // Serialization hides what the redactor does. The display then redacts the result as JSON text.
    let is_fully_redacted = |json: Vec<u8>| redact::redact_secrets(&json) == json;
    !contains_binary(value) && serde_json::to_vec(&value).is_ok_and(is_fully_redacted)
}

fn contains_binary(value: Value<'_>) -> bool {
    value.as_text().is_some_and(redact::is_binary)
        || value.as_items().iter_unredacted().any(|item| contains_binary(item.value))
}
