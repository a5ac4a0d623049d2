//! Sends authenticated `GET` requests, with timeouts and without following redirects.

use std::ffi::OsString;
use std::io::{self, BufReader};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use ureq::http::{StatusCode, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::error::{ApiError, SetupError};
use super::url::ApiUrl;
use crate::base::text::SanitizedText;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The consumers and the bindings cannot be paged. A million of either fit in this size.
const MAX_RESPONSE_SIZE: u64 = 512 << 20;

/// Returns the certificates in the PEM file at `path`, or those that the operating system trusts.
fn read_trusted_certificates(path: Option<&Path>) -> Result<Vec<Certificate<'static>>, SetupError> {
    let loaded = match path {
        Some(path) => rustls_native_certs::load_certs_from_paths(Some(path), None),
        None => rustls_native_certs::load_native_certs(),
    };
    if let Some(path) = path.filter(|_| loaded.certs.is_empty()) {
        let cause = loaded.errors.first().and_then(std::error::Error::source);
        return Err(SetupError::InvalidCaFile {
            path: SanitizedText(path.as_os_str().as_encoded_bytes()).to_string(),
            cause: cause.map_or_else(|| "it contains no PEM certificate".into(), ToString::to_string),
        });
    }
    Ok(loaded.certs.iter().map(|der| Certificate::from_der(der).to_owned()).collect())
}

/// A client of one node's management API.
pub struct ApiClient {
    pub url: ApiUrl,
    agent: ureq::Agent,
}

impl ApiClient {
    /// Creates a client of `url_text`, with the credentials that it or the environment has. For HTTPS it trusts the
    /// certificates in `ca_path`, or else those of the operating system.
    pub fn new(url_text: &str, ca_path: Option<&Path>) -> Result<Self, SetupError> {
        let read_variable =
            |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(OsString::into_encoded_bytes);
        let url = ApiUrl::parse(url_text, read_variable)?;
        let certificates = match ca_path {
            _ if url.is_https() => read_trusted_certificates(ca_path)?,
            Some(_) => return Err(SetupError::UnusedCaFile),
            None => Vec::new(),
        };
        #[expect(deprecated, reason = "the post-quantum provider would add a second cryptography library")]
        let tls_config = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .root_certs(RootCerts::Specific(Arc::new(certificates)));
        let config = ureq::Agent::config_builder()
            .tls_config(tls_config.build())
            .user_agent(concat!("amqpscope/", env!("CARGO_PKG_VERSION")))
            .accept("application/json")
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            // The credentials go only to the host that the user has named.
            .proxy(None)
            .max_redirects(0);
        Ok(Self { url, agent: config.build().new_agent() })
    }

    /// Requests `resource` with the query `parameters`, and parses the response while it is received.
    pub(super) fn get_json<Response: DeserializeOwned>(
        &self,
        resource: &str,
        parameters: &[(&str, &str)],
        timeout: Duration,
    ) -> Result<Response, ApiError> {
        tracing::debug!(url = %self.url, resource, "querying the management API");
        let mut request = self.agent.get(self.url.format_resource(resource)).query_pairs(parameters.iter().copied());
        if let Some(authorization) = self.url.build_authorization() {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        let convert_error = |error| self.convert_error(error, resource, timeout);
        let mut response = request.config().timeout_global(Some(timeout)).build().call().map_err(convert_error)?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::UNAUTHORIZED => {
                let user = self.url.format_user().filter(|_| self.url.has_password());
                return Err(user.map_or(ApiError::MissingCredentials, ApiError::Unauthorized));
            }
            status if status.is_redirection() => {
                let location = response.headers().get(header::LOCATION).and_then(|value| value.to_str().ok());
                return Err(ApiError::Redirect(format_redirect_target(location.unwrap_or_default())));
            }
            status => return Err(ApiError::Status { resource: resource.into(), status: status.as_u16() }),
        }
        let body = BufReader::new(response.body_mut().with_config().limit(MAX_RESPONSE_SIZE).reader());
        serde_json::from_reader(body).map_err(|error| {
            if error.is_io() {
                convert_error(io::Error::from(error).into())
            } else {
                ApiError::InvalidResponse(resource.into())
            }
        })
    }

    fn convert_error(&self, error: ureq::Error, resource: &str, timeout: Duration) -> ApiError {
        let tls_error = match &error {
            ureq::Error::Rustls(tls_error) => Some(tls_error),
            ureq::Error::Io(io_error) => io_error.get_ref().and_then(|source| source.downcast_ref()),
            _ => None,
        };
        let format_cause = |cause: &dyn std::fmt::Display| SanitizedText(cause.to_string().as_bytes()).to_string();
        match (&error, tls_error) {
            (_, Some(rustls::Error::InvalidCertificate(cause))) => ApiError::UntrustedCertificate(format_cause(cause)),
            (_, Some(cause)) => ApiError::WrongProtocol { scheme: "HTTPS", cause: format_cause(cause) },
            (ureq::Error::Protocol(cause), _) => ApiError::WrongProtocol { scheme: "HTTP", cause: format_cause(cause) },
            (ureq::Error::Timeout(ureq::Timeout::Connect), _) => ApiError::Timeout(CONNECT_TIMEOUT),
            (ureq::Error::Timeout(_), _) => ApiError::Timeout(timeout),
            (ureq::Error::BodyExceedsLimit(limit), _) => ApiError::ResponseTooLarge(resource.into(), *limit),
            (ureq::Error::Io(cause), _) => ApiError::Unreachable(format_cause(cause)),
            (cause, _) => ApiError::Unreachable(format_cause(cause)),
        }
    }
}

/// Formats the `location` of a redirect without its credentials, its query and the path of the resource.
fn format_redirect_target(location: &str) -> String {
    let prefix = location.split_once("/api/").map_or(location, |(prefix, _)| prefix);
    ApiUrl::parse(prefix, |_| None).map_or_else(|_| "another path".into(), |url| url.to_string())
}
