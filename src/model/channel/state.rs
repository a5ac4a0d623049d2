//! A channel from its opening to its end, and the transitions that involve more than one of its parts.

use std::ops::RangeInclusive;

use foldhash::HashMap;

use super::confirm_tracker::{ConfirmTracker, UnconfirmedPublish, UnnumberedPublishes};
use super::content_assembler::ContentAssembler;
use super::delivery_tracker::DeliveryTracker;
use super::link::Link;
use super::publish_routes::PublishRoutes;
use super::request_queue::{Request, RequestQueue};
use super::session::Session;
use crate::base::{Name, PacketRef, PerSide, Side, Timestamp};
use crate::model::close::CloseFrame;
use crate::model::facts::{Fact, FactSource, FactSources};
use crate::model::frame_ref::{ChannelCounters, FrameRef};
use crate::model::ids::{ChannelRef, ConnectionId, ConsumerId, QueueId};
use crate::model::message::Message;
use crate::model::method::AmqpMethod;
use crate::model::settlement::Delivery;
use crate::model::stats::MessageTotals;
use crate::wire::v091::MethodId;

/// The mechanism by which the broker acknowledges the publishes of a channel.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    serde::Serialize,
    schemars::JsonSchema,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schemars(rename = "Mode")]
pub enum ChannelMode {
    /// The channel's opening is not in the capture, and no later frame has shown its mode.
    #[default]
    Unknown,
    Plain,
    Confirms,
    Transactions,
}

impl ChannelMode {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// An AMQP 0-9-1 channel or an AMQP 1.0 session. A channel number that is opened again belongs to a new `Channel`.
#[derive(Default)]
pub struct Channel {
    pub connection: ConnectionId,
    pub channel_ref: ChannelRef,
    /// The first captured frame of the channel.
    pub first_seen: PacketRef,
    /// The frame that opened the channel. It is `None` if it is not in the capture, or the tags have been reset since.
    pub opened: Option<PacketRef>,
    /// The latest frame that concerned a message or the topology. Setting the mode or the prefetch does not count.
    pub last_used: PacketRef,
    pub last_publish: Option<PacketRef>,
    pub last_delivery: Option<PacketRef>,
    /// The first close frame, or the first one with an error if both sides sent one.
    pub close: Option<Box<CloseFrame>>,
    pub ended: Option<PacketRef>,
    pub mode: ChannelMode,
    /// The prefetch count of consumers that start from now on. Zero means no limit, and `None` unknown.
    pub prefetch: Option<u16>,
    /// The prefetch count that all consumers of the channel share. Zero means no limit, and `None` unknown.
    pub shared_prefetch: Option<u16>,
    /// The sources of `mode`, of the prefetch counts and of the confirm numbering.
    pub sources: FactSources,
    /// The time of the broker's state, and the number of unacked deliveries that it reports for a midstream channel.
    pub reported_unacked: Option<(Timestamp, u32)>,
    /// Whether the channel was added because the broker's state lists it, and not because of a frame.
    pub is_reported: bool,
    /// The latest `basic.qos`.
    pub last_qos: Option<PacketRef>,
    /// The consumers that have not been evicted, oldest first.
    pub consumers: Vec<ConsumerId>,
    pub totals: MessageTotals,
    pub deliveries: DeliveryTracker,
    pub confirms: ConfirmTracker,
    /// The number of deliveries that were known to need an ack when the channel ended.
    pub unacked_at_end: u64,
    /// The number of publishes that awaited a confirm when the channel ended.
    pub unconfirmed_at_end: u64,
    /// The latest client frame that the broker has answered. The broker has processed all frames before it.
    pub last_answered: Option<PacketRef>,
    /// The latest AMQP 1.0 `detach` with an error.
    pub last_link_error: Option<PacketRef>,
    /// Whether the channel's tags have been dropped because of `Limit::UnsettledTags`.
    pub has_overflowed: bool,
    /// The connection's synchronization transition counts when the channel last had a frame.
    pub(crate) sync_transition_counts: PerSide<u32>,
    /// This is allocated on first use and freed when the channel is released.
    pub(crate) open_state: Option<Box<OpenChannelState>>,
}

/// The state that only an open channel needs. It is boxed so that closed channels, which stay in reports, are small.
#[derive(Default)]
pub struct OpenChannelState {
    pub assemblers: PerSide<ContentAssembler>,
    pub requests: RequestQueue,
    pub publish_routes: PublishRoutes,
    pub consumers_by_tag: HashMap<Name, ConsumerId>,
    /// The consumer of the latest `basic.deliver`. Comparing its tag first saves a hash lookup for most deliveries.
    pub last_consumer: ConsumerId,
    /// The consumers that represent `basic.get`, by their `queue` and `needs_ack` fields.
    pub polling_consumers: HashMap<(Option<QueueId>, Option<bool>), ConsumerId>,
    /// The queue that an empty queue name refers to in AMQP 0-9-1.
    pub last_declared_queue: Name,
    /// The number of publishes since the last commit or rollback, if the channel may be in transaction mode.
    pub uncommitted_publish_count: u64,
    pub session: Session,
}

impl OpenChannelState {
    /// Returns the state in `slot`, allocating it if necessary.
    ///
    /// `Option::get_or_insert_default` would reserve stack space for a whole `OpenChannelState` in every caller.
    #[inline(always)]
    pub fn get_or_create(slot: &mut Option<Box<Self>>) -> &mut Self {
        #[cold]
        #[inline(never)]
        fn create_state(slot: &mut Option<Box<OpenChannelState>>) -> &mut OpenChannelState {
            slot.insert(Box::default())
        }
        match slot {
            Some(state) => state,
            None => create_state(slot),
        }
    }
}

impl Channel {
    pub fn get_number(&self) -> u16 {
        self.channel_ref.channel
    }

    #[inline]
    pub fn get_counters(&self) -> ChannelCounters {
        ChannelCounters { published: self.totals.published, settled: self.totals.settled }
    }

    /// Returns whether the broker has sent a close frame, after which it ignores the client's frames.
    #[inline]
    pub fn is_closed_by_broker(&self) -> bool {
        self.close.as_ref().is_some_and(|close| close.sender == Side::Broker)
    }

    /// Returns whether the channel is known only from the broker's state.
    pub fn is_unobserved(&self) -> bool {
        let MessageTotals { published, delivered, settled, .. } = self.totals;
        self.is_reported
            && self.last_used == self.first_seen
            && self.close.is_none()
            && published + delivered + settled == 0
    }

    /// Counts the publishes that followed the frame because of which the broker closed the channel.
    pub fn count_discarded_publishes(&self) -> u64 {
        let Some(close) = self.close.as_ref().filter(|close| close.sender == Side::Broker && close.is_error()) else {
            return 0;
        };
        let counters = close.offending_frame.as_ref().map_or(close.counters, |(frame_ref, _)| frame_ref.counters);
        self.totals.published.saturating_sub(counters.published)
    }

    /// Counts the publishes of the open transaction.
    pub fn count_uncommitted_publishes(&self) -> u64 {
        match &self.open_state {
            Some(state) if self.mode == ChannelMode::Transactions => state.uncommitted_publish_count,
            _ => 0,
        }
    }

    /// Iterates over the deliveries that are known to be outstanding, oldest first.
    pub fn iter_unacked(&self) -> impl DoubleEndedIterator<Item = &Delivery> {
        self.deliveries.iter_unacked()
    }

    /// Iterates over the client's requests that await a response, oldest first.
    pub fn iter_unanswered_requests(&self) -> impl Iterator<Item = &FrameRef> {
        self.open_state.iter().flat_map(|state| state.requests.iter_unanswered())
    }

    /// Iterates over the attached links of an AMQP 1.0 session.
    pub fn iter_links(&self) -> impl Iterator<Item = &Link> {
        self.open_state.iter().flat_map(|state| state.session.iter_links())
    }

    /// Returns the latest message that `sender` has started to send. It may be incomplete.
    pub fn get_message(&self, sender: Side) -> Option<&Message> {
        self.open_state.as_ref().map(|state| &state.assemblers[sender].message)
    }

    /// Returns the assembler of a `sender` that has just completed a message.
    #[inline]
    pub(crate) fn get_completed_content(&self, sender: Side) -> &ContentAssembler {
        let state = self.open_state.as_ref().expect("open_state holds the message that has just been completed");
        &state.assemblers[sender]
    }

    #[inline(always)]
    pub(crate) fn get_open_state(&mut self) -> &mut OpenChannelState {
        OpenChannelState::get_or_create(&mut self.open_state)
    }

    /// Describes a frame of this channel, with the current message counts.
    pub(crate) fn create_frame_ref(
        &self,
        packet_ref: PacketRef,
        method: impl Into<AmqpMethod>,
        detail: String,
    ) -> FrameRef {
        FrameRef { counters: self.get_counters(), ..FrameRef::new(packet_ref, method, detail) }
    }

    /// Sets the initial state of a channel whose opening is `first_seen`.
    pub(crate) fn mark_opened(&mut self) {
        self.opened = Some(self.first_seen);
        self.mode = ChannelMode::Plain;
        self.prefetch = Some(0);
        self.shared_prefetch = Some(0);
    }

    /// Sets the initial state of a channel whose opening is not in the capture, so that a message may be in progress.
    pub(crate) fn mark_midstream(&mut self) {
        for side in Side::BOTH {
            self.get_open_state().assemblers[side].mark_desynchronized();
        }
    }

    /// Applies a `basic.qos` with `prefetch_count`.
    pub(crate) fn set_prefetch(&mut self, prefetch_count: u16, is_global: bool, packet_ref: PacketRef) {
        self.last_qos = Some(packet_ref);
        if is_global {
            self.shared_prefetch = Some(prefetch_count);
        } else {
            self.prefetch = Some(prefetch_count);
            // RabbitMQ removes the shared limit whenever a per-consumer limit is set.
            self.shared_prefetch = Some(0);
        }
    }

    /// Marks both prefetch counts as unknown.
    pub(crate) fn clear_prefetch(&mut self) {
        self.prefetch = None;
        self.shared_prefetch = None;
    }

    /// Applies a `confirm.select`. A repeated one does not restart the numbering, so the numbering is known only if
    /// the channel is known not to have been in confirm mode.
    pub(crate) fn enable_confirms(&mut self) {
        if self.mode == ChannelMode::Plain {
            self.confirms.start_numbering();
        }
        if self.mode != ChannelMode::Confirms {
            self.confirms.unnumbered = None;
        }
        self.mode = ChannelMode::Confirms;
    }

    /// Records that the broker has answered the AMQP 0-9-1 publish with the confirm `number` in `packet_ref`.
    #[inline]
    pub(crate) fn record_confirm_response(&mut self, number: u64, packet_ref: PacketRef) {
        self.mode = ChannelMode::Confirms;
        // Zero stands for all publishes, and so says nothing about their numbers.
        if !self.confirms.is_numbering_exact() && number != 0 {
            self.confirms.infer_numbering(number, packet_ref);
            self.sources.set(Fact::ConfirmNumbering, FactSource::Inferred);
        }
    }

    /// Counts the publishes that are known to await a confirm.
    pub fn count_unconfirmed(&self) -> u64 {
        let unnumbered = self.get_unnumbered_unconfirmed().map_or(0, |publishes| publishes.count);
        self.confirms.unconfirmed.len() as u64 + unnumbered
    }

    /// Returns the publishes that have no confirm number, but await a confirm because no response has followed them.
    pub fn get_unnumbered_unconfirmed(&self) -> Option<UnnumberedPublishes> {
        self.confirms.unnumbered.filter(|_| self.mode == ChannelMode::Confirms)
    }

    /// Returns whether the confirm numbers are inferred from the broker's responses.
    #[inline]
    pub fn has_inferred_numbering(&self) -> bool {
        self.confirms.last_inferring_response.is_some()
    }

    /// Starts a transaction, after `tx.select` or `tx.commit`.
    pub(crate) fn start_transaction(&mut self) {
        self.mode = ChannelMode::Transactions;
        self.get_open_state().uncommitted_publish_count = 0;
    }

    /// Undoes the settlements of the open transaction, after `tx.rollback`.
    pub(crate) fn roll_back_settlements(&mut self) {
        self.totals.settled -= self.deliveries.count_uncommitted();
        self.deliveries.roll_back();
        // Settlements from before the mode was known were recorded as final, but may have been undone as well.
        if self.mode != ChannelMode::Transactions || self.opened.is_none() {
            self.deliveries.clear_history();
        }
        self.mode = ChannelMode::Transactions;
    }

    #[inline]
    pub(crate) fn record_publish(&mut self, packet_ref: PacketRef) {
        self.totals.published += 1;
        self.last_used = packet_ref;
        self.last_publish = Some(packet_ref);
    }

    #[inline]
    pub(crate) fn record_delivery(&mut self, packet_ref: PacketRef) {
        self.totals.delivered += 1;
        self.last_used = packet_ref;
        self.last_delivery = Some(packet_ref);
    }

    /// Removes the first unconfirmed publish in `numbers`, which the broker has answered, and advances the start of
    /// `numbers` past it.
    #[inline(always)]
    pub(crate) fn take_answered_publish(&mut self, numbers: &mut RangeInclusive<u64>) -> Option<UnconfirmedPublish> {
        let publish = self.confirms.unconfirmed.remove_first_in(numbers)?;
        self.last_answered = self.last_answered.max(Some(publish.packet_ref));
        Some(publish)
    }

    /// Removes the oldest request with `method`, which the broker has answered.
    pub(crate) fn take_answered_request(&mut self, method: AmqpMethod) -> Option<Request> {
        let request = self.get_open_state().requests.take_request(method)?;
        self.last_answered = self.last_answered.max(Some(request.frame_ref.packet_ref));
        Some(request)
    }

    /// Discards the state that frames from `sender` may have changed while they were missing from the capture.
    pub(crate) fn handle_gap(&mut self, sender: Side) {
        self.get_open_state().requests.clear_requests();
        match sender {
            Side::Broker => self.confirms.handle_broker_gap(),
            Side::Client => {
                self.confirms.stop_numbering();
                self.deliveries.handle_client_gap();
                self.clear_prefetch();
                if self.mode == ChannelMode::Plain {
                    self.mode = ChannelMode::Unknown;
                }
            }
        }
    }

    /// Returns the client's frame that caused the broker's `close`.
    pub(crate) fn find_offending_frame(&self, close: &CloseFrame) -> Option<FrameRef> {
        let state = self.open_state.as_ref()?;
        if let Some(tag) = close.get_unknown_tag() {
            let mut recorded = self.deliveries.iter_closed_tags().filter_map(|closed_tag| closed_tag.settlement);
            let settlement = state
                .requests
                .find_invalid_settlement(tag)
                .or_else(|| recorded.find(|settlement| settlement.tag == tag));
            settlement.map(|settlement| settlement.to_frame_ref())
        } else if close.failing_method == Some(MethodId::BasicPublish) {
            state.publish_routes.find_refused_publish(close, self.last_answered)
        } else {
            state.requests.find_refused_request(close).map(|request| request.frame_ref.clone())
        }
    }

    /// Counts the latest publishes that the broker did not accept: the one that it refused, and those it discarded.
    pub(crate) fn count_lost_publishes(&self) -> u64 {
        let offending_frame = self.close.as_ref().and_then(|close| close.offending_frame.as_ref());
        let has_refused_publish =
            offending_frame.is_some_and(|(frame_ref, _)| frame_ref.method == MethodId::BasicPublish.into());
        self.count_discarded_publishes() + u64::from(has_refused_publish)
    }

    /// Ends the channel with `unacked_count` deliveries that are known to need an ack.
    pub(crate) fn mark_ended(&mut self, packet_ref: PacketRef, unacked_count: u64) {
        self.deliveries.roll_back();
        self.ended = Some(packet_ref);
        self.unacked_at_end = unacked_count;
        self.unconfirmed_at_end = self.count_unconfirmed();
    }

    /// Frees the state that is needed only to interpret further frames.
    pub(crate) fn release_state(&mut self) {
        self.deliveries.clear_tags();
        self.confirms.clear_unconfirmed();
        self.open_state = None;
    }
}
