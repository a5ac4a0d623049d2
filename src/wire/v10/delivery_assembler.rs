//! Tracks the deliveries in progress in one direction.
//!
//! A delivery can span several transfer frames, and the frames of different links can interleave (AMQP 1.0, section
//! 2.6.14).

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use super::composites::{Attach, Destination, Performative, Transfer};
use super::fields::Role;
use super::message;
use super::message_assembler::MessageAssembler;
use crate::base::{Limit, PacketRef};
use crate::wire::error::FramingError;
use crate::wire::frame_emitter::{FrameEmitter, FrameMetadata, StreamContext};
use crate::wire::sink::DecoderEvent;

/// Identifies a link in one direction. The links of a session are adjacent in the sort order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct LinkKey {
    channel: u16,
    handle: u32,
}

/// Assembles the messages of all links in one direction.
#[derive(Default)]
pub struct DeliveryAssembler {
    /// The message to which the current transfer frame belongs. Its buffers are reused for consecutive messages.
    pub(super) current: MessageAssembler,
    /// The messages that wait for another transfer frame. There are at most [`Limit::Transfers`].
    unfinished: BTreeMap<LinkKey, MessageAssembler>,
    /// The links whose message bodies are security tokens. There are at most [`Limit::Transfers`].
    token_links: BTreeSet<LinkKey>,
}

impl DeliveryAssembler {
    /// Makes the message of `transfer` the current one, so that the frame's payload can be pushed to it.
    #[inline(always)]
    pub(super) fn start_transfer(
        &mut self,
        channel: u16,
        transfer: &Transfer,
        packet_ref: PacketRef,
        body_prefix_length: usize,
    ) {
        let link = LinkKey { channel, handle: transfer.handle };
        let unfinished = if self.unfinished.is_empty() { None } else { self.unfinished.remove(&link) };
        match unfinished {
            // A different delivery id means that the end of the unfinished delivery was not captured.
            Some(message) if transfer.delivery_id.is_none() || transfer.delivery_id == message.delivery_id => {
                self.current = message;
            }
            _ => self.current.start_message(transfer.delivery_id, packet_ref, body_prefix_length),
        }
        self.current.apply_transfer_flags(transfer);
    }

    /// Updates the deliveries after the frame with `performative` has been emitted.
    #[inline(always)]
    pub(super) fn handle_frame_end(
        &mut self,
        metadata: &FrameMetadata,
        performative: &Performative,
        emitter: &mut FrameEmitter<impl StreamContext>,
    ) {
        let get_link = |handle| LinkKey { channel: metadata.channel, handle };
        match performative {
            Performative::Transfer(Transfer { aborted: true, .. }) => {}
            Performative::Transfer(Transfer { handle, more: true, .. }) => {
                if self.unfinished.len() < Limit::Transfers.get_value() {
                    self.unfinished.insert(get_link(*handle), std::mem::take(&mut self.current));
                } else {
                    emitter.emit_framing_error(
                        metadata.packet_ref,
                        metadata.location,
                        FramingError::Limit(Limit::Transfers),
                    );
                }
            }
            Performative::Transfer(Transfer { handle, .. }) => self.emit_message(get_link(*handle), metadata, emitter),
            Performative::Attach(attach) => {
                let link = get_link(attach.handle);
                self.remove_links(link..=link);
                if is_token_sender(attach) && self.token_links.len() < Limit::Transfers.get_value() {
                    self.token_links.insert(link);
                }
            }
            Performative::Detach(detach) => self.remove_links(get_link(detach.handle)..=get_link(detach.handle)),
            Performative::End(_) => self.remove_links(get_link(0)..=get_link(u32::MAX)),
            _ => {}
        }
    }

    /// Emits the current message, whose last transfer frame has `metadata`.
    #[inline(never)]
    fn emit_message(
        &mut self,
        link: LinkKey,
        metadata: &FrameMetadata,
        emitter: &mut FrameEmitter<impl StreamContext>,
    ) {
        let is_token_link = self.token_links.contains(&link);
        self.current.finish_message(link.channel, link.handle, is_token_link, |message| {
            emitter.context.emit_event(metadata.packet_ref, DecoderEvent::Message(message));
        });
        if let Some(limit) = self.current.reached_limit {
            emitter.emit_framing_error(metadata.packet_ref, metadata.location, FramingError::Limit(limit));
        }
    }

    fn remove_links(&mut self, links: RangeInclusive<LinkKey>) {
        self.unfinished.extract_if(links.clone(), |_, _| true).for_each(drop);
        self.token_links.extract_if(links, |_| true).for_each(drop);
    }

    /// Marks every unfinished message as incomplete. Call this when frames were lost, which can belong to any of them.
    pub fn mark_all_incomplete(&mut self) {
        for message in self.unfinished.values_mut() {
            message.mark_incomplete();
        }
    }
}

/// Returns whether `attach` opens a link that sends security tokens to a claims-based security node.
fn is_token_sender(attach: &Attach) -> bool {
    attach.role == Role::Sender
        && matches!(attach.target, Some(Destination::Target(target)) if target.address.is_some_and(message::is_token_address))
}
