//! Reads a broker's state from RabbitMQ's management API. It sends only `GET` requests.

mod client;
mod error;
mod query;
mod refresh;
mod responses;
mod url;

pub use client::ApiClient;
pub use error::{ApiError, SetupError};
pub use query::{QueryOptions, QueryResult, StateReader};
pub use refresh::{RefreshOutcome, spawn_refresh_thread};
pub use url::{ApiUrl, PASSWORD_VARIABLE, USER_VARIABLE};
