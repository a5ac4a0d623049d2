//! Compares the exchanges, queues and bindings of two snapshots.

use std::fmt::Write;

use super::change::{Change, ChangeCollector, ChangeSubject, Presence, describe_flag_change, join_by_key};
use crate::base::text::join_items;
use crate::rules::Severity;
use crate::snapshot::format::{BindingRecord, BindingTarget, DeclarationRecord, Snapshot};

/// Returns the changes to the exchanges, then to the queues, and then to the bindings.
pub fn compare_topology(old: &Snapshot, new: &Snapshot) -> Vec<Change> {
    let mut changes = Vec::new();
    for (name, old_record, new_record) in join_by_key(&old.exchanges, &new.exchanges) {
        let subject = ChangeSubject { exchange: Some(name.clone()), ..ChangeSubject::default() };
        let mut collector = ChangeCollector::new(&mut changes, subject);
        compare_declarations(&mut collector, "exchanges", "exchange", name, old_record, new_record);
    }
    for (name, old_record, new_record) in join_by_key(&old.queues, &new.queues) {
        let subject = ChangeSubject { queue: Some(name.clone()), ..ChangeSubject::default() };
        let mut collector = ChangeCollector::new(&mut changes, subject);
        compare_declarations(&mut collector, "queues", "queue", name, old_record, new_record);
    }
    for binding in old.bindings.symmetric_difference(&new.bindings) {
        add_binding_change(&mut changes, binding, Presence::new(new.bindings.contains(binding)));
    }
    changes
}

/// Compares the declarations of the exchange or queue `name`; `noun` is the entity type. `field` is the key that lists
/// it.
fn compare_declarations(
    collector: &mut ChangeCollector<'_>,
    field: &'static str,
    noun: &str,
    name: &str,
    old: Option<&DeclarationRecord>,
    new: Option<&DeclarationRecord>,
) {
    let object = format!("{noun} {name}");
    let (Some(old), Some(new)) = (old, new) else {
        let presence = Presence::new(new.is_some());
        collector.add_presence_change(field, name, presence, &format!("{object} is {presence} declared"));
        return;
    };
    collector.compare_setting("type", &old.r#type, &new.r#type, &format!("type of {object}"));
    for (flag_field, adjective, old_values, new_values) in [
        ("durable", "durable", &old.durable, &new.durable),
        ("exclusive", "exclusive", &old.exclusive, &new.exclusive),
        ("auto_delete", "auto-delete", &old.auto_delete, &new.auto_delete),
        ("internal", "internal", &old.internal, &new.internal),
    ] {
        collector.compare_values(Severity::Warning, flag_field, old_values, new_values, || {
            format!("{object} is {} {adjective}", describe_flag_change(new_values))
        });
    }
    collector.compare_arguments(&old.arguments, &new.arguments, &object);
}

fn add_binding_change(changes: &mut Vec<Change>, binding: &BindingRecord, presence: Presence) {
    let BindingRecord { exchange, target, key, arguments } = binding;
    let mut subject =
        ChangeSubject { exchange: Some(exchange.clone()), routing_key: Some(key.clone()), ..ChangeSubject::default() };
    let mut message = match target {
        BindingTarget::Exchange(name) => format!("exchange {name}"),
        BindingTarget::Queue(name) => {
            subject.queue = Some(name.clone());
            format!("queue {name}")
        }
    };
    _ = write!(message, " is {presence} bound to {exchange}");
    if !key.is_empty() {
        _ = write!(message, " by {key}");
    }
    for (name, values) in arguments {
        _ = write!(message, ", {name}={}", join_items(values, " and "));
    }
    ChangeCollector::new(changes, subject).add_presence_change("bindings", binding, presence, &message);
}
