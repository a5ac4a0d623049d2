//! The channels of publishers and consumers, with the reference broker's responses to them.

use std::collections::BTreeMap;
use std::time::Duration;

use amqpscope::base::Side::{Broker, Client};
use amqpscope::wire::v091::MethodId::*;

use super::broker::{QueuedCopy, ReferenceBroker};
use super::expectation::{Fate, MessageRecord, Totals};
use super::wire::{Content, Socket, encode_text};
use crate::support::capture_builder::v091::{EMPTY_TABLE, TICKET};

/// The consumer tag of every consumer, encoded as a short string.
const CONSUMER_TAG: &[u8] = b"\x01c";

#[derive(Clone, Copy, PartialEq)]
pub enum PublishMode {
    Unconfirmed,
    Confirms,
    Transactions,
}

pub struct Publisher {
    pub socket: Socket,
    pub mode: PublishMode,
    is_mandatory: bool,
    last_confirm_number: u64,
    /// The publish time of each accepted message that awaits its confirm, by confirm number.
    unconfirmed: BTreeMap<u64, Duration>,
}

impl Publisher {
    pub fn new(broker: &mut ReferenceBroker, mut socket: Socket, mode: PublishMode, is_mandatory: bool) -> Self {
        let capture = &mut broker.capture;
        match mode {
            PublishMode::Unconfirmed => {}
            PublishMode::Confirms => {
                capture.send_request(&mut socket, (ConfirmSelect, &[&[0]]), (ConfirmSelectOk, &[]))
            }
            PublishMode::Transactions => capture.send_request(&mut socket, (TxSelect, &[]), (TxSelectOk, &[])),
        }
        Self { socket, mode, is_mandatory, last_confirm_number: 0, unconfirmed: BTreeMap::new() }
    }

    /// Sends a publish, and returns the index of its message. `failure` is set if the broker will not route it.
    pub fn send_publish(&mut self, broker: &mut ReferenceBroker, content: Content, failure: Option<Fate>) -> usize {
        let fields: [&[u8]; 3] = [TICKET, &content.encode_route(), &[self.is_mandatory.into()]];
        let publish_time = broker.capture.send_message(&mut self.socket, BasicPublish, &fields, &content);
        let packet_number = broker.capture.packet_count;
        let expectation = &mut broker.expectation;
        expectation.publishes.add_count("messages");
        expectation.messages.push(MessageRecord {
            content,
            packet_number,
            publish_time,
            reset_count: expectation.reset_count,
            request_time: None,
            failure,
            copies: BTreeMap::new(),
        });
        expectation.messages.len() - 1
    }

    /// Routes the message `message_index`, which this publisher has sent, and returns or nacks it if that fails.
    pub fn route_publish(&mut self, broker: &mut ReferenceBroker, message_index: usize) {
        let message = &broker.expectation.messages[message_index];
        let content = message.content.clone();
        if self.mode == PublishMode::Confirms {
            self.last_confirm_number += 1;
            self.unconfirmed.insert(self.last_confirm_number, message.publish_time);
        }
        let failure = broker.enqueue_message(message_index, &content).err();
        let ReferenceBroker { capture, expectation, .. } = broker;
        if failure == Some(Fate::Returned) && self.is_mandatory {
            let fields: [&[u8]; 3] = [&312_u16.to_be_bytes(), &encode_text("NO_ROUTE"), &content.encode_route()];
            capture.send_message(&mut self.socket, BasicReturn, &fields, &Content { bcc: vec![], ..content });
            expectation.publishes.add_count("returned");
        } else if failure == Some(Fate::Nacked) {
            let (number, publish_time) = self.unconfirmed.pop_last().expect("a full queue needs confirm mode");
            let time = capture.send_method(&mut self.socket, Broker, BasicNack, &[&number.to_be_bytes(), &[0]]);
            expectation.publishes.add_count("nacked");
            expectation.publishes.add_latency("confirm_time", time - publish_time);
        } else {
            return;
        }
        expectation.messages[message_index].failure = failure;
    }

    /// Confirms every accepted publish with one `basic.ack`.
    pub fn send_confirms(&mut self, broker: &mut ReferenceBroker) {
        let Some((number, _)) = self.unconfirmed.last_key_value() else { return };
        let time = broker.capture.send_method(&mut self.socket, Broker, BasicAck, &[&number.to_be_bytes(), &[1]]);
        for publish_time in std::mem::take(&mut self.unconfirmed).into_values() {
            broker.expectation.publishes.add_count("confirmed");
            broker.expectation.publishes.add_latency("confirm_time", time - publish_time);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum ConsumeMode {
    /// Manual acks with this prefetch count, where 0 means unlimited.
    Prefetch(u16),
    NoAck,
    /// `basic.get` with manual acks.
    Polling,
}

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Outcome {
    Acked,
    Requeued,
    Rejected,
}

pub struct Consumer {
    pub socket: Socket,
    pub queue_name: String,
    pub mode: ConsumeMode,
    /// Each outstanding copy and the time of its delivery, by delivery tag.
    pub unacked: BTreeMap<u64, (QueuedCopy, Duration)>,
    last_tag: u64,
}

impl Consumer {
    pub fn new(broker: &mut ReferenceBroker, mut socket: Socket, queue_name: &str, mode: ConsumeMode) -> Self {
        if let ConsumeMode::Prefetch(count) = mode {
            let fields: [&[u8]; 3] = [&[0; 4], &count.to_be_bytes(), &[0]];
            broker.capture.send_request(&mut socket, (BasicQos, &fields), (BasicQosOk, &[]));
        }
        if mode != ConsumeMode::Polling {
            let flags = [u8::from(mode == ConsumeMode::NoAck) << 1];
            let fields: [&[u8]; 5] = [TICKET, &encode_text(queue_name), CONSUMER_TAG, &flags, EMPTY_TABLE];
            broker.capture.send_request(&mut socket, (BasicConsume, &fields), (BasicConsumeOk, &[CONSUMER_TAG]));
        }
        Self { socket, queue_name: queue_name.into(), mode, unacked: BTreeMap::new(), last_tag: 0 }
    }

    fn get_totals<'a>(&self, broker: &'a mut ReferenceBroker) -> &'a mut Totals {
        broker.expectation.queues.get_mut(&self.queue_name).unwrap()
    }

    /// Returns whether the broker would send this consumer a ready message.
    pub fn has_capacity(&self) -> bool {
        match self.mode {
            ConsumeMode::Prefetch(0) | ConsumeMode::NoAck => true,
            ConsumeMode::Prefetch(count) => self.unacked.len() < count.into(),
            ConsumeMode::Polling => false,
        }
    }

    /// Delivers the first ready copy of the queue. Returns `false` if it has none.
    pub fn deliver_next(&mut self, broker: &mut ReferenceBroker) -> bool {
        let ready = broker.get_ready_copies(&self.queue_name);
        let Some((_, copy)) = ready.pop_first() else { return false };
        let ready_count = (ready.len() as u32).to_be_bytes();
        self.last_tag += 1;
        let fields = [&self.last_tag.to_be_bytes()[..], &[copy.is_redelivered.into()], &copy.content.encode_route()];
        let fields = fields.concat();
        let (capture, socket) = (&mut broker.capture, &mut self.socket);
        let time = if self.mode == ConsumeMode::Polling {
            capture.send_method(socket, Client, BasicGet, &[TICKET, &encode_text(&self.queue_name), &[0]]);
            capture.send_message(socket, BasicGetOk, &[&fields, &ready_count], &copy.content)
        } else {
            capture.send_message(socket, BasicDeliver, &[CONSUMER_TAG, &fields], &copy.content)
        };

        let MessageRecord { publish_time, request_time, .. } = broker.expectation.messages[copy.message_index];
        if let Some(request_time) = request_time.filter(|_| !copy.is_redelivered) {
            broker.expectation.publishes.add_latency("round_trip", time - request_time);
        }
        let totals = self.get_totals(broker);
        totals.add_count("messages");
        if copy.is_redelivered {
            totals.add_count("redelivered");
        } else if !copy.content.headers.contains_key("x-death") {
            totals.add_latency("wait", time - publish_time);
        }
        if self.mode == ConsumeMode::NoAck {
            broker.set_fate(copy.message_index, &self.queue_name, Fate::Delivered);
        } else {
            self.unacked.insert(self.last_tag, (copy, time));
        }
        true
    }

    /// Settles `tag`, and every lower outstanding tag if `is_multiple` is set.
    pub fn settle_tag(&mut self, broker: &mut ReferenceBroker, tag: u64, outcome: Outcome, is_multiple: bool) {
        let requeue = u8::from(outcome == Outcome::Requeued);
        let (method, flags) = match outcome {
            Outcome::Acked => (BasicAck, is_multiple.into()),
            _ if is_multiple => (BasicNack, 1 | requeue << 1),
            _ => (BasicReject, requeue),
        };
        let time = broker.capture.send_method(&mut self.socket, Client, method, &[&tag.to_be_bytes(), &[flags]]);
        let first_tag = if is_multiple { 0 } else { tag };
        let settled: Vec<_> = self.unacked.extract_if(first_tag..=tag, |_, _| true).collect();
        for (_, (mut copy, delivery_time)) in settled {
            let totals = self.get_totals(broker);
            totals.add_count(outcome.into());
            totals.add_latency("ack_time", time - delivery_time);
            match outcome {
                Outcome::Acked => broker.set_fate(copy.message_index, &self.queue_name, Fate::Acked),
                Outcome::Rejected => broker.reject_copy(&self.queue_name, copy),
                Outcome::Requeued => {
                    copy.requeue_count += 1;
                    let max_count = &mut broker.expectation.max_requeue_count;
                    *max_count = copy.requeue_count.max(*max_count);
                    broker.requeue_copy(&self.queue_name, copy);
                }
            }
        }
    }

    /// Requeues every outstanding copy, as the end of the channel and `basic.recover` do.
    pub fn abandon_deliveries(&mut self, broker: &mut ReferenceBroker) {
        for (copy, _) in std::mem::take(&mut self.unacked).into_values() {
            self.get_totals(broker).add_count("abandoned");
            broker.requeue_copy(&self.queue_name, copy);
        }
    }
}
