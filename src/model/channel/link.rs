//! An AMQP 1.0 link: its address and its credit.

use crate::base::{Name, PacketRef, PerSide, Side};
use crate::model::address::{Address, is_service_address};
use crate::model::frame_ref::FrameRef;
use crate::model::ids::ConsumerId;
use crate::wire::v10::{Attach, Destination, Flow};

/// A unidirectional route for messages within a session.
#[derive(Clone)]
pub struct Link {
    pub name: Name,
    /// The side that sends messages on the link.
    pub sender: Side,
    /// The address of the terminus at the broker.
    pub address: Option<Name>,
    /// The first of the two `attach` frames, if it is in the capture.
    pub attach_frame: Option<FrameRef>,
    /// The consumer that represents the link. It is null if the client is the sender.
    pub consumer: ConsumerId,
    /// The packet in which the credit reached zero, while it is zero.
    pub out_of_credit_since: Option<PacketRef>,
    /// The latest `flow` that granted credit, and the amount.
    pub last_credit: Option<(PacketRef, u32)>,
    /// Whether the credit is counted down from a value in the broker's state, because no `flow` has been captured.
    pub is_credit_reported: bool,
    /// Whether the receiver's latest `flow` had the drain flag, as that of a polling receiver does.
    pub is_drained: bool,
    /// Whether the link leads to a management node, a token node or a transaction coordinator.
    pub is_service: bool,
    /// The parsed form of `address`.
    pub(crate) route: Option<Address>,
    /// Whether one side has sent its `detach`.
    pub(crate) is_detaching: bool,
    pub(super) handles: PerSide<Option<u32>>,
    /// The sender's delivery count, modulo 2³².
    delivery_count: Option<u32>,
    /// The delivery count at which the credit is exhausted, modulo 2³².
    delivery_limit: Option<u32>,
    /// The credit that the receiver granted before the sender's initial delivery count was known.
    early_credit: Option<u32>,
}

impl Link {
    pub(crate) fn new(name: Name, sender: Side) -> Self {
        Self {
            name,
            sender,
            address: None,
            attach_frame: None,
            consumer: ConsumerId::default(),
            out_of_credit_since: None,
            last_credit: None,
            is_credit_reported: false,
            is_drained: false,
            is_service: false,
            route: None,
            is_detaching: false,
            handles: PerSide::default(),
            delivery_count: None,
            delivery_limit: None,
            early_credit: None,
        }
    }

    /// Creates a link whose `attach` is not in the capture. It is named after `handle`.
    pub(crate) fn from_handle(handle: u32, sender: Side) -> Self {
        Self::new(format!("handle {handle}").as_str().into(), sender)
    }

    /// Returns the number of messages that the sender may still send, if that is known.
    pub fn get_credit(&self) -> Option<u32> {
        // The counts are serial numbers, so their difference is signed.
        let credit = self.delivery_limit?.wrapping_sub(self.delivery_count?) as i32;
        Some(credit.max(0) as u32)
    }

    /// Returns the credit of the latest `flow` that granted any.
    pub(crate) fn get_last_granted_credit(&self) -> Option<u32> {
        self.last_credit.map(|(_, credit)| credit)
    }

    pub(crate) fn set_address(&mut self, address: &[u8]) {
        self.address = Some(address.into());
        self.route = Some(Address::parse(address));
        self.is_service |= is_service_address(address);
    }

    /// Applies an `attach` from `frame_sender`.
    pub(crate) fn apply_attach(&mut self, frame_sender: Side, attach: &Attach<'_>, packet_ref: PacketRef) {
        let address = match (self.sender, attach.target) {
            (Side::Client, Some(Destination::Target(target))) => target.address,
            (Side::Client, _) => None,
            (Side::Broker, _) => attach.source.and_then(|source| source.address),
        };
        if let Some(address) = address {
            self.set_address(address);
        }
        self.is_service |= matches!(attach.target, Some(Destination::Coordinator(_)));
        if frame_sender == self.sender {
            self.delivery_count = attach.initial_delivery_count;
            let initial_limit = self.delivery_count.map(|count| count.wrapping_add(self.early_credit.unwrap_or(0)));
            self.delivery_limit = self.delivery_limit.or(initial_limit);
        }
        self.update_credit_state(packet_ref);
    }

    /// Applies a `flow` from `frame_sender`. The link's sender sets the delivery count, and its receiver the credit
    /// (AMQP 1.0, section 2.6.7).
    #[inline]
    pub(crate) fn apply_flow(&mut self, frame_sender: Side, flow: &Flow<'_>, packet_ref: PacketRef) {
        self.discard_reported_credit();
        let delivery_count = flow.delivery_count.or(self.delivery_count);
        if frame_sender == self.sender {
            self.delivery_count = delivery_count;
        } else if let Some(credit) = flow.link_credit {
            // Until it has received the sender's `attach`, a receiver cannot state the count that its credit adds to.
            self.early_credit = delivery_count.is_none().then_some(credit);
            self.delivery_limit = delivery_count.map(|count| count.wrapping_add(credit));
            // Without the `attach`, the receiver's count is a lower bound of the sender's. The credit is then never
            // understated.
            if self.attach_frame.is_none()
                && let Some(received_count) = flow.delivery_count
                && self.delivery_count.is_none_or(|count| received_count.wrapping_sub(count) as i32 > 0)
            {
                self.delivery_count = Some(received_count);
            }
            self.is_drained = flow.drain;
            if credit > 0 {
                self.last_credit = Some((packet_ref, credit));
            }
        }
        self.update_credit_state(packet_ref);
    }

    /// Counts a delivery whose last `transfer` is in `packet_ref`.
    #[inline]
    pub(crate) fn record_delivery(&mut self, packet_ref: PacketRef) {
        if self.out_of_credit_since.is_some() {
            self.discard_reported_credit();
        }
        self.delivery_count = self.delivery_count.map(|count| count.wrapping_add(1));
        self.update_credit_state(packet_ref);
    }

    /// Sets the `credit` that the broker's state reports, unless the wire has shown any.
    pub(crate) fn set_reported_credit(&mut self, credit: u32, packet_ref: PacketRef) {
        if self.delivery_count.is_none() && self.delivery_limit.is_none() {
            self.is_credit_reported = true;
            self.delivery_count = Some(0);
            self.delivery_limit = Some(credit);
            self.update_credit_state(packet_ref);
        }
    }

    /// Discards the credit from the broker's state, which a `flow` replaces and a transfer beyond it contradicts.
    #[inline]
    fn discard_reported_credit(&mut self) {
        if self.is_credit_reported {
            self.is_credit_reported = false;
            self.delivery_count = None;
            self.delivery_limit = None;
        }
    }

    #[inline]
    fn update_credit_state(&mut self, packet_ref: PacketRef) {
        if self.get_credit() == Some(0) {
            self.out_of_credit_since.get_or_insert(packet_ref);
        } else {
            self.out_of_credit_since = None;
        }
    }
}
