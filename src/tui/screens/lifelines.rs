//! Assigns the steps of a message trace to the lifelines of its sequence diagram.

use crate::model::trace::{Step, StepKind};
use crate::model::{ChannelRef, QueueId};

/// The participant that a step's arrow connects with the broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Participant {
    Publisher,
    /// The step happens inside the broker, so it has no arrow.
    Broker,
    /// The index in [`Lifelines::consumers`].
    Consumer(usize),
}

/// The clients of one trace.
#[derive(Default)]
pub struct Lifelines {
    /// The channel of the first publish.
    pub publisher: Option<ChannelRef>,
    /// The channel and the queue of each consumer, in the order of their first steps.
    pub consumers: Vec<(ChannelRef, Option<QueueId>)>,
    /// The participant of each step.
    pub participants: Vec<Participant>,
}

pub fn is_same_channel(left: ChannelRef, right: ChannelRef) -> bool {
    (left.connection_id, left.channel) == (right.connection_id, right.channel)
}

impl Lifelines {
    pub fn from_steps(steps: &[Step]) -> Self {
        let mut lifelines = Self::default();
        for (index, step) in steps.iter().enumerate() {
            let participant = lifelines.assign_step(step, &steps[..index]);
            lifelines.participants.push(participant);
        }
        lifelines
    }

    fn assign_step(&mut self, step: &Step, earlier_steps: &[Step]) -> Participant {
        use StepKind::*;
        let find_latest = |is_match: &dyn Fn(&Step) -> bool| {
            earlier_steps.iter().rposition(is_match).map(|index| self.participants[index])
        };
        let is_on_channel = |earlier: &Step| is_same_channel(earlier.channel_ref, step.channel_ref);
        let known = match step.kind {
            DeadLettered => Some(Participant::Broker),
            Published | Answered => Some(Participant::Publisher),
            // The broker responds to the latest publish on the channel, which a consumer can have sent.
            Confirmed | Nacked | Returned | Discarded | RolledBack => {
                find_latest(&|earlier| matches!(earlier.kind, Published | Republished) && is_on_channel(earlier))
                    .or(Some(Participant::Publisher))
            }
            Acked | Requeued | Rejected | Abandoned => find_latest(&|earlier| {
                earlier.kind.is_delivery() && is_on_channel(earlier) && earlier.number == step.number
            }),
            // A consumer often publishes on a second channel.
            Republished | Replied => find_latest(&|earlier| {
                earlier.kind.is_delivery() && earlier.channel_ref.connection_id == step.channel_ref.connection_id
            }),
            Delivered | Redelivered => None,
        };
        if known == Some(Participant::Publisher) {
            self.publisher.get_or_insert(step.channel_ref);
        }
        known.unwrap_or_else(|| Participant::Consumer(self.get_or_insert_consumer(step)))
    }

    fn get_or_insert_consumer(&mut self, step: &Step) -> usize {
        let is_match = |&(channel_ref, queue): &(ChannelRef, Option<QueueId>)| {
            is_same_channel(channel_ref, step.channel_ref) && (queue == step.queue || !step.kind.is_delivery())
        };
        self.consumers.iter().position(is_match).unwrap_or_else(|| {
            self.consumers.push((step.channel_ref, step.queue));
            self.consumers.len() - 1
        })
    }
}
