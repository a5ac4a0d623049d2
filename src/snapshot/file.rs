//! Serializes a snapshot, and parses one that a shell, an editor or Git may have re-encoded.

use super::format::{FORMAT_VERSION, Snapshot};
use crate::base::encoding::decode_text;
use crate::base::text::SanitizedText;
use crate::render::json;

/// The start of the first line that Git writes around an unresolved merge conflict.
const CONFLICT_MARKER: &str = "<<<<<<< ";

/// The reason why a file is not a usable snapshot. Each message is a predicate that follows the name of the file.
#[derive(Debug, thiserror::Error)]
pub enum SnapshotParseError {
    #[error(
        "is empty, which happens when `snapshot` fails with its output redirected. \
         Regenerate it with `amqpscope snapshot -o FILE`"
    )]
    Empty,
    #[error(
        "is not a snapshot: it is not valid UTF-8 or UTF-16 text. \
         Save it as UTF-8, or regenerate it with `amqpscope snapshot -o FILE`"
    )]
    InvalidEncoding,
    #[error("contains an unresolved merge conflict. Regenerate it with `amqpscope snapshot -o FILE`")]
    MergeConflict,
    #[error("is not a snapshot: it is not valid JSON ({0}). Regenerate it with `amqpscope snapshot -o FILE`")]
    InvalidJson(serde_json::Error),
    #[error(
        "is JSON, but not a snapshot: it has no `amqpscope_snapshot` key. \
         Create a snapshot with `amqpscope snapshot -o FILE`"
    )]
    MissingVersionKey,
    #[error("is a snapshot of format {0}, and this amqpscope reads up to format {FORMAT_VERSION}. Upgrade amqpscope")]
    UnsupportedVersion(u64),
    #[error(
        "is an invalid snapshot: {}. Revert the edit, or regenerate it with `amqpscope snapshot -o FILE`",
        SanitizedText(.0.to_string().as_bytes())
    )]
    InvalidContent(serde_json::Error),
}

/// Returns whether a file that starts with `prefix` is meant to be JSON, and so is not a capture.
///
/// A JSON array and a merge conflict also count, so that [`Snapshot::parse`] can report them precisely.
pub fn has_snapshot_prefix(prefix: &[u8]) -> bool {
    let decoded = decode_text(prefix);
    let text = decoded.text.trim_ascii_start();
    text.starts_with(['{', '[']) || text.starts_with(CONFLICT_MARKER)
}

impl Snapshot {
    /// Serializes the snapshot as indented JSON with sorted keys.
    pub fn to_json(&self) -> String {
        let mut value = serde_json::to_value(self).expect("snapshot maps must have string keys");
        value.sort_all_objects();
        json::to_pretty_json(&value)
    }

    /// Parses the contents of a snapshot file in any encoding that [`decode_text`] supports.
    pub fn parse(bytes: &[u8]) -> Result<Self, SnapshotParseError> {
        let decoded = decode_text(bytes);
        if decoded.is_malformed {
            return Err(SnapshotParseError::InvalidEncoding);
        }
        let text = decoded.text;
        let document: serde_json::Value = serde_json::from_str(&text).map_err(|error| {
            if text.trim_ascii().is_empty() {
                SnapshotParseError::Empty
            } else if text.contains(CONFLICT_MARKER) {
                SnapshotParseError::MergeConflict
            } else {
                SnapshotParseError::InvalidJson(error)
            }
        })?;
        // The version is checked first, because no other key can be assumed to exist in a newer format.
        let version = document.get("amqpscope_snapshot").ok_or(SnapshotParseError::MissingVersionKey)?;
        if let Some(version) = version.as_u64().filter(|&version| version > FORMAT_VERSION.into()) {
            return Err(SnapshotParseError::UnsupportedVersion(version));
        }
        // Deserializing from `text` instead of `document` gives the error a line number.
        serde_json::from_str(&text).map_err(SnapshotParseError::InvalidContent)
    }
}
