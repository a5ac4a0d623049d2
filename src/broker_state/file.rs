//! Parses the file of `--broker`, which a shell or an editor may have re-encoded.

use serde::Deserialize;

use super::consumer_list::parse_consumer_lists;
use super::format::{BrokerState, FORMAT_VERSION};
use crate::base::encoding::decode_text;
use crate::base::text::SanitizedText;

const CREATE_ADVICE: &str =
    "Create it with `amqpscope broker-state -o FILE URL` or `rabbitmqctl list_consumers --formatter json`";

/// The reason why a file is not a usable broker state. Each message is a predicate that follows the name of the file.
#[derive(Debug, thiserror::Error)]
pub enum StateParseError {
    #[error("is empty. {CREATE_ADVICE}")]
    Empty,
    #[error("is not UTF-8 text, or UTF-16 with a byte order mark. {CREATE_ADVICE}")]
    InvalidEncoding,
    #[error("is not valid JSON ({}). {CREATE_ADVICE}", sanitize_error(.0))]
    InvalidJson(serde_json::Error),
    #[error("is JSON, but has no `amqpscope_broker_state` key and is not a list of consumers. {CREATE_ADVICE}")]
    MissingVersionKey,
    #[error(
        "is a broker state of format {0}, and this amqpscope reads up to format {FORMAT_VERSION}. Upgrade amqpscope"
    )]
    UnsupportedVersion(u32),
    #[error("is an invalid broker state: {}. Correct it, or save it again with `broker-state`", sanitize_error(.0))]
    InvalidState(serde_json::Error),
    #[error("is an invalid list of consumers: {}. {CREATE_ADVICE}", sanitize_error(.0))]
    InvalidConsumerList(serde_json::Error),
}

/// Formats `error`, which may quote a value from the file.
fn sanitize_error(error: &serde_json::Error) -> String {
    SanitizedText(error.to_string().as_bytes()).to_string()
}

/// The one key that every format version has.
#[derive(Deserialize)]
struct VersionProbe {
    amqpscope_broker_state: Option<u32>,
}

impl BrokerState {
    /// Parses the output of `broker-state` or of `rabbitmqctl list_consumers --formatter json`.
    pub fn parse(bytes: &[u8]) -> Result<Self, StateParseError> {
        let decoded = decode_text(bytes);
        if decoded.is_malformed {
            return Err(StateParseError::InvalidEncoding);
        }
        let text = &*decoded.text;
        let classify_error = |error: serde_json::Error, invalid_content: fn(_) -> _| {
            if error.is_data() { invalid_content(error) } else { StateParseError::InvalidJson(error) }
        };
        match text.trim_ascii_start().chars().next() {
            None => return Err(StateParseError::Empty),
            Some('[') => {
                return parse_consumer_lists(text)
                    .map_err(|error| classify_error(error, StateParseError::InvalidConsumerList));
            }
            Some(_) => {}
        }
        let probe: VersionProbe =
            serde_json::from_str(text).map_err(|error| classify_error(error, StateParseError::InvalidState))?;
        match probe.amqpscope_broker_state {
            None => Err(StateParseError::MissingVersionKey),
            Some(version) if version > FORMAT_VERSION => Err(StateParseError::UnsupportedVersion(version)),
            Some(_) => serde_json::from_str(text).map_err(StateParseError::InvalidState),
        }
    }
}
