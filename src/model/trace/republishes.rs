//! Recognizes a publish that retries or forwards a message that its client has received.

use std::time::Duration;

use super::copy_table::DeliveredCopy;
use super::message_trace::CopyStatus;
use super::observation::{MessageKeys, Observation};
use super::search::MAX_SEARCH_LENGTH;
use super::store::TraceStore;
use crate::base::PacketRef;
use crate::model::ids::CopyId;

/// A client that retries by publishing does so while the delivery is unsettled, or within this time of settling it.
const RETRY_WINDOW: Duration = Duration::from_secs(1);
/// The number of deliveries with an equal body that are examined for a message without an identifier.
const MAX_UNIDENTIFIED_SEARCH_LENGTH: usize = 8;

/// Ranks the deliveries that a republish can stem from. The fields are compared in order, and the greatest value wins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RepublishRank {
    is_same_channel: bool,
    is_same_connection: bool,
    is_same_client: bool,
    is_unsettled: bool,
    changed_at: PacketRef,
}

impl RepublishRank {
    fn new(copy: &DeliveredCopy, publish: &Observation) -> Self {
        Self {
            is_same_channel: copy.channel_id == publish.channel_id,
            is_same_connection: copy.channel_ref.connection_id == publish.channel_ref.connection_id,
            is_same_client: copy.channel_ref.client == publish.channel_ref.client,
            is_unsettled: copy.status == CopyStatus::Unsettled,
            changed_at: copy.changed_at,
        }
    }
}

impl TraceStore {
    /// Returns the delivery that `publish` most likely retries or forwards. `is_client_named` returns whether its
    /// client has a connection name. Unrelated programs can share any other kind of client key.
    #[inline]
    pub(super) fn find_republished_copy(
        &self,
        publish: &Observation,
        keys: MessageKeys,
        is_client_named: impl Fn() -> bool,
    ) -> Option<CopyId> {
        let search_length = if publish.has_identifier() { MAX_SEARCH_LENGTH } else { MAX_UNIDENTIFIED_SEARCH_LENGTH };
        let copies = self.copies.iter_by_content(keys.content).take(search_length);
        let candidates = copies.filter(|(_, copy)| self.is_republish_of(copy, publish, keys, is_client_named()));
        candidates.max_by_key(|(_, copy)| RepublishRank::new(copy, publish)).map(|(id, _)| id)
    }

    #[inline(never)]
    fn is_republish_of(
        &self,
        copy: &DeliveredCopy,
        publish: &Observation,
        keys: MessageKeys,
        is_client_named: bool,
    ) -> bool {
        if copy.is_superseded() || !copy.is_same_content(publish) {
            return false;
        }
        let RepublishRank { is_same_connection, is_same_client, is_unsettled, .. } = RepublishRank::new(copy, publish);
        let is_recent = is_unsettled || publish.packet_ref.duration_since(copy.changed_at) <= RETRY_WINDOW;
        let is_receiver = is_same_connection || (is_same_client && is_client_named);

        let record_id = self.log.verify_record(copy.record, copy.trace_id);
        let original = record_id.and_then(|id| Some((id, self.log.get_publication(id)?.channel_ref)));
        let is_original_connection =
            original.is_some_and(|(_, channel_ref)| channel_ref.connection_id == publish.channel_ref.connection_id);
        let has_other_headers =
            original.is_some_and(|(id, _)| self.log.records[id].publish_digest != publish.compute_publish_digest());
        let is_original_client =
            original.is_some_and(|(_, channel_ref)| channel_ref.client == publish.channel_ref.client);
        // A dead letter has another route than its publish.
        let repeats_original =
            is_original_client && original.is_some_and(|(id, _)| self.log.records[id].identity == keys.identity);
        let is_unchanged = (keys.identity == copy.keys.identity || repeats_original) && !has_other_headers;

        if !publish.has_identifier() {
            // Equal bodies alone do not make one message: a test suite sends one body to many queues.
            let is_changed_by_receiver = has_other_headers || !(is_unchanged || is_original_connection);
            return is_unsettled && !copy.is_republished && (is_receiver || is_same_client) && is_changed_by_receiver;
        }
        if is_receiver {
            return is_recent || (publish.has_message_id() && !(is_unchanged && is_original_connection));
        }
        // A program can publish over a second connection that has another name, or none. An unchanged message from a
        // client that has published it before is a duplicate, even while a consumer holds the first one.
        if is_unchanged {
            is_recent && is_same_client && !is_original_client
        } else {
            is_recent && (!is_original_connection || (has_other_headers && is_unsettled))
        }
    }
}
