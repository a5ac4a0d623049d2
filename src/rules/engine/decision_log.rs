//! Logs, for `-v` and `-vv`, why a rule did not report a finding as the user might expect.

use foldhash::HashSet;
use tracing::Level;
use tracing::level_filters::LevelFilter;

use super::rule::Rule;
use crate::base::PacketRef;

/// The `tracing` target of all decisions.
const TARGET: &str = "amqpscope::rules";
/// The number of logged decisions that are remembered. Beyond it the set is cleared, so a line can be repeated.
const MAX_REMEMBERED_DECISIONS: usize = 65_536;

/// A decision that makes a finding absent from the report, or less severe than its rule's default.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Decision {
    /// The finding was not raised, because the capture cannot prove it or because of a limit.
    Withheld,
    /// The finding was not raised, because the pattern is harmless in this situation. Only `-vv` logs this.
    Exempted,
    /// The finding is reported as a note.
    Downgraded,
    /// Later packets disproved the finding.
    Withdrawn,
    /// A more specific or a confirmed finding reports the same cause.
    Replaced,
    /// The finding is reported, but cannot fail `check`.
    Allowed,
}

/// Logs each distinct decision once per connection, so that a decision per message yields one line.
#[derive(Default)]
pub(super) struct DecisionLog {
    logged: HashSet<DecisionKey>,
}

#[derive(PartialEq, Eq, Hash)]
struct DecisionKey {
    rule_id: &'static str,
    decision: Decision,
    reason: &'static str,
    connection: Option<u64>,
}

impl DecisionLog {
    /// Returns whether any decision can be logged. This is a single atomic load.
    #[inline]
    pub fn is_enabled() -> bool {
        LevelFilter::current() >= LevelFilter::INFO
    }

    /// Logs `decision` about `rule`, unless it was already logged for `reason` and `connection`, a sequential id.
    ///
    /// `reason` is static so that it cannot contain data from the wire.
    #[cold]
    pub fn record(
        &mut self,
        rule: &'static Rule,
        decision: Decision,
        reason: &'static str,
        packet_ref: PacketRef,
        connection: Option<u64>,
    ) {
        if decision == Decision::Exempted && !tracing::enabled!(Level::DEBUG) {
            return;
        }
        if self.logged.len() == MAX_REMEMBERED_DECISIONS {
            self.logged.clear();
        }
        if !self.logged.insert(DecisionKey { rule_id: rule.id, decision, reason, connection }) {
            return;
        }

        let packet = packet_ref.packet_id.get_number();
        let outcome = match decision {
            Decision::Withheld => "withheld",
            Decision::Exempted => "not applicable",
            Decision::Downgraded => "downgraded to a note",
            Decision::Withdrawn => "withdrawn",
            Decision::Replaced => "replaced",
            Decision::Allowed => "allowed",
        };
        if decision == Decision::Exempted {
            tracing::debug!(target: TARGET, rule = rule.id, packet, connection, reason, "finding {outcome}");
        } else {
            tracing::info!(target: TARGET, rule = rule.id, packet, connection, reason, "finding {outcome}");
        }
    }
}
