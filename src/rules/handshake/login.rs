//! Explains why the broker refused a login. The handshake rules detect the refusal.

use std::time::Duration;

use crate::base::text::HumanCount;
use crate::model::{CloseFrame, Connection};
use crate::rules::engine::{ConnectionContext, Evidence, Occurrence, declare_rules};
use crate::rules::framing::FRAME_TOO_LARGE;

declare_rules! {
    AUTH_FAILED = "auth-failed", Error, Core {
        when: "The broker refuses the login.",
        why: "RabbitMQ gives the same answer to a wrong password, an unknown user, and `guest` from another host. A \
              client that has not asked to be told gets no answer at all, only a closed socket after three seconds.",
        fix: "check the user and password, and that special characters in a URI are percent-encoded; the broker's log \
              has the reason",
    }
}

/// The cost of every failed handshake.
pub(super) const NO_CONNECTION_COST: &str = "no connection was made";

/// Raises `auth-failed` for a `close` that refuses the login.
pub(super) fn report_refused_login(context: &mut ConnectionContext, close: &CloseFrame) {
    let mut occurrence =
        describe_refused_login(context).with_evidence(context.create_close_and_cause_evidence(close)).mark_confirmed();
    if close.is_sasl_system_error() {
        occurrence = occurrence
            .with_fix("the broker could not check the credentials: look at its log and its authentication backend");
    }
    context.mark_disconnect_explained();
    raise_auth_failed(context, occurrence);
}

/// Reports a broker that dropped the connection at the time `wait` after the login. Returns `false`, and reports
/// nothing, if that broker does not refuse a login so soon.
pub(super) fn check_silent_refusal(context: &mut ConnectionContext, wait: Duration, evidence: &[Evidence]) -> bool {
    let connection = context.connection;
    // The delay is halved to allow for a login that spans several packets, of which the broker refused the first.
    if connection.server.get_profile().refusal_delay.is_some_and(|delay| wait < delay / 2) {
        return false;
    }
    if let Some((size, limit)) = measure_oversized_login(connection) {
        let [size, limit] = [size, limit].map(|bytes| HumanCount(bytes.into()));
        let occurrence = context
            .create_occurrence(format!(
                "the login has {size} bytes, but the broker accepts {limit} before frame_max is agreed"
            ))
            .with_evidence(evidence.to_vec())
            .with_cost(NO_CONNECTION_COST)
            .with_fix(context.select_by_protocol(
                "use a smaller token or fewer client properties, or raise the broker's `initial_frame_max`",
                "use a smaller token, for example one with fewer claims",
            ));
        context.raise_finding(&FRAME_TOO_LARGE, "login", occurrence);
    } else {
        let mut occurrence = describe_refused_login(context).with_evidence(evidence.to_vec());
        occurrence.message += ", and hung up without a word";
        raise_auth_failed(context, occurrence);
    }
    true
}

/// Returns the size of the login frame and the broker's limit on it, both in bytes, if the size exceeds the limit.
fn measure_oversized_login(connection: &Connection) -> Option<(u32, u32)> {
    let profile = connection.server.get_profile();
    let limit = if connection.is_v10() { profile.max_sasl_frame_size } else { profile.min_frame_max }?;
    let size = connection.handshake.login_size;
    (size > limit).then_some((size, limit))
}

fn describe_refused_login(context: &ConnectionContext) -> Occurrence {
    let identity = &context.connection.identity;
    let user = identity.user.as_ref().map(|user| format!(" of user {user:?}")).unwrap_or_default();
    let mechanism = identity.mechanism.as_ref().map(|mechanism| format!(" by {mechanism}")).unwrap_or_default();
    let is_remote = !context.connection.get_client_address().get_ip().is_loopback();
    let fix = match (identity.mechanism.as_deref(), identity.user.as_deref()) {
        (Some(b"EXTERNAL"), _) => {
            "create a user with the name in the client's certificate; the broker's log has that name"
        }
        (Some(b"ANONYMOUS"), _) => "give the client a user and password, since the broker refuses anonymous logins",
        (_, Some(b"guest")) if is_remote => "`guest` may only connect from the broker's own host; create another user",
        _ => AUTH_FAILED.fix,
    };
    context
        .create_occurrence(format!("the broker refused the login{user}{mechanism}"))
        .with_cost(NO_CONNECTION_COST)
        .with_fix(fix)
}

fn raise_auth_failed(context: &mut ConnectionContext, occurrence: Occurrence) {
    let identity = &context.connection.identity;
    context.raise_finding(&AUTH_FAILED, (&identity.user, &identity.mechanism, occurrence.fix.clone()), occurrence);
}
