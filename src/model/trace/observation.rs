//! One appearance of a message on the wire, and the keys by which it is correlated with others.

use std::num::NonZeroU64;

use super::identity::Identity;
use super::step::{MethodKind, Step, StepKind};
use crate::base::PacketRef;
use crate::model::digest::{combine_digests, compute_digest, digest_bytes};
use crate::model::ids::{ChannelId, ChannelRef, VhostKey};
use crate::model::message::{DIRECT_REPLY_TO, Message, TextField};

/// Unrelated programs are likely to send equal bodies that are shorter than this, such as "ping".
const MIN_DISTINCTIVE_BODY_SIZE: u64 = 16;

/// A message in a publish, a delivery or a return, with the channel and the packet that carried it.
#[derive(Clone, Copy)]
pub struct Observation<'a> {
    pub message: &'a Message,
    pub vhost_key: VhostKey,
    pub channel_ref: ChannelRef,
    pub channel_id: ChannelId,
    pub packet_ref: PacketRef,
    pub method_kind: MethodKind,
    /// The delivery tag or the confirm number, or 0 if there is neither.
    pub number: u64,
}

/// The digest of an exchange name and a routing key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RouteDigest(u64);

impl RouteDigest {
    #[inline]
    pub(super) fn new(exchange: &[u8], routing_key: &[u8]) -> Self {
        let key_digest = digest_bytes(strip_direct_reply_suffix(routing_key));
        Self(if exchange.is_empty() { key_digest } else { combine_digests(digest_bytes(exchange), key_digest) })
    }
}

/// The digests by which a message is looked up. None depends on the broker or the virtual host.
#[derive(Clone, Copy)]
pub(super) struct MessageKeys {
    /// Identifies the message on any route.
    pub content: u64,
    pub identity: Identity,
}

impl Observation<'_> {
    #[inline]
    pub(super) fn create_step(&self, kind: StepKind) -> Step {
        Step {
            kind,
            method_kind: self.method_kind,
            packet_ref: self.packet_ref,
            channel_ref: self.channel_ref,
            queue: None,
            number: self.number,
            elapsed: None,
            detail: None,
        }
    }

    #[inline]
    pub(super) fn has_message_id(&self) -> bool {
        self.message.has_text(TextField::MessageId)
    }

    #[inline]
    pub(super) fn has_identifier(&self) -> bool {
        self.has_message_id() || self.message.has_text(TextField::CorrelationId)
    }

    /// Returns whether an equal message from an unrelated source is unlikely.
    pub(super) fn is_distinctive(&self) -> bool {
        self.has_identifier() || self.message.metadata.size_bytes >= MIN_DISTINCTIVE_BODY_SIZE
    }

    /// Returns whether the message has one copy, because the default exchange routes it by its only routing key.
    #[inline]
    pub(super) fn has_single_copy(&self) -> bool {
        !self.message.has_text(TextField::Exchange) && !self.message.metadata.has_extra_routing_keys
    }

    #[inline]
    pub(super) fn compute_route_digest(&self) -> RouteDigest {
        RouteDigest::new(self.message.get_text(TextField::Exchange), self.message.get_text(TextField::RoutingKey))
    }

    /// Returns `None` if the message has no id and an end of its body is missing from the capture.
    #[inline]
    pub(super) fn compute_keys(&self, route: RouteDigest) -> Option<MessageKeys> {
        let metadata = &self.message.metadata;
        let content = match self.message.get_text(TextField::MessageId) {
            [] => combine_digests(
                digest_bytes(self.message.get_text(TextField::CorrelationId)),
                metadata.affix_digest?.get(),
            ),
            message_id => combine_digests(digest_bytes(message_id), metadata.size_bytes),
        };
        Some(MessageKeys { content, identity: self.compute_identity(content, route) })
    }

    /// Computes the identity that the message, whose content key is `content_key`, has on `route`.
    #[inline]
    pub(super) fn compute_identity(&self, content_key: u64, route: RouteDigest) -> Identity {
        let metadata = &self.message.metadata;
        let body_digest = metadata.body_digest.map(NonZeroU64::get);
        if self.has_message_id() {
            Identity::new(combine_digests(content_key, route.0), body_digest, Some(metadata.headers_digest))
        } else {
            Identity::new(combine_digests(content_key ^ metadata.headers_digest, route.0), body_digest, None)
        }
    }

    /// Digests what must also be equal for a publish to repeat an earlier one with the same identity.
    #[inline]
    pub(super) fn compute_publish_digest(&self) -> u16 {
        let metadata = &self.message.metadata;
        let correlation_digest = match self.message.get_text(TextField::CorrelationId) {
            [] => 0,
            correlation_id => digest_bytes(correlation_id),
        };
        // The identity has the low bits of `headers_digest`.
        ((metadata.headers_digest ^ metadata.extensions_digest ^ correlation_digest) >> (u64::BITS - u16::BITS)) as u16
    }
}

/// Computes the identity that an RPC request shares with its reply. `reply_address` is the request's `reply_to`, or the
/// reply's routing key.
pub(super) fn compute_call_identity(correlation_id: &[u8], reply_address: &[u8]) -> Identity {
    Identity::new(compute_digest((correlation_id, strip_direct_reply_suffix(reply_address))), Some(0), None)
}

/// Removes the suffix that RabbitMQ appends to the direct reply-to address to identify the requester.
#[inline]
fn strip_direct_reply_suffix(address: &[u8]) -> &[u8] {
    if address.starts_with(DIRECT_REPLY_TO) { DIRECT_REPLY_TO } else { address }
}
