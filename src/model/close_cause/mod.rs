//! Classifies the error in a close frame. This is the only code that interprets the wording of a broker's error.

mod cause;
mod forms;
#[cfg(test)]
mod tests;

pub use cause::CloseCause;
pub use forms::ErrorCode;
use forms::{ERROR_FORMS, ErrorForm};

/// Returns the cause of the error with `code` and `reply_text`.
pub fn classify_error(code: ErrorCode<'_>, reply_text: &[u8]) -> CloseCause {
    find_form(code, reply_text).map_or(CloseCause::Other, |&(_, _, cause)| cause)
}

fn find_form(code: ErrorCode<'_>, reply_text: &[u8]) -> Option<&'static ErrorForm> {
    let detail = strip_code_name(reply_text).to_ascii_lowercase();
    ERROR_FORMS.iter().find(|(form_code, pattern, _)| *form_code == code && matches_pattern(pattern, &detail))
}

/// Removes the name of the reply code from a text of the form `NOT_FOUND - detail`.
fn strip_code_name(reply_text: &[u8]) -> &[u8] {
    let name_length = reply_text.iter().take_while(|&&byte| byte.is_ascii_uppercase() || byte == b'_').count();
    reply_text[name_length..].strip_prefix(b" - ").unwrap_or(reply_text)
}

/// Returns whether `pattern`, in which `*` matches any bytes, matches all of `text`.
fn matches_pattern(pattern: &str, text: &[u8]) -> bool {
    let mut literals = pattern.split('*').map(str::as_bytes);
    let Some(remaining) = literals.next().and_then(|prefix| text.strip_prefix(prefix)) else { return false };
    let Some(suffix) = literals.next_back() else { return remaining.is_empty() };
    literals
        .try_fold(remaining, |rest, literal| Some(&rest[memchr::memmem::find(rest, literal)? + literal.len()..]))
        .is_some_and(|rest| rest.ends_with(suffix))
}
