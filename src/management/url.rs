//! Parses the URL of the management API, and separates its credentials from everything that may be displayed.

use std::fmt;

use base64::Engine;
use percent_encoding::percent_decode_str;
use ureq::http::{HeaderValue, Uri};

use crate::base::text::SanitizedText;

pub const USER_VARIABLE: &str = "AMQPSCOPE_BROKER_USER";
pub const PASSWORD_VARIABLE: &str = "AMQPSCOPE_BROKER_PASSWORD";
const SCHEME_DELIMITER: &str = "://";

/// The reason why a text is not a usable URL. No message quotes the text, which may contain a password.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum UrlError {
    #[error(
        "the broker URL must be that of the management API and start with http:// or https://, as in \
         http://monitor@rabbit:15672"
    )]
    UnsupportedScheme,
    #[error("the broker URL has an invalid host, port or path; its form is http://USER@HOST:15672")]
    InvalidAddress,
}

/// The location of the API and the credentials for it. It displays as the location only.
#[derive(Clone)]
pub struct ApiUrl {
    /// The scheme, the host, the port and the path prefix, without `/api` and without a trailing slash.
    base: String,
    port: Option<u16>,
    user: Option<Vec<u8>>,
    password: Option<Vec<u8>>,
}

impl ApiUrl {
    /// Returns whether `text` is meant to be a URL and not a path.
    pub fn has_scheme(text: &str) -> bool {
        text.contains(SCHEME_DELIMITER)
    }

    /// Parses `text`. `read_variable` supplies the user and the password from the environment if `text` lacks them.
    pub fn parse(text: &str, read_variable: impl Fn(&str) -> Option<Vec<u8>>) -> Result<Self, UrlError> {
        let (scheme, remainder) = text.trim().split_once(SCHEME_DELIMITER).ok_or(UrlError::UnsupportedScheme)?;
        let scheme = scheme.to_ascii_lowercase();
        if scheme != "http" && scheme != "https" {
            return Err(UrlError::UnsupportedScheme);
        }
        // A URI parser would end the credentials at an unescaped `/`, `?` or `#`, and take the rest of a password
        // for a path that error messages may show.
        let (credentials, location) = remainder.rsplit_once('@').unwrap_or(("", remainder));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let decode_or_read = |text: &str, variable| {
            let decoded = Some(text).filter(|text| !text.is_empty()).map(|text| percent_decode_str(text).collect());
            decoded.or_else(|| read_variable(variable))
        };

        // A URL that is copied from the browser has a fragment such as `#/queues`.
        let location = location.split(['#', '?']).next().unwrap_or_default().trim_end_matches('/');
        let location = location.strip_suffix("/api").unwrap_or(location);
        let base = format!("{scheme}{SCHEME_DELIMITER}{location}");
        let uri: Uri = base.parse().map_err(|_| UrlError::InvalidAddress)?;
        let authority = uri.authority().ok_or(UrlError::InvalidAddress)?;
        let has_invalid_port = authority.as_str() != authority.host() && authority.port_u16().is_none();
        if authority.host().is_empty() || has_invalid_port {
            return Err(UrlError::InvalidAddress);
        }
        Ok(Self {
            base,
            port: authority.port_u16(),
            user: decode_or_read(user, USER_VARIABLE),
            password: decode_or_read(password, PASSWORD_VARIABLE),
        })
    }

    /// Returns the port, if the URL states one.
    pub fn get_port(&self) -> Option<u16> {
        self.port
    }

    pub fn is_https(&self) -> bool {
        self.base.starts_with("https")
    }

    /// Returns the URL of `resource`, such as `queues`.
    pub(super) fn format_resource(&self, resource: &str) -> String {
        format!("{}/api/{resource}", self.base)
    }

    /// Returns the user's name for a message.
    pub(super) fn format_user(&self) -> Option<String> {
        self.user.as_deref().map(|user| SanitizedText(user).to_string())
    }

    pub(super) fn has_password(&self) -> bool {
        self.password.is_some()
    }

    /// Returns the value of the `Authorization` header, if there is a user.
    pub(super) fn build_authorization(&self) -> Option<HeaderValue> {
        let credentials = [self.user.as_deref()?, b":", self.password.as_deref().unwrap_or_default()].concat();
        let encoded = base64::engine::general_purpose::STANDARD.encode(credentials);
        let mut value = HeaderValue::try_from(format!("Basic {encoded}")).ok()?;
        value.set_sensitive(true);
        Some(value)
    }
}

impl fmt::Display for ApiUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.base)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_url(text: &str) -> Result<ApiUrl, UrlError> {
        ApiUrl::parse(text, |variable| Some(variable.into()))
    }

    #[test]
    fn credentials_are_separated_from_the_location() {
        for (text, base, user, password) in [
            ("http://mon:a%2Fb@rabbit:15672/", "http://rabbit:15672", "mon", "a/b"),
            ("HTTPS://mon:p@/s#s?:w@[::1]:15671/mq/api/", "https://[::1]:15671/mq", "mon", "p@/s#s?:w"),
            ("http://mon@rabbit:15672/#/queues", "http://rabbit:15672", "mon", PASSWORD_VARIABLE),
            ("http://api", "http://api", USER_VARIABLE, PASSWORD_VARIABLE),
        ] {
            let url = parse_url(text).unwrap();
            assert_eq!(url.to_string(), base);
            assert_eq!(url.user.unwrap(), user.as_bytes());
            assert_eq!(url.password.unwrap(), password.as_bytes());
        }
    }

    #[test]
    fn invalid_urls_are_refused() {
        assert_eq!(parse_url("amqp://app:secret@rabbit").err(), Some(UrlError::UnsupportedScheme));
        for text in ["http://", "http://mon:secret", "http://mon:secret@", "http://a b", "http://rabbit:99999"] {
            assert_eq!(parse_url(text).err(), Some(UrlError::InvalidAddress), "{text}");
        }
    }
}
