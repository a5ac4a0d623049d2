//! Implements `snapshot` and `diff`: a deterministic summary of a run's AMQP behavior, and its comparison.
//!
//! Users store snapshots in version control. Any change to the keys in `format`, or to the normalization in `names`,
//! therefore requires a new [`FORMAT_VERSION`] and a new file in `fixtures/snapshots`.

mod builder;
pub mod diff;
mod file;
mod format;
mod ignore;
mod names;
mod redaction;
mod value_set;

pub use builder::{SnapshotBuilder, SnapshotOutput};
pub use file::has_snapshot_prefix;
pub use format::{FORMAT_VERSION, FindingRecord, Snapshot};
pub use ignore::IgnoreRules;
pub use names::NamePattern;
