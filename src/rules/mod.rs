//! Turns model events into findings.
//!
//! `engine` has the types that all rules share, and `dispatcher` passes each event to every rule group. Each other
//! module is one rule group: it declares its rules with their explanations, and implements `RuleGroup` for them.

mod acks;
mod backlog;
mod capture;
mod catalog;
mod churn;
mod close_errors;
mod consumers;
mod disconnects;
mod dispatcher;
mod durability;
mod engine;
mod framing;
mod handshake;
mod heartbeats;
mod idle_cuts;
mod incidents;
mod publishers;
mod redelivery;
mod silence;
mod stalls;
mod transport;

pub use capture::{Coverage, Deficiency};
pub use catalog::list_rules;
pub use dispatcher::RuleEngine;
pub use engine::{
    Category, Confidence, ConfigDuration, Evidence, Finding, FindingScope, FindingStore, MAX_FINDING_CONNECTIONS, Rule,
    RuleSettings, Severity, Subject, Thresholds, ValueSet,
};
pub use incidents::{ClientImpact, Incident, IncidentCause, IncidentTracker, RECOVERY_WINDOW};
