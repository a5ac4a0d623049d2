//! The bindings of one exchange, indexed so that routing a message does not scan them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};

use super::definition::Arguments;
use crate::base::Name;
use crate::model::digest::compute_digest;
use crate::model::ids::{ExchangeId, QueueId};

/// The topic pattern word that matches exactly one word.
const SINGLE_WILDCARD: &[u8] = b"*";
/// The topic pattern word that matches zero or more words.
const MULTI_WILDCARD: &[u8] = b"#";

/// A queue or an exchange, as the target of a binding or a declaration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Destination {
    Queue(QueueId),
    Exchange(ExchangeId),
}

/// A binding without its source exchange. Bindings that differ only in `arguments` are distinct.
#[derive(Clone)]
pub struct Binding {
    pub key: Name,
    pub destination: Destination,
    pub arguments: Arguments,
}

impl Binding {
    pub(super) fn compute_id(&self) -> BindingId {
        BindingId {
            key_digest: PathDigest::from_key(&self.key),
            destination: Some(self.destination),
            arguments_digest: compute_digest(&self.arguments.0),
        }
    }
}

/// Identifies a binding within its exchange. The default value sorts first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct BindingId {
    key_digest: PathDigest,
    /// This is `None` only in the lower bound of a range.
    destination: Option<Destination>,
    arguments_digest: u64,
}

/// The digest of a sequence of words. It identifies a key, and a node in the trie of topic patterns.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct PathDigest(u64);

impl PathDigest {
    fn from_key(key: &[u8]) -> Self {
        split_words(key).fold(Self::default(), Self::append_word)
    }

    fn append_word(self, word: &[u8]) -> Self {
        Self(compute_digest((self.0, word)))
    }
}

/// A trie node that a prefix of a routing key has reached.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct MatchState {
    node: PathDigest,
    /// Whether the node's last word is [`MULTI_WILDCARD`], so that it also consumes the next word.
    is_repeating: bool,
}

type MatchStates = SmallVec<[MatchState; 4]>;

/// The bindings whose source is one exchange.
#[derive(Default)]
pub struct BindingTable {
    bindings: BTreeMap<BindingId, Binding>,
    /// The number of bindings to each destination.
    destination_counts: BTreeMap<Destination, usize>,
    /// The trie of the keys that contain a wildcard: the number of bindings at or below each node.
    pattern_nodes: HashMap<PathDigest, usize>,
}

impl BindingTable {
    pub fn is_empty(&self) -> bool {
        self.bindings.is_empty()
    }

    /// Iterates over the bindings in an arbitrary but reproducible order.
    pub fn iter(&self) -> impl Iterator<Item = &Binding> {
        self.bindings.values()
    }

    /// Iterates over the distinct destinations, which are those that a fanout exchange routes to.
    pub fn iter_destinations(&self) -> impl Iterator<Item = Destination> {
        self.destination_counts.keys().copied()
    }

    pub(super) fn contains(&self, id: BindingId) -> bool {
        self.bindings.contains_key(&id)
    }

    /// Adds `binding`, whose id is `id`, unless it is present.
    pub(super) fn insert(&mut self, id: BindingId, binding: Binding) {
        let Entry::Vacant(entry) = self.bindings.entry(id) else { return };
        *self.destination_counts.entry(binding.destination).or_default() += 1;
        for node in iter_pattern_nodes(&binding.key) {
            *self.pattern_nodes.entry(node).or_default() += 1;
        }
        entry.insert(binding);
    }

    pub(super) fn remove(&mut self, id: BindingId) -> Option<Binding> {
        let binding = self.bindings.remove(&id)?;
        if self.destination_counts.get_mut(&binding.destination).is_some_and(decrement_to_zero) {
            self.destination_counts.remove(&binding.destination);
        }
        for node in iter_pattern_nodes(&binding.key) {
            if self.pattern_nodes.get_mut(&node).is_some_and(decrement_to_zero) {
                self.pattern_nodes.remove(&node);
            }
        }
        Some(binding)
    }

    pub(super) fn list_ids(&self) -> Vec<BindingId> {
        self.bindings.keys().copied().collect()
    }

    /// Iterates over the destinations of the bindings whose key equals `routing_key`.
    pub(super) fn iter_direct_matches(&self, routing_key: &[u8]) -> impl Iterator<Item = Destination> {
        self.iter_key_destinations(PathDigest::from_key(routing_key))
    }

    /// Iterates over the destinations of the bindings whose key, as a topic pattern, matches `routing_key`.
    /// A destination can repeat.
    pub(super) fn iter_topic_matches(&self, routing_key: &[u8]) -> impl Iterator<Item = Destination> {
        let mut states: MatchStates = smallvec![MatchState { node: PathDigest::default(), is_repeating: false }];
        self.add_empty_matches(&mut states);
        for word in split_words(routing_key) {
            let previous_states = std::mem::take(&mut states);
            for state in previous_states {
                let children = [word, SINGLE_WILDCARD].map(|pattern_word| self.find_child(state.node, pattern_word));
                states.extend(children.into_iter().flatten().chain(state.is_repeating.then_some(state)));
            }
            self.add_empty_matches(&mut states);
        }
        let pattern_matches = states.into_iter().flat_map(|state| self.iter_key_destinations(state.node));
        pattern_matches.chain(self.iter_direct_matches(routing_key))
    }

    /// Adds the states in which [`MULTI_WILDCARD`] matches no word, and removes duplicates. Without the latter, a
    /// pattern with many wildcards would take exponential time.
    fn add_empty_matches(&self, states: &mut MatchStates) {
        let mut index = 0;
        while let Some(state) = states.get(index) {
            states.extend(self.find_child(state.node, MULTI_WILDCARD));
            index += 1;
        }
        states.sort_unstable();
        states.dedup();
    }

    fn find_child(&self, parent: PathDigest, pattern_word: &[u8]) -> Option<MatchState> {
        let node = parent.append_word(pattern_word);
        self.pattern_nodes
            .contains_key(&node)
            .then(|| MatchState { node, is_repeating: pattern_word == MULTI_WILDCARD })
    }

    fn iter_key_destinations(&self, key_digest: PathDigest) -> impl Iterator<Item = Destination> + use<'_> {
        let following = self.bindings.range(BindingId { key_digest, ..BindingId::default() }..);
        following.take_while(move |(id, _)| id.key_digest == key_digest).map(|(_, binding)| binding.destination)
    }
}

/// Decrements `count`, and returns whether it has become zero.
fn decrement_to_zero(count: &mut usize) -> bool {
    *count -= 1;
    *count == 0
}

/// Iterates over the trie nodes on the path of `key`. A key without a wildcard has none.
fn iter_pattern_nodes(key: &[u8]) -> impl Iterator<Item = PathDigest> {
    let is_pattern = split_words(key).any(|word| word == SINGLE_WILDCARD || word == MULTI_WILDCARD);
    split_words(key).take_while(move |_| is_pattern).scan(PathDigest::default(), |node, word| {
        *node = node.append_word(word);
        Some(*node)
    })
}

/// Splits `key` at each dot. An empty key has no words.
fn split_words(key: &[u8]) -> impl Iterator<Item = &[u8]> {
    key.split(|&byte| byte == b'.').filter(|_| !key.is_empty())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use slotmap::SlotMap;

    use super::*;

    /// Lists every key of at most `max_length` words from `alphabet`.
    fn list_keys(alphabet: &[&str], max_length: usize) -> Vec<String> {
        let mut keys: Vec<Vec<&str>> = vec![Vec::new()];
        let mut index = 0;
        while keys[index].len() < max_length {
            let prefix = keys[index].clone();
            keys.extend(alphabet.iter().map(|word| [&prefix[..], &[word]].concat()));
            index += 1;
        }
        keys.iter().map(|words| words.join(".")).collect()
    }

    /// The recursive definition of a topic match.
    fn is_topic_match(pattern: &[&[u8]], words: &[&[u8]]) -> bool {
        match pattern {
            [] => words.is_empty(),
            [b"#", rest @ ..] => (0..=words.len()).any(|count| is_topic_match(rest, &words[count..])),
            [first, rest @ ..] => {
                words.first().is_some_and(|word| *first == b"*" || first == word) && is_topic_match(rest, &words[1..])
            }
        }
    }

    #[test]
    fn topic_matches_equal_the_recursive_definition_after_insertions_and_removals() {
        let mut queue_ids = SlotMap::<QueueId, ()>::with_key();
        let mut table = BindingTable::default();
        for pattern in list_keys(&["a", "b", "*", "#"], 4) {
            let destination = Destination::Queue(queue_ids.insert(()));
            let binding = Binding { key: pattern.as_str().into(), destination, arguments: Arguments::default() };
            table.insert(binding.compute_id(), binding);
        }
        while !table.is_empty() {
            for key in list_keys(&["a", "b"], 4) {
                let words: Vec<_> = split_words(key.as_bytes()).collect();
                let expected: BTreeSet<_> = (table.iter())
                    .filter(|binding| is_topic_match(&split_words(&binding.key).collect::<Vec<_>>(), &words))
                    .map(|binding| binding.destination)
                    .collect();
                assert_eq!(table.iter_topic_matches(key.as_bytes()).collect::<BTreeSet<_>>(), expected, "key {key:?}");
            }
            for id in table.list_ids().into_iter().step_by(2) {
                table.remove(id);
            }
        }
        assert!(table.pattern_nodes.is_empty() && table.destination_counts.is_empty());
    }
}
