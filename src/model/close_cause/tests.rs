//! Checks the classification against the errors in `reply_texts.tsv`.

use super::*;

/// Returns the name of the expected cause, the code and the text of each row.
fn list_examples() -> Vec<(&'static str, ErrorCode<'static>, &'static str)> {
    let rows = include_str!("reply_texts.tsv").lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    rows.map(|row| {
        let mut columns = row.split('\t');
        let [cause, code, text] = [(); 3].map(|()| columns.next().unwrap_or_default());
        (cause, code.parse().map_or(ErrorCode::Condition(code.as_bytes()), ErrorCode::Reply), text)
    })
    .collect()
}

#[test]
fn each_reply_text_has_the_expected_cause() {
    for (expected, code, text) in list_examples() {
        assert_eq!(format!("{:?}", classify_error(code, text.as_bytes())), expected, "{text}");
    }
}

#[test]
fn each_form_classifies_a_reply_text() {
    let matched: Vec<_> =
        list_examples().iter().filter_map(|&(_, code, text)| find_form(code, text.as_bytes())).collect();
    let unmatched: Vec<_> = ERROR_FORMS.iter().filter(|form| !matched.contains(form)).collect();
    assert!(unmatched.is_empty(), "reply_texts.tsv has no row for {unmatched:?}");
}
