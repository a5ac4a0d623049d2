//! The list of all rules, from which `amqpscope explain` and `docs/rules.md` are generated.

use super::engine::Rule;
use super::{
    acks, backlog, capture, churn, close_errors, consumers, disconnects, durability, framing, handshake, heartbeats,
    publishers, redelivery, stalls, transport,
};
use crate::base::text::{SanitizedText, find_closest_match};

/// Returns every rule in the order of the rule reference: by category, and within a category as listed here.
pub fn list_rules() -> Vec<&'static Rule> {
    let mut rules = [
        acks::RULES,
        heartbeats::RULES,
        close_errors::RULES,
        &handshake::list_rules(),
        disconnects::RULES,
        framing::RULES,
        redelivery::RULES,
        &stalls::list_rules(),
        consumers::RULES,
        backlog::RULES,
        &publishers::list_rules(),
        durability::RULES,
        churn::RULES,
        transport::RULES,
        capture::RULES,
    ]
    .concat();
    rules.sort_by_key(|rule| rule.category);
    rules
}

impl Rule {
    /// Returns the rule with `id`, or an error message that suggests the most similar id.
    pub fn find_by_id(id: &str) -> Result<&'static Self, String> {
        let rules = list_rules();
        if let Some(rule) = rules.iter().find(|rule| rule.id == id) {
            return Ok(rule);
        }
        let advice = match find_closest_match(id, rules.iter().map(|rule| rule.id)) {
            Some(closest_id) => format!("did you mean `{closest_id}`?"),
            None => "`amqpscope explain` lists them".into(),
        };
        Err(format!("there is no rule `{}`; {advice}", SanitizedText(id.as_bytes())))
    }
}
