//! The recognizer alone: it hides every generated secret, and leaves the text around it and ordinary text readable.

use amqpscope::base::redact::{find_secrets_in_part, redact_ranges, redact_secrets};

use super::list_seeds;
use super::registry::SecretRegistry;
use super::syntaxes::{ORDINARY_VALUE, TextGenerator};
use crate::support::rng::SeededRng;

/// Texts in the forms of the errors of RabbitMQ, Artemis and Azure Service Bus, and reasons that an operator may give.
const ERROR_TEXTS: [&str; 24] = [
    "ACCESS_REFUSED - Login was refused using authentication mechanism PLAIN. For details see the broker logfile.",
    "ACCESS_REFUSED - access to queue 'token' in vhost 'auth' refused for user 'secret'",
    "ACCESS_REFUSED - Provided JWT token has expired at timestamp 1700000000 (validated at 1700000060)",
    "ACCESS_REFUSED - configure access to exchange 'auth.tokens' in vhost '/' refused for user 'app'",
    "NOT_ALLOWED - New secret was refused by one of the backends",
    "NOT_FOUND - no queue 'password:reset' in vhost 'secrets'",
    "NOT_FOUND - no exchange 'credentials', 'tokens' or 'auth' in vhost '/'",
    "PRECONDITION_FAILED - inequivalent arg 'durable' for queue 'token' in vhost 'secret': received 'true' but current is 'false'",
    "PRECONDITION_FAILED - inequivalent arg 'x-dead-letter-routing-key' for queue 'a' in vhost '/': received none but current is the value 'b' of type 'longstr'",
    "CONNECTION_FORCED - credential expired",
    "CONNECTION_FORCED - rotating credentials: broker restart at 10:00",
    "CONNECTION_FORCED - password rotation: reconnect with the new secret",
    "CONNECTION_FORCED - wrong password: please contact the platform team",
    "CONNECTION_FORCED - leaked token, see INC-20431",
    "CONNECTION_FORCED - user 'app' is deleted; its password was changed",
    "CONNECTION_FORCED - Closed via management plugin",
    "auth: backend unavailable",
    "credentials: vault is down",
    "Authentication failed: invalid token: signature mismatch",
    "ExpiredToken: The token is expired. Expiration time: '2027-01-02 17:04:11Z'",
    "InvalidSignature: The token has an invalid signature.",
    "Unauthorized access. 'Send' claim(s) are required to perform this operation.",
    "AMQ229031: Unable to validate user from 10.0.3.7:43110. Username: app; SSL certificate subject DN: unavailable",
    "the token is missing, and the password is incorrect",
];

#[test]
fn error_texts_and_close_reasons_stay_readable() {
    for text in ERROR_TEXTS {
        assert_eq!(String::from_utf8_lossy(&redact_secrets(text.as_bytes())), text);
    }
}

#[test]
fn generated_secret_is_hidden_and_the_next_field_is_not() {
    let mut failures = Vec::new();
    for seed in list_seeds(3000) {
        let mut secrets = SecretRegistry::default();
        let text = TextGenerator { rng: &mut SeededRng::new(seed), secrets: &mut secrets }.create_plain_text();
        assert!(secrets.find_leak(text.as_bytes()).is_some());
        let redacted = String::from_utf8_lossy(&redact_secrets(text.as_bytes())).into_owned();
        if secrets.find_leak(redacted.as_bytes()).is_some() || !redacted.contains(ORDINARY_VALUE) {
            failures.push(format!("seed {seed}: {text:?}\n  became {redacted:?}"));
        }
    }
    assert!(failures.is_empty(), "{} failures:\n{}", failures.len(), failures[..failures.len().min(15)].join("\n"));
}

#[test]
fn embedded_secret_is_hidden_in_any_prefix() {
    let mut failures = Vec::new();
    for seed in list_seeds(3000) {
        let mut secrets = SecretRegistry::default();
        let rng = &mut SeededRng::new(seed);
        let text = TextGenerator { rng, secrets: &mut secrets }.create_embedded_text();
        for length in [text.len(), rng.next_below(text.len())] {
            let prefix = &text.as_bytes()[..length];
            let redacted = redact_ranges(prefix, find_secrets_in_part(prefix, length == text.len()));
            if secrets.find_leak(&redacted).is_some() {
                failures.push(format!(
                    "seed {seed}: {}\n  became {}",
                    &text[..length],
                    String::from_utf8_lossy(&redacted)
                ));
            }
        }
    }
    assert!(failures.is_empty(), "{} failures:\n{}", failures.len(), failures[..failures.len().min(15)].join("\n"));
}

#[test]
fn shuffled_syntax_yields_ascending_ranges_within_the_text() {
    for seed in list_seeds(1500) {
        let rng = &mut SeededRng::new(seed);
        let mut generator = TextGenerator { rng, secrets: &mut SecretRegistry::default() };
        let source = (generator.create_embedded_text() + &generator.create_plain_text()).into_bytes();
        let mut text = Vec::new();
        for _ in 0..12 {
            text.extend(source[rng.next_below(source.len())..].iter().take(rng.next_below(24)));
        }
        let ranges = find_secrets_in_part(&text, rng.is_one_in(2));
        let bounds = ranges.iter().flat_map(|range| [range.start, range.end]).chain([text.len() + 1]);
        assert!(bounds.is_sorted_by(|left, right| left < right), "seed {seed}: {ranges:?}");
    }
}
