//! Repeats the query on a background thread, less often the more work it causes the broker.

use std::ops::ControlFlow;
use std::time::Duration;

use super::error::ApiError;
use super::query::{QueryOptions, QueryResult, StateReader};

/// The time between two queries is at least this multiple of the time for which the broker worked on the first.
const IDLE_TIME_FACTOR: u32 = 20;
/// The number of AMQP 1.0 connections whose links one refresh reads.
const MAX_LINK_REQUESTS: usize = 2_000;

pub type RefreshOutcome = Result<QueryResult, ApiError>;

/// Queries the broker after `first_delay`, and then at intervals of at least `min_interval`.
///
/// The thread ends when `handle_outcome` breaks, or when the login fails. It is never joined, so that a slow request
/// cannot delay the end of the process.
pub fn spawn_refresh_thread(
    mut reader: StateReader,
    first_delay: Duration,
    min_interval: Duration,
    mut handle_outcome: impl FnMut(RefreshOutcome) -> ControlFlow<()> + Send + 'static,
) {
    std::thread::spawn(move || {
        let mut delay = first_delay;
        loop {
            std::thread::sleep(delay);
            let outcome =
                reader.read_state(QueryOptions { deadline: None, max_link_requests: Some(MAX_LINK_REQUESTS) });
            let is_login_failure = outcome.as_ref().is_err_and(ApiError::is_login_failure);
            // After a failure the busy time is mostly a timeout, which would delay the recovery for many minutes.
            let idle_time = if outcome.is_ok() { reader.busy_time * IDLE_TIME_FACTOR } else { reader.busy_time };
            if handle_outcome(outcome).is_break() || is_login_failure {
                return;
            }
            delay = min_interval.max(idle_time);
        }
    });
}
