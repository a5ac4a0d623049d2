//! The queues and the topology of the reference broker. It shares no logic with the analyzer.

use std::collections::BTreeMap;
use std::time::Duration;

use amqpscope::base::Side;
use amqpscope::wire::v091::MethodId::*;

use super::expectation::{Expectation, Fate};
use super::routing::{Binding, Destination, Exchange, Router};
use super::wire::{Capture, Content, Socket, Table, Value, encode_table, encode_text};
use crate::support::capture_builder::v091::TICKET;

/// The flags of `exchange.declare` and `queue.declare`.
const DURABLE: u8 = 1 << 1;
const AUTO_DELETE: u8 = 1 << 3;

/// A message in one queue.
pub struct QueuedCopy {
    /// The index in `Expectation::messages`.
    pub message_index: usize,
    /// The content as it is delivered.
    pub content: Content,
    /// The position in the queue, to which a requeue returns the copy.
    pub position: u64,
    pub is_redelivered: bool,
    pub requeue_count: u32,
    enqueue_time: Duration,
}

#[derive(Clone, Default)]
pub struct QueueOptions {
    /// The dead-letter exchange, and the routing key that replaces the original one.
    pub dead_letter_route: Option<(String, Option<String>)>,
    pub time_to_live: Option<Duration>,
    /// The number of ready messages at which the broker nacks further publishes.
    pub max_length: Option<usize>,
    pub is_auto_delete: bool,
}

impl QueueOptions {
    fn build_arguments(&self) -> Table {
        let mut arguments = Table::new();
        if let Some((exchange, routing_key)) = &self.dead_letter_route {
            arguments.insert("x-dead-letter-exchange", exchange.as_str().into());
            arguments.extend(routing_key.as_deref().map(|key| ("x-dead-letter-routing-key", key.into())));
        }
        arguments.extend(self.time_to_live.map(|time| ("x-message-ttl", Value::Number(time.as_millis() as u64))));
        if let Some(max_length) = self.max_length {
            arguments.insert("x-max-length", Value::Number(max_length as u64));
            arguments.insert("x-overflow", "reject-publish".into());
        }
        arguments
    }
}

pub struct Queue {
    /// Distinguishes the queue from a deleted one of the same name.
    pub serial_number: usize,
    pub options: QueueOptions,
    /// The copies that await a delivery, by their position.
    pub ready: BTreeMap<u64, QueuedCopy>,
}

pub struct ReferenceBroker {
    pub capture: Capture,
    pub expectation: Expectation,
    pub router: Router,
    pub queues: BTreeMap<String, Queue>,
    /// The connection that declares the topology.
    admin: Socket,
    declared_queue_count: usize,
    copy_count: u64,
}

/// Declarations.
impl ReferenceBroker {
    pub fn new(omits_topology: bool) -> Self {
        let mut capture = Capture::default();
        Self {
            admin: capture.connect("admin", 1, omits_topology),
            capture,
            expectation: Expectation::default(),
            router: Router::default(),
            queues: BTreeMap::new(),
            declared_queue_count: 0,
            copy_count: 0,
        }
    }

    pub fn declare_exchange(&mut self, name: &str, exchange: Exchange) {
        let arguments = exchange.alternate_exchange.iter().map(|name| ("alternate-exchange", name.as_str().into()));
        let arguments = encode_table(&arguments.collect());
        let fields: [&[u8]; 5] = [TICKET, &encode_text(name), &encode_text(exchange.kind), &[DURABLE], &arguments];
        self.capture.send_request(&mut self.admin, (ExchangeDeclare, &fields), (ExchangeDeclareOk, &[]));
        self.router.exchanges.insert(name.into(), exchange);
    }

    /// Deletes an exchange, and the bindings from it and to it.
    pub fn delete_exchange(&mut self, name: &str) -> Exchange {
        let fields: [&[u8]; 3] = [TICKET, &encode_text(name), &[0]];
        self.capture.send_request(&mut self.admin, (ExchangeDelete, &fields), (ExchangeDeleteOk, &[]));
        let destination = Destination::Exchange(name.into());
        self.router.bindings.retain(|binding| binding.source != name && binding.destination != destination);
        self.router.exchanges.remove(name).unwrap()
    }

    pub fn declare_queue(&mut self, name: &str, options: QueueOptions) {
        let flags = [DURABLE | if options.is_auto_delete { AUTO_DELETE } else { 0 }];
        let fields: [&[u8]; 4] = [TICKET, &encode_text(name), &flags, &encode_table(&options.build_arguments())];
        self.capture.send_request(&mut self.admin, (QueueDeclare, &fields), (QueueDeclareOk, &[fields[1], &[0; 8]]));
        self.declared_queue_count += 1;
        let queue = Queue { serial_number: self.declared_queue_count, options, ready: BTreeMap::new() };
        self.queues.insert(name.into(), queue);
        self.expectation.queues.entry(name.into()).or_default();
    }

    /// Deletes a queue that has no consumer.
    pub fn delete_queue(&mut self, name: &str) -> QueueOptions {
        let removed_count = (self.queues[name].ready.len() as u32).to_be_bytes();
        let fields: [&[u8]; 3] = [TICKET, &encode_text(name), &[0]];
        self.capture.send_request(&mut self.admin, (QueueDelete, &fields), (QueueDeleteOk, &[&removed_count]));
        self.remove_queue(name)
    }

    /// Removes a queue, its copies and its bindings without any frame, as after the last consumer of an auto-delete queue.
    pub fn remove_queue(&mut self, name: &str) -> QueueOptions {
        self.remove_ready_copies(name);
        self.router.bindings.retain(|binding| binding.destination != Destination::Queue(name.into()));
        self.queues.remove(name).unwrap().options
    }

    /// Sends a delete with `if-empty` for a queue that has ready messages.
    pub fn refuse_queue_delete(&mut self, name: &str) {
        self.capture.send_method(&mut self.admin, Side::Client, QueueDelete, &[TICKET, &encode_text(name), &[0b10]]);
        let reply_text = format!("PRECONDITION_FAILED - queue '{name}' in vhost '/' not empty");
        self.capture.close_with_error(&mut self.admin, 406, &reply_text, QueueDelete);
        self.capture.open_channel(&mut self.admin);
    }

    pub fn purge_queue(&mut self, name: &str) {
        let removed_count = self.remove_ready_copies(name).to_be_bytes();
        let fields: [&[u8]; 3] = [TICKET, &encode_text(name), &[0]];
        self.capture.send_request(&mut self.admin, (QueuePurge, &fields), (QueuePurgeOk, &[&removed_count]));
    }

    /// Adds `binding`, or removes it if `is_bound` is false.
    pub fn set_binding(&mut self, binding: Binding, is_bound: bool) {
        let (destination, method, response) = match (&binding.destination, is_bound) {
            (Destination::Queue(name), true) => (name, QueueBind, QueueBindOk),
            (Destination::Queue(name), false) => (name, QueueUnbind, QueueUnbindOk),
            (Destination::Exchange(name), true) => (name, ExchangeBind, ExchangeBindOk),
            (Destination::Exchange(name), false) => (name, ExchangeUnbind, ExchangeUnbindOk),
        };
        let names = [destination, &binding.source, &binding.key].map(|name| encode_text(name)).concat();
        let no_wait: &[u8] = if method == QueueUnbind { &[] } else { &[0] };
        let fields: [&[u8]; 4] = [TICKET, &names, no_wait, &encode_table(&binding.arguments)];
        self.capture.send_request(&mut self.admin, (method, &fields), (response, &[]));
        _ = if is_bound { self.router.bindings.insert(binding) } else { self.router.bindings.remove(&binding) };
    }
}

/// Copies.
impl ReferenceBroker {
    /// Routes `content`, which belongs to the message `message_index`. Fails with `Returned` if it matches no queue,
    /// and with `Nacked` if a queue is full.
    pub fn enqueue_message(&mut self, message_index: usize, content: &Content) -> Result<(), Fate> {
        let mut result = Err(Fate::Returned);
        for name in self.router.route_message(content) {
            let Some(queue) = self.queues.get_mut(&name) else { continue };
            if queue.options.max_length.is_some_and(|max_length| queue.ready.len() >= max_length) {
                return Err(Fate::Nacked);
            }
            self.copy_count += 1;
            let copy = QueuedCopy {
                message_index,
                content: Content { bcc: vec![], ..content.clone() },
                position: self.copy_count,
                is_redelivered: false,
                requeue_count: 0,
                enqueue_time: self.capture.builder.time,
            };
            queue.ready.insert(copy.position, copy);
            self.set_fate(message_index, &name, Fate::Open);
            result = Ok(());
        }
        result
    }

    pub fn set_fate(&mut self, message_index: usize, queue_name: &str, fate: Fate) {
        self.expectation.messages[message_index].copies.insert(self.queues[queue_name].serial_number, fate);
    }

    pub fn get_ready_copies(&mut self, queue_name: &str) -> &mut BTreeMap<u64, QueuedCopy> {
        &mut self.queues.get_mut(queue_name).unwrap().ready
    }

    fn remove_ready_copies(&mut self, queue_name: &str) -> u32 {
        self.expectation.reset_count += 1;
        let copies = std::mem::take(self.get_ready_copies(queue_name));
        for copy in copies.values() {
            self.set_fate(copy.message_index, queue_name, Fate::Removed);
        }
        copies.len() as u32
    }

    pub fn requeue_copy(&mut self, queue_name: &str, copy: QueuedCopy) {
        self.get_ready_copies(queue_name).insert(copy.position, QueuedCopy { is_redelivered: true, ..copy });
    }

    pub fn reject_copy(&mut self, queue_name: &str, copy: QueuedCopy) {
        let has_route = self.queues[queue_name].options.dead_letter_route.is_some();
        self.set_fate(copy.message_index, queue_name, if has_route { Fate::DeadLettered } else { Fate::Rejected });
        self.dead_letter_copy(queue_name, copy, "rejected");
    }

    /// Advances the clock, and dead-letters the copies whose time to live has passed.
    pub fn advance_time(&mut self, duration: Duration) {
        self.capture.builder.time += duration;
        let now = self.capture.builder.time;
        let mut expired = Vec::new();
        for (name, queue) in &mut self.queues {
            if let Some(time_to_live) = queue.options.time_to_live {
                let copies = queue.ready.extract_if(.., |_, copy| copy.enqueue_time + time_to_live <= now);
                expired.extend(copies.map(|(_, copy)| (name.clone(), copy)));
            }
        }
        for (name, copy) in expired {
            self.set_fate(copy.message_index, &name, Fate::Removed);
            self.dead_letter_copy(&name, copy, "expired");
        }
    }

    /// Routes `copy` through the dead-letter exchange of its queue, if the queue has one.
    fn dead_letter_copy(&mut self, queue_name: &str, copy: QueuedCopy, reason: &str) {
        let Some((exchange, routing_key)) = self.queues[queue_name].options.dead_letter_route.clone() else { return };
        let mut content = copy.content;
        add_death_headers(&mut content, queue_name, reason);
        content.exchange = exchange;
        if let Some(routing_key) = routing_key {
            content.routing_key = routing_key;
            // RabbitMQ 4.2 keeps the `CC` header, but no longer routes by it.
            let cc = std::mem::take(&mut content.cc);
            content.headers.extend((!cc.is_empty()).then(|| ("CC", Value::from_texts(&cc))));
        }
        assert!(self.enqueue_message(copy.message_index, &content).is_ok(), "{queue_name} has no dead-letter queue");
    }
}

/// `x-death` has an entry for each queue and reason, the latest first. A repeated death increments its entry's count.
fn add_death_headers(content: &mut Content, queue_name: &str, reason: &str) {
    let routing_keys = [std::slice::from_ref(&content.routing_key), &content.cc].concat();
    let mut entry = Table::from([
        ("count", Value::Number(1)),
        ("exchange", content.exchange.as_str().into()),
        ("queue", queue_name.into()),
        ("reason", reason.into()),
        ("routing-keys", Value::from_texts(&routing_keys)),
    ]);
    for (key, first_name, last_name) in [
        ("exchange", "x-first-death-exchange", "x-last-death-exchange"),
        ("queue", "x-first-death-queue", "x-last-death-queue"),
        ("reason", "x-first-death-reason", "x-last-death-reason"),
    ] {
        content.headers.entry(first_name).or_insert(entry[key].clone());
        content.headers.insert(last_name, entry[key].clone());
    }
    let mut other_entries = Vec::new();
    if let Some(Value::List(earlier_entries)) = content.headers.remove("x-death") {
        for earlier in earlier_entries {
            match earlier {
                Value::Table(table) if table["queue"] == entry["queue"] && table["reason"] == entry["reason"] => {
                    let Value::Number(count) = table["count"] else { unreachable!() };
                    entry = table;
                    entry.insert("count", Value::Number(count + 1));
                }
                other => other_entries.push(other),
            }
        }
    }
    content.headers.insert("x-death", Value::List([vec![Value::Table(entry)], other_entries].concat()));
}
