//! The context in which a rule handles an event: read access to the model, and the operations on findings.

use std::hash::Hash;

use foldhash::HashSet;

use super::decision_log::{Decision, DecisionLog};
use super::fact_usage::with_fact_sources;
use super::finding::Subject;
use super::finding_store::{FindingId, FindingKey, FindingStore, OccurrenceHandle};
use super::occurrence::Occurrence;
use super::rule::{Category, Rule, Severity};
use super::settings::Thresholds;
use crate::base::{Name, PacketRef};
use crate::model::{
    Channel, ChannelId, ChannelRef, Connection, ConnectionId, ConsumerId, Fact, FactSource, Model, ModelEvent, QueueId,
    compute_digest, normalize_name,
};

/// The state that all rule groups share, apart from the findings.
#[derive(Default)]
pub struct EngineState {
    decision_log: DecisionLog,
    /// The connections whose end a finding already explains.
    explained_disconnects: HashSet<ConnectionId>,
}

/// The context of one event.
///
/// The type parameters are the types of `connection` and `channel`. They are `()` until a lookup has succeeded, so a
/// rule that uses the channel of an event without one does not compile.
pub struct RuleContext<'a, MaybeConnection = (), MaybeChannel = ()> {
    pub model: &'a Model,
    pub thresholds: &'a Thresholds,
    /// The packet that caused the event.
    pub packet_ref: PacketRef,
    /// This is null if the event has no connection.
    pub connection_id: ConnectionId,
    /// This is null if the event has no channel.
    pub channel_id: ChannelId,
    pub connection: MaybeConnection,
    pub channel: MaybeChannel,
    findings: &'a mut FindingStore,
    state: &'a mut EngineState,
}

/// The context of an event on an existing connection.
pub type ConnectionContext<'a> = RuleContext<'a, &'a Connection>;

/// The context of an event on an existing channel.
pub type ChannelContext<'a> = RuleContext<'a, &'a Connection, &'a Channel>;

impl<'a> RuleContext<'a> {
    #[inline]
    pub fn new(
        model: &'a Model,
        event: &ModelEvent<'_>,
        thresholds: &'a Thresholds,
        findings: &'a mut FindingStore,
        state: &'a mut EngineState,
    ) -> Self {
        Self {
            model,
            thresholds,
            packet_ref: event.packet_ref,
            connection_id: event.connection_id,
            channel_id: event.channel_id,
            connection: (),
            channel: (),
            findings,
            state,
        }
    }

    /// Looks up the event's connection. Returns `None` if it has none.
    #[inline]
    pub fn resolve_connection(&mut self) -> Option<ConnectionContext<'_>> {
        let connection = self.model.connections.get(self.connection_id)?;
        Some(self.reborrow_with(connection, ()))
    }

    /// Looks up the event's connection and channel. Returns `None` if it has no channel.
    #[inline]
    pub fn resolve_channel(&mut self) -> Option<ChannelContext<'_>> {
        self.create_channel_context(self.channel_id)
    }

    /// Returns a context for the same packet on the channel `channel_id`, or `None` if that channel does not exist.
    #[inline]
    pub fn create_channel_context(&mut self, channel_id: ChannelId) -> Option<ChannelContext<'_>> {
        let channel = self.model.channels.get(channel_id)?;
        let connection = self.model.connections.get(channel.connection)?;
        Some(RuleContext { connection_id: channel.connection, channel_id, ..self.reborrow_with(connection, channel) })
    }

    #[inline]
    fn reborrow_with<MaybeConnection, MaybeChannel>(
        &mut self,
        connection: MaybeConnection,
        channel: MaybeChannel,
    ) -> RuleContext<'_, MaybeConnection, MaybeChannel> {
        RuleContext {
            model: self.model,
            thresholds: self.thresholds,
            packet_ref: self.packet_ref,
            connection_id: self.connection_id,
            channel_id: self.channel_id,
            connection,
            channel,
            findings: self.findings,
            state: self.state,
        }
    }
}

/// Lookups in the model.
impl<'a, MaybeConnection, MaybeChannel> RuleContext<'a, MaybeConnection, MaybeChannel> {
    /// Returns the sequential id of the event's connection, if it has one.
    pub(super) fn get_connection_number(&self) -> Option<u64> {
        self.model.connections.get(self.connection_id).map(|connection| connection.sequential_id)
    }

    /// Returns the number of the event's channel, if it has one.
    pub(super) fn get_channel_number(&self) -> Option<u16> {
        self.model.channels.get(self.channel_id).map(Channel::get_number)
    }

    /// Returns the queue of a consumer, or `None` if its subscription is not in the capture.
    #[inline]
    pub fn get_queue_id(&self, consumer_id: ConsumerId) -> Option<QueueId> {
        self.model.consumers.get(consumer_id)?.queue
    }

    pub fn get_queue_name(&self, consumer_id: ConsumerId) -> Option<&'a Name> {
        self.model.topology.get_queue_name(self.get_queue_id(consumer_id))
    }

    /// Returns a grouping key that is equal for consumers whose queue names differ only in generated parts.
    pub fn get_queue_key(&self, consumer_id: ConsumerId) -> Option<Name> {
        self.get_queue_name(consumer_id).map(|name| normalize_name(name))
    }
}

/// Operations on findings. Occurrences with the same rule, client and `grouping_key` form one finding.
impl<MaybeConnection, MaybeChannel> RuleContext<'_, MaybeConnection, MaybeChannel> {
    /// Starts an occurrence whose subject is the event's connection and channel.
    pub fn create_occurrence(&self, message: impl Into<String>) -> Occurrence {
        let subject = self.model.connections.get(self.connection_id).map(|connection| {
            let client_key = &self.model.clients[connection.client];
            Subject {
                client: Some(client_key.to_string()),
                client_key: Some(client_key.clone()),
                name: connection.identity.name.clone(),
                library: connection.identity.library.clone(),
                address: Some(connection.get_client_address()),
                process: connection.process.clone(),
                connection: Some(connection.sequential_id),
                channel: self.get_channel_number(),
                ..Subject::default()
            }
        });
        Occurrence::new(message.into(), subject.unwrap_or_default())
    }

    /// Adds a final `occurrence` of `rule`.
    pub fn raise_finding(&mut self, rule: &'static Rule, grouping_key: impl Hash, occurrence: Occurrence) -> FindingId {
        let finding_id = self.get_or_create_finding(rule, compute_digest(grouping_key));
        self.log_downgrade(rule, occurrence.get_downgrade_reason());
        self.findings.add_final(finding_id, with_fact_sources(self.model, rule, occurrence));
        finding_id
    }

    /// Adds a final occurrence of `rule`, and calls `describe` only if the finding has no description yet. This is for
    /// problems that can repeat with every message.
    pub fn raise_finding_with(
        &mut self,
        rule: &'static Rule,
        grouping_key: impl Hash,
        describe: impl FnOnce(&Self) -> Occurrence,
    ) -> FindingId {
        let finding_id = self.get_or_create_finding(rule, compute_digest(grouping_key));
        if !self.findings.try_count_repeat(finding_id) {
            let occurrence = describe(self);
            self.log_downgrade(rule, occurrence.get_downgrade_reason());
            self.findings.add_final(finding_id, with_fact_sources(self.model, rule, occurrence));
        }
        finding_id
    }

    /// Adds a provisional `occurrence` of `rule`. It is reported at once, and occupies memory until the caller
    /// finalizes, withdraws or replaces it.
    pub fn open_occurrence(
        &mut self,
        rule: &'static Rule,
        grouping_key: impl Hash,
        occurrence: Occurrence,
    ) -> OccurrenceHandle {
        let finding_id = self.get_or_create_finding(rule, compute_digest(grouping_key));
        self.log_downgrade(rule, occurrence.get_downgrade_reason());
        self.findings.add_provisional(finding_id, with_fact_sources(self.model, rule, occurrence))
    }

    /// Applies `update` to a provisional occurrence.
    pub fn revise_occurrence(&mut self, handle: OccurrenceHandle, update: impl FnOnce(Occurrence) -> Occurrence) {
        let Some((rule, _)) = self.findings.get_provisional(handle) else { return };
        let model = self.model;
        self.findings.revise_provisional(handle, self.packet_ref.time, |occurrence| {
            with_fact_sources(model, rule, update(occurrence))
        });
        if DecisionLog::is_enabled()
            && let Some((rule, occurrence)) = self.findings.get_provisional(handle)
        {
            self.log_downgrade(rule, occurrence.get_downgrade_reason());
        }
    }

    /// Returns whether a provisional occurrence has taken `fact` from the broker's state.
    pub fn is_fact_reported(&self, handle: OccurrenceHandle, fact: Fact) -> bool {
        let provisional = self.findings.get_provisional(handle);
        provisional.is_some_and(|(_, occurrence)| occurrence.subject.facts.get(fact) == FactSource::BrokerState)
    }

    /// Makes a provisional occurrence final, which reduces it to a count.
    pub fn finalize_occurrence(&mut self, handle: OccurrenceHandle) {
        self.findings.finalize_provisional(handle);
    }

    /// Removes a provisional occurrence that later packets have disproved, and logs `reason`.
    pub fn withdraw_occurrence(&mut self, handle: OccurrenceHandle, reason: &'static str) {
        self.remove_occurrence(handle, Decision::Withdrawn, reason);
    }

    /// Removes a provisional occurrence whose cause another occurrence reports, and logs `reason`.
    pub fn replace_occurrence(&mut self, handle: OccurrenceHandle, reason: &'static str) {
        self.remove_occurrence(handle, Decision::Replaced, reason);
    }

    /// Removes all occurrences of a finding, including final ones, and logs `reason`.
    pub fn withdraw_finding(&mut self, finding_id: FindingId, reason: &'static str) {
        self.log_decision(self.findings.get_rule(finding_id), Decision::Withdrawn, reason);
        self.findings.clear_finding(finding_id);
    }

    /// Replaces the message of a finding that was raised as final.
    pub fn set_finding_message(&mut self, finding_id: FindingId, message: String) {
        self.findings.set_message(finding_id, message);
    }

    /// Adds affected connections other than the event's own to a finding.
    pub fn add_finding_connections(&mut self, finding_id: FindingId, sequential_ids: impl IntoIterator<Item = u64>) {
        self.findings.add_connections(finding_id, self.model, sequential_ids);
    }

    /// Returns whether any rule has exceeded `Limit::Findings`.
    pub fn has_finding_overflow(&self) -> bool {
        self.findings.has_overflowed()
    }

    /// Logs `decision` about `rule` for `-v`, once per connection and `reason`. Without `-v` it is one atomic load.
    ///
    /// A rule calls this where it declines to raise a finding. The other methods log their own decisions.
    #[inline]
    pub fn log_decision(&mut self, rule: &'static Rule, decision: Decision, reason: &'static str) {
        if DecisionLog::is_enabled() {
            let connection = self.get_connection_number();
            self.state.decision_log.record(rule, decision, reason, self.packet_ref, connection);
        }
    }

    fn get_or_create_finding(&mut self, rule: &'static Rule, grouping_digest: u64) -> FindingId {
        let connection = self.model.connections.get(self.connection_id);
        let client = connection.filter(|_| rule.category != Category::Capture).map(|connection| connection.client);
        let key = FindingKey { rule_id: rule.id, client, grouping_digest };
        let finding_id = self.findings.get_or_create(rule, key, self.packet_ref.time);
        self.findings.add_connections(finding_id, self.model, connection.map(|connection| connection.sequential_id));
        if DecisionLog::is_enabled() {
            self.log_store_decisions(rule, &key);
        }
        finding_id
    }

    /// Logs how the configuration and `Limit::Findings` affect the finding with `key`.
    fn log_store_decisions(&mut self, rule: &'static Rule, key: &FindingKey) {
        if self.findings.get_settings().severities.get(rule.id) == Some(&Severity::Note) {
            self.log_downgrade(rule, Some("the configuration sets the severity of the rule"));
        }
        if self.findings.get_settings().allowed.contains(rule.id) {
            self.log_decision(rule, Decision::Allowed, "--allow or the configuration lists the rule");
        }
        if !self.findings.contains_key(key) {
            let reason =
                "the rule has reached the limit on findings, so the occurrence is counted in its newest finding";
            self.log_decision(rule, Decision::Withheld, reason);
        }
    }

    fn log_downgrade(&mut self, rule: &'static Rule, reason: Option<&'static str>) {
        if let Some(reason) = reason
            && rule.severity != Severity::Note
        {
            self.log_decision(rule, Decision::Downgraded, reason);
        }
    }

    fn remove_occurrence(&mut self, handle: OccurrenceHandle, decision: Decision, reason: &'static str) {
        // The event can be a tick or belong to another connection, so the connection is taken from the occurrence.
        if DecisionLog::is_enabled()
            && let Some((rule, occurrence)) = self.findings.get_provisional(handle)
        {
            self.state.decision_log.record(rule, decision, reason, self.packet_ref, occurrence.subject.connection);
        }
        self.findings.remove_provisional(handle);
    }
}

/// Operations that need a connection.
impl<'a, MaybeChannel> RuleContext<'a, &'a Connection, MaybeChannel> {
    /// Iterates, oldest first, over the connection's channels that are open or that ended with the connection.
    pub fn iter_open_channels(&self) -> impl Iterator<Item = (ChannelId, &'a Channel)> + use<'a, MaybeChannel> {
        let channels = &self.model.channels;
        let connection_end = self.connection.ended;
        let existing = self.connection.channels.iter().filter_map(|&id| Some((id, channels.get(id)?)));
        existing.filter(move |(_, channel)| channel.ended.is_none() || channel.ended == connection_end)
    }

    /// Returns a context for the same packet without a connection, for a finding about other traffic.
    pub fn create_global_context(&mut self) -> RuleContext<'_> {
        RuleContext {
            model: self.model,
            thresholds: self.thresholds,
            packet_ref: self.packet_ref,
            connection_id: ConnectionId::default(),
            channel_id: ChannelId::default(),
            connection: (),
            channel: (),
            findings: self.findings,
            state: self.state,
        }
    }

    /// Returns whether `channel_ref` is known to belong to the same program as the connection. An equal address alone
    /// does not prove that.
    pub fn is_same_client(&self, channel_ref: ChannelRef) -> bool {
        let client = self.connection.client;
        channel_ref.connection_id == self.connection.sequential_id
            || (channel_ref.client == client && self.model.clients[client].is_identifying())
    }

    /// Counts the deliveries on the connection that are known to be unacked.
    pub fn count_unacked_on_connection(&self) -> u64 {
        self.iter_open_channels().map(|(_, channel)| self.model.count_known_unacked(channel)).sum()
    }

    /// Records that a finding explains the end of the connection, which suppresses more general findings about it.
    pub fn mark_disconnect_explained(&mut self) {
        self.state.explained_disconnects.insert(self.connection_id);
    }

    pub fn is_disconnect_explained(&self) -> bool {
        self.state.explained_disconnects.contains(&self.connection_id)
    }

    /// Returns whether `rule` may report the end of the connection. If another finding explains it, this logs that.
    pub fn check_disconnect_unexplained(&mut self, rule: &'static Rule) -> bool {
        let is_explained = self.is_disconnect_explained();
        if is_explained {
            self.log_decision(rule, Decision::Replaced, "another finding explains the end of the connection");
        }
        !is_explained
    }

    /// Frees the state of a finalized connection.
    pub fn release_connection_state(&mut self) {
        self.state.explained_disconnects.remove(&self.connection_id);
    }
}

/// Operations that need a channel.
impl ChannelContext<'_> {
    /// Returns whether every frame of the channel is in the capture.
    pub fn is_channel_gap_free(&self) -> bool {
        self.model.is_channel_gap_free(self.channel)
    }

    /// Logs that `rule` is withheld because frames of the channel are unavailable, and why they are.
    pub fn log_incomplete_channel(&mut self, rule: &'static Rule) {
        let reason = if self.channel.has_overflowed {
            "the channel's delivery tags were dropped at the limit on unsettled messages"
        } else if self.channel.opened.is_none() && self.connection.is_midstream {
            "the capture starts midstream, after the channel was opened"
        } else {
            "frames of the channel are missing from the capture"
        };
        self.log_decision(rule, Decision::Withheld, reason);
    }
}
