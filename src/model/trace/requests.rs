//! Links RPC replies to their requests. An unanswered request is a record like that of a pending message.

use super::destinations::DestinationKind;
use super::log::{ANSWERED_INDEX, NewRecord, REPLIED_INDEX};
use super::message_trace::Hold;
use super::observation::{Observation, compute_call_identity};
use super::record::{RecordFlags, RecordId};
use super::route_cache::ChannelCache;
use super::step::{Step, StepKind};
use super::store::{TraceStore, create_origin};
use crate::base::Nanos;
use crate::model::digest::compute_digest;
use crate::model::ids::{PublisherId, TraceId};
use crate::model::message::TextField;

/// The time from the publish of a request to the delivery of its reply.
#[derive(Clone, Copy, Debug)]
pub struct RoundTrip {
    pub requester: PublisherId,
    pub duration: Nanos,
    /// The number of requests that this one represents. It is above 1 if the pending requests are sampled.
    pub weight: u32,
}

impl TraceStore {
    /// Starts to wait for the reply to the observed message `trace_id`, if it is a request. `publisher` is `None` if
    /// its publish is not in the capture. `has_reply_queue` returns whether the reply address is a known queue.
    #[inline(never)]
    pub(super) fn record_request(
        &mut self,
        observation: &Observation,
        trace_id: TraceId,
        publisher: Option<PublisherId>,
        channel_cache: &mut ChannelCache,
        has_reply_queue: impl FnOnce(&[u8]) -> bool,
    ) {
        let message = observation.message;
        let reply_address = message.get_text(TextField::ReplyTo);
        // A server copies the request's correlation id, or else its message id, into the reply's correlation id.
        let correlation_id = match message.get_text(TextField::CorrelationId) {
            [] => message.get_text(TextField::MessageId),
            correlation_id => correlation_id,
        };
        if correlation_id.is_empty() {
            return;
        }
        self.has_requests = true;
        let kind = DestinationKind::Request;
        let stream_key = compute_digest((kind, publisher));
        let destinations = &mut self.log.destinations;
        let record = NewRecord {
            trace_id,
            identity: compute_call_identity(correlation_id, reply_address),
            origin: create_origin(observation),
            destination_index: destinations.intern_unbound(kind, publisher.unwrap_or_default(), stream_key),
            publish_digest: 0,
            flags: RecordFlags::SECONDARY | publisher.map_or(RecordFlags::empty(), |_| RecordFlags::PUBLISHED),
        };
        self.log.append(&record, self.log.records.look_up(record.identity), &mut channel_cache.origin_index);
        if let Some(trace) = self.traces.get_mut(trace_id, observation.packet_ref.time) {
            trace.reply_hold = Some(if has_reply_queue(reply_address) { Hold::Pending } else { Hold::Possible });
        }
    }

    /// Returns the request to which the observed message is the reply, and whether it is the first reply to reach the
    /// stage `stage_index`. Requests with equal correlation ids are answered in order.
    #[inline]
    fn find_request(&mut self, observation: &Observation, stage_index: usize) -> Option<(RecordId, bool)> {
        if !self.has_requests || !observation.message.has_text(TextField::CorrelationId) {
            return None;
        }
        let message = observation.message;
        let identity =
            compute_call_identity(message.get_text(TextField::CorrelationId), message.get_text(TextField::RoutingKey));
        let first = self.log.records.look_up(identity).first?;
        let open_id = self.log.find_in_group(first, stage_index as u64, |log, id| {
            !log.is_copy_delivered(id, stage_index) && log.get_vhost_key(id).is_compatible_with(observation.vhost_key)
        });
        if let Some(id) = open_id {
            self.log.mark_copy_delivered(id, stage_index);
        }
        Some((open_id.or_else(|| self.log.find_newest(observation, identity, |_| true))?, open_id.is_some()))
    }

    /// Returns the request to which the observed publish is the reply.
    #[inline]
    pub(super) fn find_replied_request(&mut self, observation: &Observation) -> Option<TraceId> {
        self.find_request(observation, REPLIED_INDEX).map(|(id, _)| self.log.get_trace_id(id))
    }

    /// Appends a `Replied` step to the trace of the request, timed from the request's latest delivery.
    pub(super) fn trace_reply_publish(&mut self, observation: &Observation, request_id: TraceId, reply_id: TraceId) {
        let Some(request) = self.traces.get_mut(request_id, observation.packet_ref.time) else { return };
        let delivery = request.steps.iter().rfind(|step| step.kind.is_delivery());
        let elapsed = delivery.map(|delivery| observation.packet_ref.nanos_since(delivery.packet_ref));
        request.push_step(Step {
            number: reply_id.get_number(),
            elapsed,
            ..observation.create_step(StepKind::Replied)
        });
    }

    /// If the observed delivery of `reply_id` is a reply, returns its request, and the round trip if it is the first.
    #[inline]
    pub(super) fn record_reply_delivery(
        &mut self,
        observation: &Observation,
        reply_id: TraceId,
    ) -> Option<(TraceId, Option<RoundTrip>)> {
        let (id, is_first) = self.find_request(observation, ANSWERED_INDEX)?;
        let request_id = self.log.get_trace_id(id);
        if !is_first {
            return Some((request_id, None));
        }
        let round_trip = self.log.get_publication(id).map(|publication| RoundTrip {
            requester: publication.publisher,
            duration: observation.packet_ref.nanos_since(publication.packet_ref),
            weight: self.log.get_sample_weight(id),
        });
        if let Some(request) = self.traces.get_mut(request_id, observation.packet_ref.time) {
            let elapsed = round_trip.map(|round_trip| round_trip.duration);
            request.reply_hold = None;
            request.push_step(Step {
                number: reply_id.get_number(),
                elapsed,
                ..observation.create_step(StepKind::Answered)
            });
        }
        self.log.release_if_finished(id);
        Some((request_id, round_trip))
    }
}
