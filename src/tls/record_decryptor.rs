//! Finds the key and the sequence number that decrypt the next record of one direction.
//!
//! Neither is transmitted, but a record authenticates only with the correct pair. The end of the handshake, a
//! `KeyUpdate` and packet loss are therefore all handled by trial decryption, which also works if the message that
//! announced a key change was lost.

use super::cipher::TrafficKey;
use super::deframer::TlsRecord;

/// The search may decrypt this many bytes for each captured byte, which keeps the run time linear in the input.
const SEARCH_BUDGET_PER_BYTE: u64 = 256;
/// The initial budget in bytes. It lets a short capture recover from a loss of some tens of KiB.
const INITIAL_SEARCH_BUDGET: u64 = 4 << 20;
/// The fixed cost of one trial decryption, expressed in bytes.
const ATTEMPT_OVERHEAD: u64 = 256;

/// The result of [`RecordDecryptor::decrypt_record`].
#[derive(Clone, Copy)]
pub enum DecryptionAttempt {
    /// The record is authentic, and its plaintext has `content_type`.
    Decrypted { content_type: u8 },
    /// No candidate key and sequence number authenticates the record.
    Failed,
    /// The budget does not yet cover a search of all candidate sequence numbers.
    OverBudget,
}

/// The keys and the record sequence number of one direction.
#[derive(Default)]
pub struct RecordDecryptor {
    pub current_key: Option<TrafficKey>,
    /// The key that replaces `current_key` at the next key change.
    pub next_key: Option<TrafficKey>,
    /// Whether a key change has occurred. The first one activates the key for application data.
    pub has_switched_key: bool,
    /// The sequence number that follows the last decrypted record under `current_key`.
    sequence_number: u64,
    /// An upper bound on the number of records since the last decrypted one.
    pub max_skipped_records: u64,
    /// The search budget in bytes that the captured records have added to [`INITIAL_SEARCH_BUDGET`].
    accrued_budget: u64,
    spent_budget: u64,
}

impl RecordDecryptor {
    /// Adds the search budget for `record`. Call this once per record, even if its decryption is attempted repeatedly.
    pub fn accrue_budget(&mut self, record: TlsRecord<'_>) {
        self.accrued_budget += record.get_length() as u64 * SEARCH_BUDGET_PER_BYTE;
    }

    /// Decrypts `record` into `plaintext` by trying both keys with each candidate sequence number.
    pub fn decrypt_record(&mut self, record: TlsRecord<'_>, plaintext: &mut Vec<u8>) -> DecryptionAttempt {
        if self.current_key.is_none() && self.next_key.is_none() {
            return DecryptionAttempt::Failed;
        }
        // Each candidate costs one attempt with each of the two keys. The first candidate is free.
        let candidate_cost = 2 * (record.get_length() as u64 + ATTEMPT_OVERHEAD);
        let available_budget = INITIAL_SEARCH_BUDGET + self.accrued_budget - self.spent_budget;
        let is_within_budget = self.max_skipped_records.saturating_mul(candidate_cost) <= available_budget;
        let max_skipped_records = if is_within_budget { self.max_skipped_records } else { 0 };

        let mut try_key = |key: &Option<TrafficKey>, sequence_number| {
            key.as_ref()?.decrypt_record(record, sequence_number, plaintext)
        };
        for skipped_count in 0..=max_skipped_records {
            if skipped_count > 0 {
                self.spent_budget += candidate_cost;
            }
            if let Some(content_type) = try_key(&self.current_key, self.sequence_number + skipped_count) {
                self.sequence_number += skipped_count + 1;
                self.max_skipped_records = 0;
                return DecryptionAttempt::Decrypted { content_type };
            }
            // A key change resets the sequence number to zero.
            if let Some(content_type) = try_key(&self.next_key, skipped_count) {
                self.switch_key();
                self.sequence_number = skipped_count + 1;
                self.max_skipped_records = 0;
                return DecryptionAttempt::Decrypted { content_type };
            }
        }
        if is_within_budget { DecryptionAttempt::Failed } else { DecryptionAttempt::OverBudget }
    }

    fn switch_key(&mut self) {
        self.current_key = self.next_key.take();
        self.next_key = self.current_key.as_ref().and_then(TrafficKey::derive_next_key);
        self.has_switched_key = true;
    }
}
