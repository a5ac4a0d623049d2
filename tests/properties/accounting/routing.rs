//! Exchanges and bindings, which route as RabbitMQ's documentation specifies.

use std::collections::{BTreeMap, BTreeSet};

use super::wire::{Content, Table};

pub struct Exchange {
    /// `direct`, `fanout`, `topic` or `headers`.
    pub kind: &'static str,
    /// Receives the messages that match no binding of this exchange.
    pub alternate_exchange: Option<String>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Destination {
    Queue(String),
    Exchange(String),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Binding {
    pub source: String,
    pub destination: Destination,
    pub key: String,
    pub arguments: Table,
}

impl Binding {
    fn matches_message(&self, exchange_kind: &str, routing_keys: &[&String], headers: &Table) -> bool {
        let split_words = |key| str::split(key, '.').collect::<Vec<_>>();
        match exchange_kind {
            "direct" => routing_keys.contains(&&self.key),
            "topic" => routing_keys.iter().any(|key| matches_topic(&split_words(&self.key), &split_words(key))),
            "headers" => {
                let conditions = self.arguments.iter().filter(|(name, _)| !name.starts_with("x-"));
                let mut results = conditions.map(|(name, value)| headers.get(name) == Some(value));
                let needs_one = self.arguments.get("x-match") == Some(&"any".into());
                if needs_one { results.any(|is_equal| is_equal) } else { results.all(|is_equal| is_equal) }
            }
            _ => true,
        }
    }
}

/// In `pattern`, `*` matches one word, and `#` any number of words.
fn matches_topic(pattern: &[&str], words: &[&str]) -> bool {
    match pattern {
        [] => words.is_empty(),
        ["#", rest @ ..] => (0..=words.len()).any(|count| matches_topic(rest, &words[count..])),
        [first, rest @ ..] => {
            words.first().is_some_and(|word| *first == "*" || first == word) && matches_topic(rest, &words[1..])
        }
    }
}

#[derive(Default)]
pub struct Router {
    pub exchanges: BTreeMap<String, Exchange>,
    pub bindings: BTreeSet<Binding>,
}

impl Router {
    /// Returns the names of the queues that receive a copy. The default exchange can name a queue that does not exist.
    pub fn route_message(&self, content: &Content) -> BTreeSet<String> {
        let routing_keys: Vec<_> = [&content.routing_key].into_iter().chain(&content.cc).chain(&content.bcc).collect();
        if content.exchange.is_empty() {
            return routing_keys.into_iter().cloned().collect();
        }
        let mut queues = BTreeSet::new();
        let mut visited = BTreeSet::new();
        let mut pending = vec![Destination::Exchange(content.exchange.clone())];
        while let Some(destination) = pending.pop() {
            match destination {
                Destination::Queue(name) => _ = queues.insert(name),
                Destination::Exchange(name) if visited.insert(name.clone()) => {
                    let exchange = &self.exchanges[&name];
                    let bindings = self.bindings.iter().filter(|binding| {
                        binding.source == name
                            && binding.matches_message(exchange.kind, &routing_keys, &content.headers)
                    });
                    let destinations: Vec<_> = bindings.map(|binding| binding.destination.clone()).collect();
                    if destinations.is_empty() {
                        pending.extend(exchange.alternate_exchange.clone().map(Destination::Exchange));
                    }
                    pending.extend(destinations);
                }
                Destination::Exchange(_) => {}
            }
        }
        queues
    }
}
