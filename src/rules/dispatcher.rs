//! Passes each model event to every rule group, with a context that matches the scope of the event.

use super::capture::Coverage;
use super::engine::{
    ChannelContext, ConnectionContext, EngineState, FindingStore, RuleContext, RuleGroup, RuleSettings, Thresholds,
};
use super::incidents::IncidentTracker;
use super::{
    acks, backlog, capture, churn, close_errors, consumers, disconnects, durability, framing, handshake, heartbeats,
    publishers, redelivery, stalls, transport,
};
use crate::model::{EventKind, Model, ModelEvent};

/// Evaluates all rules and stores their findings.
#[derive(Default)]
pub struct RuleEngine {
    pub findings: FindingStore,
    thresholds: Thresholds,
    state: EngineState,
    groups: RuleGroups,
}

impl RuleEngine {
    pub fn new(settings: RuleSettings) -> Self {
        Self { thresholds: settings.thresholds.clone(), findings: FindingStore::new(settings), ..Self::default() }
    }

    /// Passes `event` to every rule group.
    ///
    /// This is inlined where the model emits a per-message event. The kind is a constant there, so only the code of the
    /// groups that handle it remains.
    #[inline(always)]
    pub fn handle_event(&mut self, model: &Model, event: &ModelEvent<'_>) {
        let mut context = RuleContext::new(model, event, &self.thresholds, &mut self.findings, &mut self.state);
        match EventScope::from_kind(&event.kind) {
            EventScope::Global | EventScope::Message => self.groups.handle_event(&mut context, &event.kind),
            EventScope::Connection => {
                if let Some(mut context) = context.resolve_connection() {
                    self.groups.handle_connection_event(&mut context, &event.kind);
                }
            }
            EventScope::Channel => {
                if let Some(mut context) = context.resolve_channel() {
                    self.groups.handle_channel_event(&mut context, &event.kind);
                }
            }
        }
    }

    pub fn get_incidents(&self) -> &IncidentTracker {
        &self.groups.incidents
    }

    pub fn get_coverage(&self) -> &Coverage {
        &self.groups.capture.coverage
    }
}

/// Selects the method of [`RuleGroup`] that receives an event.
enum EventScope {
    /// The event concerns the capture as a whole.
    Global,
    /// The event occurs for every message, so its connection and channel are looked up only on demand.
    Message,
    Connection,
    Channel,
}

impl EventScope {
    #[inline(always)]
    fn from_kind(kind: &EventKind) -> Self {
        use EventKind::*;
        match kind {
            ConnectionRefused(_) | Source(_) | PacketSkipped(_) | FlowSkipped(_) | LimitReached(_) => Self::Global,
            Tick | CaptureFinished => Self::Global,

            Published { .. } | Confirmed { .. } | Delivered { .. } | Settled { .. } => Self::Message,
            Abandoned(_) | TraceEnded(_) => Self::Message,

            CoordinatorAttached => Self::Connection,
            Connected | ProtocolDetected(_) | TlsChanged | MidstreamStart | ConnectionOpened => Self::Connection,
            Blocked | Unblocked | ConnectionClosing(_) | ConnectionEnded | ConnectionFinalized => Self::Connection,
            Silent { .. } | ZeroWindow { .. } | Gap { .. } | Unidirectional(_) => Self::Connection,
            FramingError { .. } | ProtocolViolation { .. } | OversizedHeader { .. } => Self::Connection,

            ChannelOpened | ChannelClosing(_) | ChannelEnded | LinkFailed(..) => Self::Channel,
            Declared(_) | Bound { .. } | QueueDepth(..) => Self::Channel,
            PrefetchSet | Subscribed(_) | ConsumerDescribed(_) | Cancelled(..) | GetEmpty(_) => Self::Channel,
            PublishDiscarded { .. } => Self::Channel,
            Nacked { .. } | Returned { .. } | Recovering | UnmatchedSettlement { .. } => Self::Channel,
        }
    }
}

/// Declares `RuleGroups`, which has a field for each group and forwards every event to them in order.
///
/// The calls are static, because a list of trait objects would cost a virtual call per group and message.
macro_rules! declare_rule_groups {
    ($($field:ident: $group:ty,)*) => {
        #[derive(Default)]
        struct RuleGroups {
            $($field: $group,)*
        }

        impl RuleGroup for RuleGroups {
            #[inline(always)]
            fn handle_event(&mut self, context: &mut RuleContext, kind: &EventKind) {
                $(self.$field.handle_event(context, kind);)*
            }

            fn handle_connection_event(&mut self, context: &mut ConnectionContext, kind: &EventKind) {
                $(self.$field.handle_connection_event(context, kind);)*
            }

            fn handle_channel_event(&mut self, context: &mut ChannelContext, kind: &EventKind) {
                $(self.$field.handle_channel_event(context, kind);)*
            }
        }
    };
}

// A group that explains why a connection ended must precede `close_errors` and `disconnects`, which report the rest.
declare_rule_groups! {
    acks: acks::AckRules,
    framing: framing::FramingRules,
    heartbeats: heartbeats::HeartbeatRules,
    handshake: handshake::HandshakeRules,
    close_errors: close_errors::CloseErrorRules,
    disconnects: disconnects::DisconnectRules,
    stalls: stalls::StallRules,
    consumers: consumers::ConsumerRules,
    redelivery: redelivery::RedeliveryRules,
    backlog: backlog::BacklogRules,
    publishers: publishers::PublisherRules,
    durability: durability::DurabilityRules,
    churn: churn::ChurnRules,
    transport: transport::TransportRules,
    capture: capture::CaptureRules,
    incidents: IncidentTracker,
}
