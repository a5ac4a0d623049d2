//! Removes the parts of a snapshot that the `[snapshot.ignore]` configuration table names.
//!
//! `diff` applies the rules to stored snapshots too, so a new rule does not require regenerating them.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::format::{
    BindingRecord, BindingTarget, ClientRecord, DeclarationRecord, PublishesByRoutingKey, Snapshot, SnapshotArguments,
    strip_default_exchange, strip_vhost_suffix,
};
use crate::base::glob::Glob;

/// The `[snapshot.ignore]` table. Except for `fields`, each key lists glob patterns for the names to remove.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct IgnoreRules {
    arguments: Vec<Glob>,
    clients: Vec<Glob>,
    exchanges: Vec<Glob>,
    fields: Vec<IgnoredField>,
    headers: Vec<Glob>,
    queues: Vec<Glob>,
    routing_keys: Vec<Glob>,
    rules: Vec<Glob>,
}

impl IgnoreRules {
    /// Removes everything that the rules match from `snapshot`.
    pub fn apply_to_snapshot(&self, snapshot: &mut Snapshot) {
        snapshot.clients.retain(|name, _| is_retained(&self.clients, name));
        for client in snapshot.clients.values_mut() {
            self.apply_to_client(client);
        }
        snapshot
            .findings
            .retain(|finding| is_retained(&self.clients, &finding.client) && is_retained(&self.rules, &finding.rule));
        self.apply_to_declarations(&self.exchanges, &mut snapshot.exchanges);
        self.apply_to_declarations(&self.queues, &mut snapshot.queues);
        // The arguments are part of a binding's sort key, so the set has to be rebuilt.
        for mut binding in std::mem::take(&mut snapshot.bindings) {
            if self.is_binding_retained(&binding) {
                self.apply_to_arguments(&mut binding.arguments);
                snapshot.bindings.insert(binding);
            }
        }
    }

    fn apply_to_declarations(&self, ignored_names: &[Glob], declarations: &mut BTreeMap<String, DeclarationRecord>) {
        declarations.retain(|name, _| is_retained(ignored_names, name));
        for declaration in declarations.values_mut() {
            self.apply_to_arguments(&mut declaration.arguments);
        }
    }

    fn is_binding_retained(&self, binding: &BindingRecord) -> bool {
        let is_target_retained = match &binding.target {
            BindingTarget::Exchange(name) => is_retained(&self.exchanges, name),
            BindingTarget::Queue(name) => is_retained(&self.queues, name),
        };
        is_target_retained
            && is_retained(&self.exchanges, &binding.exchange)
            && is_retained(&self.routing_keys, &binding.key)
    }

    fn apply_to_arguments(&self, arguments: &mut SnapshotArguments) {
        arguments.retain(|name, _| is_retained(&self.arguments, name));
    }

    fn apply_to_client(&self, client: &mut ClientRecord) {
        client.consumes.retain(|queue, _| is_retained(&self.queues, queue));
        for consume in client.consumes.values_mut() {
            self.apply_to_arguments(&mut consume.arguments);
        }
        for (exchange, publishes) in &mut client.publishes {
            self.apply_to_publishes(exchange, publishes);
        }
        client.publishes.retain(|exchange, publishes| is_retained(&self.exchanges, exchange) && !publishes.is_empty());
        for field in &self.fields {
            field.remove_from_client(client);
        }
    }

    fn apply_to_publishes(&self, exchange: &str, publishes: &mut PublishesByRoutingKey) {
        // A routing key of the default exchange is a queue name, so the queue patterns apply to it too.
        let is_default_exchange = strip_default_exchange(exchange).is_some();
        publishes.retain(|routing_key, _| {
            is_retained(&self.routing_keys, routing_key)
                && (!is_default_exchange || is_retained(&self.queues, routing_key))
        });
        for publish in publishes.values_mut() {
            publish.headers.retain(|name| is_retained(&self.headers, name));
        }
    }
}

/// Returns whether no pattern in `ignored_names` matches `name`, either with or without its virtual host suffix.
fn is_retained(ignored_names: &[Glob], name: &str) -> bool {
    let unqualified_name = strip_vhost_suffix(name);
    !ignored_names.iter().any(|glob| glob.is_match(name) || glob.is_match(unqualified_name))
}

/// A snapshot key that can be removed from every client.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum IgnoredField {
    ChannelEnds,
    ConnectionEnds,
    ContentType,
    Heartbeat,
    /// This removes both `prefetch` and `shared_prefetch`.
    Prefetch,
    Properties,
    Protocol,
    Settles,
}

impl IgnoredField {
    fn remove_from_client(self, client: &mut ClientRecord) {
        let publishes = client.publishes.values_mut().flat_map(BTreeMap::values_mut);
        let consumes = client.consumes.values_mut();
        match self {
            Self::ChannelEnds => client.channel_ends.clear(),
            Self::ConnectionEnds => client.connection_ends.clear(),
            Self::Heartbeat => client.heartbeat.clear(),
            Self::Protocol => client.protocol.clear(),
            Self::ContentType => {
                for publish in publishes {
                    publish.content_type.clear();
                }
            }
            Self::Properties => {
                for publish in publishes {
                    publish.properties.clear();
                }
            }
            Self::Prefetch => {
                for consume in consumes {
                    consume.prefetch.clear();
                    consume.shared_prefetch.clear();
                }
            }
            Self::Settles => {
                for consume in consumes {
                    consume.settles.clear();
                }
            }
        }
    }
}
