//! The requests of a channel that the broker has not answered.
//!
//! A request takes effect when the broker accepts it. If the broker closes the channel instead, the request is cited
//! as the cause.

use std::collections::VecDeque;
use std::fmt;

use smallvec::SmallVec;

use super::consumer::Consumer;
use crate::base::{Limit, Name};
use crate::model::close::CloseFrame;
use crate::model::frame_ref::FrameRef;
use crate::model::ids::ConsumerId;
use crate::model::method::AmqpMethod;
use crate::model::settlement::Settlement;
use crate::model::topology::{Arguments, Definition, Journal};
use crate::wire::v091::MethodId;

/// The number of settlements, and of requests that await no response, that a [`RequestQueue`] retains.
const MAX_PENDING: usize = 256;

/// The name of a queue or an exchange. A queue name is empty if the broker is to generate it.
#[derive(Clone)]
pub enum EntityName {
    Queue(Name),
    Exchange(Name),
}

impl EntityName {
    pub fn get_name(&self) -> &Name {
        match self {
            Self::Queue(name) | Self::Exchange(name) => name,
        }
    }
}

impl fmt::Display for EntityName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queue(name) => write!(f, "queue {name:?}"),
            Self::Exchange(name) => write!(f, "exchange {name:?}"),
        }
    }
}

/// A binding, by the names that a request uses.
pub struct NamedBinding {
    /// The name of the source exchange.
    pub source: Name,
    pub key: Name,
    pub destination: EntityName,
    pub arguments: Arguments,
}

/// A requested change of the topology.
pub enum TopologyChange {
    /// A declaration without a definition is passive: it only tests whether the entity exists.
    Declare(EntityName, Option<Definition>),
    Delete(EntityName),
    Purge(EntityName),
    Bind(NamedBinding),
    Unbind(NamedBinding),
}

impl TopologyChange {
    /// Returns the entity that is declared, deleted or purged, or the destination of the binding.
    pub fn get_target(&self) -> &EntityName {
        match self {
            Self::Declare(entity, _) | Self::Delete(entity) | Self::Purge(entity) => entity,
            Self::Bind(binding) | Self::Unbind(binding) => &binding.destination,
        }
    }
}

/// The effect that a request has on the model when the broker accepts it.
#[derive(Default)]
pub enum RequestAction {
    #[default]
    None,
    ChangeTopology(TopologyChange),
    Consume {
        queue_name: Name,
        consumer: Box<Consumer>,
    },
    /// The response is a delivery to this polling consumer, or `basic.get-empty`.
    Get(ConsumerId),
}

/// A frame from the client that the broker may refuse.
pub struct Request {
    pub frame_ref: FrameRef,
    pub action: RequestAction,
    /// The queue and exchange names, binding keys and consumer tags in the frame. The reply text of a close is matched
    /// against them.
    pub names: SmallVec<[Name; 1]>,
    /// Whether the action has been applied without a response, because none is expected or can be observed.
    pub is_applied: bool,
    /// The steps that revert an applied action, in case the broker refuses it.
    pub journal: Journal,
}

impl Request {
    pub fn new(frame_ref: FrameRef, action: RequestAction) -> Self {
        Self { frame_ref, action, names: SmallVec::new(), is_applied: false, journal: Journal::default() }
    }
}

/// The requests and settlements that the broker may still refuse, each oldest first.
#[derive(Default)]
pub struct RequestQueue {
    requests: VecDeque<Request>,
    /// The settlements of tags that were not outstanding.
    invalid_settlements: VecDeque<Settlement>,
    /// The path and the arguments of each binding that the latest AMQP 1.0 management response listed. A request to
    /// delete a binding has only the path.
    pub listed_bindings: Vec<(Name, Arguments)>,
}

impl RequestQueue {
    /// Appends `request`. Returns `false` if the oldest request had to be dropped for [`Limit::PendingRequests`].
    #[must_use]
    pub fn push(&mut self, request: Request) -> bool {
        self.requests.push_back(request);
        if self.requests.len() > MAX_PENDING {
            self.requests.pop_front_if(|oldest| oldest.is_applied);
        }
        self.requests.len() <= Limit::PendingRequests.get_value() || self.requests.pop_front().is_none()
    }

    /// Appends `settlement`. If the queue is full it is dropped, because the broker refuses the earliest one.
    pub fn push_invalid_settlement(&mut self, settlement: Settlement) {
        if self.invalid_settlements.len() < MAX_PENDING {
            self.invalid_settlements.push_back(settlement);
        }
    }

    /// Iterates over the frames of the requests that await a response.
    pub fn iter_unanswered(&self) -> impl Iterator<Item = &FrameRef> {
        self.requests.iter().filter(|request| !request.is_applied).map(|request| &request.frame_ref)
    }

    /// Drops all requests, because their responses may be missing from the capture.
    pub fn clear_requests(&mut self) {
        self.requests.clear();
    }

    /// Removes and returns the oldest request with `method` that awaits a response.
    ///
    /// The broker processes the frames of a channel in order, so all earlier requests and settlements are dropped.
    pub fn take_request(&mut self, method: AmqpMethod) -> Option<Request> {
        let index =
            self.requests.iter().position(|request| request.frame_ref.method == method && !request.is_applied)?;
        let request = self.requests.drain(..=index).next_back()?;
        // Thousands of idle channels must not each retain a buffer, but a polling channel reuses it immediately.
        if self.requests.is_empty() && method != MethodId::BasicGet.into() {
            self.requests.shrink_to_fit();
        }
        self.invalid_settlements.retain(|settlement| settlement.packet_ref >= request.frame_ref.packet_ref);
        Some(request)
    }

    /// Returns the earliest settlement of `tag` at a time when it was not outstanding.
    pub fn find_invalid_settlement(&self, tag: u64) -> Option<Settlement> {
        self.invalid_settlements.iter().copied().find(|settlement| settlement.tag == tag)
    }

    /// Removes and returns the requests that the broker has not carried out before its `close`: the refused one, and
    /// those after the offending frame.
    pub fn take_refused_requests(&mut self, close: &CloseFrame) -> VecDeque<Request> {
        let Some((offending, _)) = &close.offending_frame else { return VecDeque::new() };
        let refused = self.find_refused_request(close);
        // Within one packet, the counters order a request relative to a publish or a settlement.
        let get_position = |frame: &FrameRef| (frame.packet_ref, frame.counters.published, frame.counters.settled);
        let index = self.requests.iter().position(|request| match refused {
            Some(refused) => std::ptr::eq(request, refused),
            None => get_position(&request.frame_ref) >= get_position(offending),
        });
        self.requests.split_off(index.unwrap_or(self.requests.len()))
    }

    /// Returns the request that caused `close`.
    ///
    /// Among the requests with the failing method, it prefers one with the name that the reply text quotes, and then
    /// the oldest one that awaits a response.
    pub fn find_refused_request(&self, close: &CloseFrame) -> Option<&Request> {
        let Some(failing_method) = close.failing_method else {
            // An AMQP 1.0 error has no reply code and never names a performative.
            let is_v10 = close.reply_code.is_none();
            return self.requests.iter().find(|request| is_v10 && !request.is_applied);
        };
        let quoted_name =
            close.find_quoted_name("queue ").or_else(|| close.find_quoted_name("exchange ")).unwrap_or_default();
        let iter_candidates =
            || self.requests.iter().filter(|request| request.frame_ref.method == failing_method.into());
        iter_candidates()
            .find(|request| request.names.iter().any(|name| **name == *quoted_name))
            .or_else(|| iter_candidates().min_by_key(|request| request.is_applied))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{PacketRef, Side};

    fn create_declare(queue_name: &str, detail: &str) -> Request {
        let frame_ref = FrameRef::new(PacketRef::default(), MethodId::QueueDeclare, detail.into());
        Request { names: smallvec::smallvec![queue_name.into()], ..Request::new(frame_ref, RequestAction::None) }
    }

    #[test]
    fn refused_request_is_matched_by_name_and_not_by_display_text() {
        let mut requests = RequestQueue::default();
        assert!(requests.push(create_declare("jobs", r#"queue "jobs": durable, x-dead-letter-routing-key="retry""#)));
        assert!(requests.push(create_declare("retry", r#"queue "retry": durable"#)));
        let close = CloseFrame {
            reply_code: Some(406),
            reply_text: "PRECONDITION_FAILED - inequivalent arg 'durable' for queue 'retry' in vhost '/'".into(),
            failing_method: Some(MethodId::QueueDeclare),
            ..CloseFrame::new(PacketRef::default(), Side::Broker, MethodId::ChannelClose.into())
        };
        let refused = requests.find_refused_request(&close).unwrap();
        assert_eq!(refused.frame_ref.detail, r#"queue "retry": durable"#);
    }
}
