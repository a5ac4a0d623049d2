//! Drives the reference broker with a random topology and random clients.

use std::time::Duration;

use amqpscope::base::Side::{Broker, Client};
use amqpscope::wire::v091::MethodId::*;

use super::broker::{QueueOptions, ReferenceBroker};
use super::clients::{ConsumeMode, Consumer, Outcome, PublishMode, Publisher};
use super::expectation::Fate;
use super::routing::{Binding, Destination, Exchange};
use super::wire::{Content, Socket, Table};
use crate::support::rng::SeededRng;

const EXCHANGES: [&str; 3] = ["alpha", "beta", "gamma"];
/// The queues that bindings lead to. Only these are purged and deleted.
const WORK_QUEUES: [&str; 3] = ["red", "green", "blue"];
/// What this queue rejects returns to it through [`DELAY_QUEUE`].
const RETRIED_QUEUE: &str = "retried";
const DELAY_QUEUE: &str = "delay";
const DEAD_LETTER_QUEUE: &str = "dead";
const DEAD_LETTER_EXCHANGE: &str = "dead-letters";
/// This queue has a length limit. Only the default exchange leads to it.
const BOUNDED_QUEUE: &str = "bounded";
const REPLY_QUEUE: &str = "replies";
const RETRY_DELAY: Duration = Duration::from_millis(200);
const ROUTING_KEYS: [&str; 4] = ["eu", "eu.order", "us.order", "us.order.paid"];
const TOPIC_PATTERNS: [&str; 6] = ["#", "eu.#", "*.order", "#.paid", "us.*.#", "eu"];
const MAX_CONSUMER_COUNT: usize = 8;

bitflags::bitflags! {
    /// The behaviors of a workload. Each seed enables a subset, so that rare combinations occur and failures are small.
    #[derive(Clone, Copy, Debug)]
    pub struct Features: u16 {
        /// Messages without an id that share one body.
        const IDENTICAL_BODIES = 1;
        /// A message with an id is published again.
        const DUPLICATES = 1 << 1;
        const CC_AND_BCC = 1 << 2;
        /// Exchange-to-exchange bindings and alternate exchanges.
        const CHAINED_EXCHANGES = 1 << 3;
        const DEAD_LETTERING = 1 << 4;
        /// Binds, unbinds, purges and deletes during the traffic.
        const TOPOLOGY_CHANGES = 1 << 5;
        /// Requeues and rejects.
        const NEGATIVE_SETTLEMENTS = 1 << 6;
        /// Crashes, closes and `basic.recover` with deliveries outstanding.
        const CONSUMER_FAILURES = 1 << 7;
        /// Nacks, rollbacks, missing exchanges and publishes after a close.
        const PUBLISH_FAILURES = 1 << 8;
        /// Pauses of up to 20 minutes.
        const LONG_DELAYS = 1 << 9;
        /// Publishers and consumers have one connection name, as in a test suite.
        const SHARED_CLIENT_NAME = 1 << 10;
        /// The connections are spread over two nodes of a cluster.
        const TWO_NODES = 1 << 11;
        /// The declarations are not in the capture.
        const UNSEEN_TOPOLOGY = 1 << 12;
        /// Requests that are answered at any later time, in any order.
        const RPC = 1 << 13;
    }
}

impl Features {
    /// Chooses a combination in which the capture determines every compared figure.
    pub fn choose(rng: &mut SeededRng) -> Self {
        let mut features = Self::from_bits_truncate(rng.next_u64() as u16);
        for rare in [Self::TWO_NODES, Self::UNSEEN_TOPOLOGY] {
            features.set(rare, rng.is_one_in(5));
        }
        if features.contains(Self::UNSEEN_TOPOLOGY) {
            // Without the bindings, nothing shows which of several equal messages a queue received.
            features -= Self::IDENTICAL_BODIES | Self::DUPLICATES;
        }
        if features.contains(Self::SHARED_CLIENT_NAME) {
            // A client that publishes a message that it has received retries it, and the two are one message.
            features -= Self::DUPLICATES;
        }
        if features.contains(Self::SHARED_CLIENT_NAME | Self::DEAD_LETTERING) {
            // A client that holds a dead letter and publishes an equal body on its first route cannot be told from a retry.
            features -= Self::IDENTICAL_BODIES;
        }
        features
    }
}

pub struct Workload {
    rng: SeededRng,
    features: Features,
    broker: ReferenceBroker,
    publishers: Vec<Publisher>,
    consumers: Vec<Consumer>,
    /// The indexes of the requests that have no reply yet.
    unanswered_requests: Vec<usize>,
    /// The most messages that one step publishes or settles.
    max_batch_size: usize,
    /// The longest usual interval between two steps.
    max_interval_micros: usize,
}

/// Setup.
impl Workload {
    pub fn new(mut rng: SeededRng, features: Features, max_batch_size: usize) -> Self {
        let mut workload = Self {
            max_interval_micros: rng.choose(&[20, 2_000, 300_000]),
            rng,
            features,
            broker: ReferenceBroker::new(features.contains(Features::UNSEEN_TOPOLOGY)),
            publishers: Vec::new(),
            consumers: Vec::new(),
            unanswered_requests: Vec::new(),
            max_batch_size,
        };
        workload.declare_topology();
        if features.contains(Features::TWO_NODES) {
            workload.send_message_across_nodes();
        }
        for _ in 0..2 {
            workload.add_publisher();
        }
        for _ in 0..4 {
            workload.add_random_consumer();
        }
        workload
    }

    /// Returns `true` with a probability of `1 / denominator` if `feature` is enabled.
    fn decide_to_use(&mut self, feature: Features, denominator: usize) -> bool {
        self.features.contains(feature) && self.rng.is_one_in(denominator)
    }

    fn declare_topology(&mut self) {
        for name in EXCHANGES {
            let kind = self.rng.choose(&["direct", "fanout", "topic", "headers"]);
            let has_alternate = self.decide_to_use(Features::CHAINED_EXCHANGES, 3);
            let alternate_exchange = has_alternate.then(|| self.rng.choose(&EXCHANGES).into());
            self.broker.declare_exchange(name, Exchange { kind, alternate_exchange });
        }
        let route_to_queue = |name: &str| Some((String::new(), Some(name.to_string())));
        for name in WORK_QUEUES {
            let mut dead_letter_route = None;
            if self.features.contains(Features::DEAD_LETTERING) {
                let routes = [None, route_to_queue(DEAD_LETTER_QUEUE), Some((DEAD_LETTER_EXCHANGE.into(), None))];
                dead_letter_route = routes[self.rng.next_below(routes.len())].clone();
            }
            let is_auto_delete = self.decide_to_use(Features::TOPOLOGY_CHANGES, 4);
            self.broker.declare_queue(name, QueueOptions { dead_letter_route, is_auto_delete, ..Default::default() });
        }
        if self.features.contains(Features::DEAD_LETTERING) {
            for (name, dead_letter_route, time_to_live) in [
                (DEAD_LETTER_QUEUE, None, None),
                (RETRIED_QUEUE, route_to_queue(DELAY_QUEUE), None),
                (DELAY_QUEUE, route_to_queue(RETRIED_QUEUE), Some(RETRY_DELAY)),
            ] {
                self.broker.declare_queue(name, QueueOptions { dead_letter_route, time_to_live, ..Default::default() });
            }
            self.broker.declare_exchange(DEAD_LETTER_EXCHANGE, Exchange { kind: "fanout", alternate_exchange: None });
            self.add_binding(DEAD_LETTER_EXCHANGE, Destination::Queue(DEAD_LETTER_QUEUE.into()));
            self.add_binding(EXCHANGES[0], Destination::Queue(RETRIED_QUEUE.into()));
        }
        if self.features.contains(Features::PUBLISH_FAILURES) {
            self.broker.declare_queue(BOUNDED_QUEUE, QueueOptions { max_length: Some(2), ..Default::default() });
        }
        if self.features.contains(Features::RPC) {
            self.broker.declare_queue(REPLY_QUEUE, QueueOptions::default());
            self.add_consumer(REPLY_QUEUE, ConsumeMode::Prefetch(3));
        }
        for _ in 0..9 {
            self.add_random_binding();
        }
    }

    /// Publishes a message on node 1 and delivers it on node 2. Before that, nothing shows that they are one broker.
    fn send_message_across_nodes(&mut self) {
        const QUEUE: &str = "greetings";

        let broker = &mut self.broker;
        broker.declare_queue(QUEUE, QueueOptions::default());
        let [first, second] = [1, 2].map(|node_number| broker.capture.connect("greeter", node_number, false));
        let mut publisher = Publisher::new(broker, first, PublishMode::Unconfirmed, false);
        let mut consumer = Consumer::new(broker, second, QUEUE, ConsumeMode::NoAck);
        let content = Content { routing_key: QUEUE.into(), body: "hello".repeat(20), ..Content::default() };
        let message_index = publisher.send_publish(broker, content, None);
        publisher.route_publish(broker, message_index);
        consumer.deliver_next(broker);
        broker.capture.send_reset(&mut consumer.socket, Client);
        broker.delete_queue(QUEUE);
    }

    fn add_random_binding(&mut self) {
        let destination = if self.decide_to_use(Features::CHAINED_EXCHANGES, 4) {
            Destination::Exchange(self.rng.choose(&EXCHANGES).into())
        } else {
            Destination::Queue(self.rng.choose(&WORK_QUEUES).into())
        };
        let source = self.rng.choose(&EXCHANGES);
        self.add_binding(source, destination);
    }

    fn add_binding(&mut self, source: &str, destination: Destination) {
        let mut arguments = Table::new();
        let key = match self.broker.router.exchanges[source].kind {
            "topic" => self.rng.choose(&TOPIC_PATTERNS),
            "headers" => {
                arguments = self.create_headers();
                arguments.insert("x-match", self.rng.choose(&["all", "any"]).into());
                ""
            }
            _ => self.rng.choose(&ROUTING_KEYS),
        };
        self.broker.set_binding(Binding { source: source.into(), destination, key: key.into(), arguments }, true);
    }

    fn create_headers(&mut self) -> Table {
        let mut headers = Table::from([("region", self.rng.choose(&["eu", "us"]).into())]);
        headers.extend(self.rng.is_one_in(3).then(|| ("tier", "gold".into())));
        headers
    }

    fn connect_client(&mut self, role: &str) -> Socket {
        let name = if self.features.contains(Features::SHARED_CLIENT_NAME) { "suite" } else { role };
        let node_number = if self.decide_to_use(Features::TWO_NODES, 2) { 2 } else { 1 };
        self.broker.capture.connect(name, node_number, false)
    }

    fn add_publisher(&mut self) {
        use PublishMode::*;
        let socket = self.connect_client("publisher");
        let mode = self.rng.choose(&[Unconfirmed, Confirms, Confirms, Transactions]);
        self.publishers.push(Publisher::new(&mut self.broker, socket, mode, self.rng.is_one_in(2)));
    }

    fn add_random_consumer(&mut self) {
        use ConsumeMode::*;
        let names: Vec<_> = self.broker.queues.keys().filter(|name| *name != DELAY_QUEUE).collect();
        let name = self.rng.choose(&names).clone();
        let batch = Prefetch(self.max_batch_size as u16);
        let mode = self.rng.choose(&[Prefetch(1), Prefetch(3), batch, batch, Prefetch(0), NoAck, Polling]);
        // A polled delivery would outlive the queue, since `basic.get` does not count as a consumer.
        let needs_subscription = mode == Polling && self.broker.queues[&name].options.is_auto_delete;
        self.add_consumer(&name, if needs_subscription { batch } else { mode });
    }

    fn add_consumer(&mut self, queue_name: &str, mode: ConsumeMode) {
        let socket = self.connect_client("worker");
        self.consumers.push(Consumer::new(&mut self.broker, socket, queue_name, mode));
    }
}

/// Steps.
impl Workload {
    /// Runs `step_count` random steps. The first steps do not depend on `step_count`, so a failure can be shortened.
    pub fn run_steps(mut self, step_count: usize) -> ReferenceBroker {
        for _ in 0..step_count {
            let mut interval = Duration::from_micros(self.rng.next_below(self.max_interval_micros) as u64);
            if self.decide_to_use(Features::LONG_DELAYS, 20) {
                interval = Duration::from_secs(self.rng.choose(&[2, 45, 1200]));
            }
            self.broker.advance_time(interval);
            self.dispatch_deliveries();
            match self.rng.next_below(20) {
                0..6 => self.publish_batch(),
                6..8 => self.publishers.iter_mut().for_each(|publisher| publisher.send_confirms(&mut self.broker)),
                8 if self.consumers.len() < MAX_CONSUMER_COUNT => self.add_random_consumer(),
                9 if self.features.contains(Features::CONSUMER_FAILURES) => self.fail_consumer(),
                10 if self.features.contains(Features::TOPOLOGY_CHANGES) => self.change_topology(),
                11 | 12 if !self.unanswered_requests.is_empty() => self.answer_requests(),
                _ => self.settle_batch(),
            }
            self.dispatch_deliveries();
        }
        self.drain_dead_letters();
        self.broker
    }

    /// Delivers to the consumers in turn, until none has both capacity and a ready message.
    fn dispatch_deliveries(&mut self) {
        let mut has_delivered = true;
        while std::mem::take(&mut has_delivered) {
            for consumer in self.consumers.iter_mut().filter(|consumer| consumer.has_capacity()) {
                has_delivered |= consumer.deliver_next(&mut self.broker);
            }
        }
        if !self.consumers.is_empty() {
            self.consumers.rotate_left(1);
        }
    }

    fn create_content(&mut self, mode: PublishMode) -> Content {
        let message_count = self.broker.expectation.messages.len();
        if message_count > 0 && self.decide_to_use(Features::DUPLICATES, 10) {
            let earlier = &self.broker.expectation.messages[self.rng.next_below(message_count)];
            if earlier.failure.is_none() && earlier.content.id.is_some() && earlier.content.routing_key != BOUNDED_QUEUE
            {
                return earlier.content.clone();
            }
        }
        let mut content = Content { headers: self.create_headers(), ..Content::default() };
        let mut keys = &WORK_QUEUES[..];
        if mode == PublishMode::Confirms && self.decide_to_use(Features::PUBLISH_FAILURES, 4) {
            keys = &[BOUNDED_QUEUE];
        } else if self.decide_to_use(Features::DEAD_LETTERING, 10) {
            keys = &[DELAY_QUEUE];
        } else if !self.rng.is_one_in(5) {
            content.exchange = self.rng.choose(&EXCHANGES).into();
            keys = &ROUTING_KEYS;
        }
        content.routing_key = self.rng.choose(keys).into();
        for extra_keys in [&mut content.cc, &mut content.bcc] {
            extra_keys.extend(self.decide_to_use(Features::CC_AND_BCC, 5).then(|| self.rng.choose(keys).into()));
        }

        if self.features.contains(Features::IDENTICAL_BODIES) && !self.rng.is_one_in(4) {
            // A client that receives a body and publishes it on another route forwards it, so the body names the route.
            if self.features.contains(Features::SHARED_CLIENT_NAME) {
                content.body = format!("{content:?}");
            }
            content.body += "ping";
        } else if self.rng.is_one_in(2) {
            content.id = Some(format!("id-{message_count}"));
            content.body = "order".into();
        } else if self.decide_to_use(Features::RPC, 2) {
            content.correlation_id = Some(format!("call-{message_count}"));
            content.reply_to = Some(REPLY_QUEUE.into());
            self.unanswered_requests.push(message_count);
        } else {
            // These bodies differ only in the middle.
            let padding = "x".repeat(300);
            content.body = format!("{padding}{message_count:08}{padding}");
        }
        content
    }

    /// Sends several publishes before the broker handles the first.
    fn publish_batch(&mut self) {
        let mut publisher = self.publishers.swap_remove(self.rng.next_below(self.publishers.len()));
        let is_transactional = publisher.mode == PublishMode::Transactions;
        let is_rolled_back = is_transactional && self.decide_to_use(Features::PUBLISH_FAILURES, 3);
        let is_closed = !is_transactional && self.decide_to_use(Features::PUBLISH_FAILURES, 12);
        let accepted = self.send_publishes(&mut publisher, is_rolled_back.then_some(Fate::RolledBack));
        if is_transactional {
            let method = if is_rolled_back { TxRollback } else { TxCommit };
            self.broker.capture.send_method(&mut publisher.socket, Client, method, &[]);
        }
        let is_closed_by_client = is_closed && self.rng.is_one_in(2);
        if is_closed_by_client {
            self.broker.capture.start_close(&mut publisher.socket);
        } else if is_closed {
            let content = Content { exchange: "missing".into(), ..Content::default() };
            publisher.send_publish(&mut self.broker, content, Some(Fate::Discarded));
        }
        if is_closed {
            self.send_publishes(&mut publisher, Some(Fate::Discarded));
        }
        for message_index in accepted.into_iter().filter(|_| !is_rolled_back) {
            publisher.route_publish(&mut self.broker, message_index);
            self.dispatch_deliveries();
        }

        let (capture, socket) = (&mut self.broker.capture, &mut publisher.socket);
        if is_transactional {
            let method = if is_rolled_back { TxRollbackOk } else { TxCommitOk };
            capture.send_method(socket, Broker, method, &[]);
        }
        if !is_closed {
            return self.publishers.push(publisher);
        }
        if !is_closed_by_client {
            capture.close_with_error(socket, 404, "NOT_FOUND - no exchange 'missing' in vhost '/'", BasicPublish);
            capture.start_close(socket);
        }
        capture.finish_close(socket);
        self.add_publisher();
    }

    /// Returns the indexes of the sent messages.
    fn send_publishes(&mut self, publisher: &mut Publisher, failure: Option<Fate>) -> Vec<usize> {
        let indexes = (0..=self.rng.next_below(self.max_batch_size)).map(|_| {
            let content = self.create_content(publisher.mode);
            publisher.send_publish(&mut self.broker, content, failure)
        });
        indexes.collect()
    }

    /// Replies to some of the requests that a consumer has acked.
    fn answer_requests(&mut self) {
        let socket = self.connect_client("worker");
        let mut server = Publisher::new(&mut self.broker, socket, PublishMode::Unconfirmed, false);
        for request_index in std::mem::take(&mut self.unanswered_requests) {
            let request = &self.broker.expectation.messages[request_index];
            if !request.copies.values().any(|&fate| fate == Fate::Acked) || self.rng.is_one_in(2) {
                self.unanswered_requests.push(request_index);
                continue;
            }
            let request_time = Some(request.publish_time);
            let correlation_id = request.content.correlation_id.clone();
            let reply = Content { routing_key: REPLY_QUEUE.into(), correlation_id, ..Content::default() };
            let reply_index = server.send_publish(&mut self.broker, reply, None);
            self.broker.expectation.messages[reply_index].request_time = request_time;
            server.route_publish(&mut self.broker, reply_index);
        }
        self.broker.capture.start_close(&mut server.socket);
        self.broker.capture.finish_close(&mut server.socket);
    }

    /// Lets one consumer poll, and settle deliveries in any order.
    fn settle_batch(&mut self) {
        if self.consumers.is_empty() {
            return;
        }
        let index = self.rng.next_below(self.consumers.len());
        for _ in 0..=self.rng.next_below(self.max_batch_size) {
            let is_negative = self.decide_to_use(Features::NEGATIVE_SETTLEMENTS, 3);
            let consumer = &mut self.consumers[index];
            if consumer.mode == ConsumeMode::Polling {
                consumer.deliver_next(&mut self.broker);
            }
            let Some(&tag) = consumer.unacked.keys().take(1 + self.rng.next_below(4)).next_back() else { return };
            let outcome = match self.rng.choose(&[Outcome::Requeued, Outcome::Rejected]) {
                Outcome::Rejected if consumer.queue_name == DEAD_LETTER_QUEUE => Outcome::Acked,
                outcome if is_negative => outcome,
                _ => Outcome::Acked,
            };
            consumer.settle_tag(&mut self.broker, tag, outcome, self.rng.is_one_in(3));
        }
    }

    fn fail_consumer(&mut self) {
        if self.consumers.is_empty() {
            return;
        }
        let mut consumer = self.consumers.swap_remove(self.rng.next_below(self.consumers.len()));
        consumer.abandon_deliveries(&mut self.broker);
        let capture = &mut self.broker.capture;
        match self.rng.next_below(3) {
            0 => capture.send_reset(&mut consumer.socket, Client),
            1 => {
                capture.start_close(&mut consumer.socket);
                capture.finish_close(&mut consumer.socket);
            }
            _ => {
                capture.send_request(&mut consumer.socket, (BasicRecover, &[&[1]]), (BasicRecoverOk, &[]));
                return self.consumers.push(consumer);
            }
        }
        let name = &consumer.queue_name;
        if self.broker.queues[name].options.is_auto_delete
            && self.consumers.iter().all(|other| other.queue_name != *name)
        {
            let options = self.broker.remove_queue(name);
            self.broker.declare_queue(name, options);
        }
    }

    fn change_topology(&mut self) {
        let queue_name = self.rng.choose(&WORK_QUEUES);
        match self.rng.next_below(8) {
            0 => self.broker.purge_queue(queue_name),
            1 if !self.broker.queues[queue_name].ready.is_empty() => self.broker.refuse_queue_delete(queue_name),
            2 if !self.broker.queues[queue_name].options.is_auto_delete => {
                for mut consumer in self.consumers.extract_if(.., |consumer| consumer.queue_name == queue_name) {
                    self.broker.capture.send_reset(&mut consumer.socket, Client);
                    consumer.abandon_deliveries(&mut self.broker);
                }
                let options = self.broker.delete_queue(queue_name);
                self.broker.declare_queue(queue_name, options);
            }
            3 => {
                let name = self.rng.choose(&EXCHANGES);
                let exchange = self.broker.delete_exchange(name);
                self.broker.declare_exchange(name, exchange);
            }
            4 | 5 => {
                let bindings = self.broker.router.bindings.iter();
                let bindings: Vec<_> = bindings.filter(|binding| binding.source != DEAD_LETTER_EXCHANGE).collect();
                if !bindings.is_empty() {
                    let binding = self.rng.choose(&bindings).clone();
                    self.broker.set_binding(binding, false);
                }
            }
            _ => {}
        }
        self.add_random_binding();
    }

    /// Delivers and acks every dead-lettered copy, since only its delivery shows that a message was dead-lettered.
    fn drain_dead_letters(&mut self) {
        if !self.features.contains(Features::DEAD_LETTERING) {
            return;
        }
        let queue_names = [DEAD_LETTER_QUEUE, RETRIED_QUEUE];
        self.broker.advance_time(RETRY_DELAY);
        for name in queue_names {
            self.add_consumer(name, ConsumeMode::Prefetch(0));
        }
        self.dispatch_deliveries();
        for consumer in self.consumers.iter_mut().filter(|consumer| queue_names.contains(&&*consumer.queue_name)) {
            if let Some((&tag, _)) = consumer.unacked.last_key_value() {
                consumer.settle_tag(&mut self.broker, tag, Outcome::Acked, true);
            }
        }
    }
}
