//! The failures of a request to the management API, each with the next step.

use std::time::Duration;

use super::url::{ApiUrl, PASSWORD_VARIABLE, USER_VARIABLE, UrlError};
use crate::base::text::{HumanBytes, HumanDuration};

/// The reason why the arguments do not describe a usable client.
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error(transparent)]
    InvalidUrl(#[from] UrlError),
    #[error("`--broker-ca` applies only to a URL that starts with https://")]
    UnusedCaFile,
    #[error("cannot read the CA certificate {path}: {cause}")]
    InvalidCaFile { path: String, cause: String },
}

/// The reason why the API could not be read. No message contains the password or the body of a response.
#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error(
        "it is unreachable ({0}). Check the host and the port, which is 15672 by default, and that the \
         rabbitmq_management plugin is enabled"
    )]
    Unreachable(String),
    #[error("it did not answer within {}. Check the address, and the load of that node", HumanDuration(*.0))]
    Timeout(Duration),
    #[error(
        "it needs a login (401). Put the user in the URL or in {USER_VARIABLE}, and the password in {PASSWORD_VARIABLE}"
    )]
    MissingCredentials,
    #[error(
        "it refused the user \"{0}\" (401). Check the password, which is read from the URL or from \
         {PASSWORD_VARIABLE}, and that the user has the `monitoring` tag"
    )]
    Unauthorized(String),
    #[error("it redirects to {0}. Redirects are not followed, so that the password goes nowhere else; use that URL")]
    Redirect(String),
    #[error("it answered /api/{resource} with status {status}. Check the port and the path prefix in the URL")]
    Status { resource: String, status: u16 },
    #[error(
        "its certificate is not trusted ({0}). Give the certificate of the CA that signed it with --broker-ca, and use \
         a host name that the certificate lists"
    )]
    UntrustedCertificate(String),
    #[error("it does not use {scheme} ({cause}). By default, http:// is on port 15672 and https:// on port 15671")]
    WrongProtocol { scheme: &'static str, cause: String },
    #[error(
        "its answer to /api/{0} is not that of RabbitMQ's management API. Check the port and the path prefix in the URL"
    )]
    InvalidResponse(String),
    #[error(
        "its answer to /api/{0} exceeds {limit}. Use the output of `rabbitmqctl list_consumers` instead",
        limit = HumanBytes(*.1)
    )]
    ResponseTooLarge(String, u64),
    #[error("the time limit of the query was reached")]
    DeadlineReached,
}

impl ApiError {
    /// Returns the complete message for a failed query of `url`.
    pub fn format_message(&self, url: &ApiUrl) -> String {
        format!("cannot read the management API at {url}: {self}")
    }

    /// Returns whether the credentials were refused. Repeating such a request could lock the account.
    pub fn is_login_failure(&self) -> bool {
        matches!(self, Self::MissingCredentials | Self::Unauthorized(_))
    }
}
