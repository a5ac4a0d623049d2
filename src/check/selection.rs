//! Verifies that the filter of a check selects traffic, so that a misspelled name cannot make it pass.

use crate::base::Name;
use crate::filter::{Filter, ReportRecord};
use crate::model::{Destination, EventKind, ExchangeId, Model, ModelEvent, QueueId, TextField};
use crate::pipeline::{AnalysisStage, Observer};
use crate::rules::Severity;

/// An [`Observer`] that records whether the names in a filter match any traffic. The finished model cannot tell,
/// because it evicts closed connections and deleted queues.
pub struct SelectionObserver {
    filter: Filter,
    has_match: bool,
}

impl SelectionObserver {
    /// Returns `None` if `filter` uses no name. A filter such as `rule == double-ack` may select nothing.
    pub fn from_filter(filter: &Filter) -> Option<Self> {
        filter.uses_names().then(|| Self { filter: filter.clone(), has_match: false })
    }

    /// Returns why the filter cannot support a passing result of `analysis`, or `None` if it can. `fail_on` is the
    /// lowest severity that fails the check.
    pub fn find_selection_error(&self, analysis: &AnalysisStage, fail_on: Severity) -> Option<String> {
        let model = analysis.get_model();
        let filter = &self.filter;
        let findings = analysis.get_findings().list_findings();
        let matches_finding = |finding| filter.matches_names(&ReportRecord::Finding(model, finding));
        // Without any connection, a coverage error already states why nothing is selected.
        if !self.has_match && model.connection_count > 0 && !findings.iter().any(matches_finding) {
            return Some(
                "the filter selects no traffic; compare the names in -Y with those in `amqpscope report`".into(),
            );
        }
        let undecided = findings.iter().find(|finding| {
            finding.severity >= fail_on
                && !finding.is_allowed
                && filter.may_match_finding(model, finding)
                && !filter.matches_record(&ReportRecord::Finding(model, finding))
        })?;
        Some(format!(
            "a `{}` finding has too many distinct names or addresses to rule out that the filter selects it; filter \
             by other fields, or check without -Y",
            undecided.rule.id
        ))
    }
}

impl Observer for SelectionObserver {
    fn on_event(&mut self, model: &Model, event: &ModelEvent<'_>) {
        if self.has_match {
            return;
        }
        let Some(connection) = model.connections.get(event.connection_id) else { return };
        let Some((queue_id, exchange)) = find_route(model, &event.kind) else { return };
        let queue = model.topology.get_queue(queue_id);
        let record = ReportRecord::Route { model, queue, exchange: exchange.as_ref(), user: Some(connection) };
        self.has_match = self.filter.matches_names(&record);
    }
}

/// Returns the queue and the exchange that an event of `kind` uses, or `None` if the event does not count as traffic.
fn find_route(model: &Model, kind: &EventKind<'_>) -> Option<(Option<QueueId>, Option<Name>)> {
    let get_exchange_name = |id: ExchangeId| model.topology.exchanges.get(id).map(|exchange| exchange.name.clone());
    Some(match *kind {
        // A connection's identity is complete at its end.
        EventKind::ConnectionFinalized => (None, None),
        EventKind::Declared(Destination::Queue(queue_id)) | EventKind::QueueDepth(queue_id, _) => {
            (Some(queue_id), None)
        }
        EventKind::Declared(Destination::Exchange(exchange_id)) => (None, get_exchange_name(exchange_id)),
        EventKind::Bound { source, destination: Destination::Queue(queue_id), .. } => {
            (Some(queue_id), get_exchange_name(source))
        }
        EventKind::Subscribed(consumer_id) | EventKind::GetEmpty(consumer_id) => {
            (model.consumers.get(consumer_id)?.queue, None)
        }
        EventKind::Published { publisher, message, .. } => {
            let queue_id = model.topology.publishers.get(publisher).and_then(|publisher| publisher.queue);
            (queue_id, Some(message.get_text(TextField::Exchange).into()))
        }
        EventKind::Delivered { delivery, message, .. } => {
            let queue_id = model.consumers.get(delivery.consumer).and_then(|consumer| consumer.queue);
            (queue_id, Some(message.get_text(TextField::Exchange).into()))
        }
        _ => return None,
    })
}
