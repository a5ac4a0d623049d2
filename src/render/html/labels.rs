//! Shortens names for a drawing, so that different names keep different labels.

use std::collections::{BTreeMap, BTreeSet};

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// Truncates `text` to about the width of `max_width` narrow characters, because SVG neither wraps nor clips text.
pub fn truncate_to_width(text: &str, max_width: usize) -> String {
    if text.width() <= max_width && text.chars().count() <= max_width {
        return text.into();
    }
    let mut total_width = 0;
    let fitting_characters = text.chars().take_while(|character| {
        total_width += character.width().unwrap_or(1).max(1);
        total_width < max_width
    });
    fitting_characters.chain(['…']).collect()
}

/// Returns a label of at most `max_width` for each of `names`. Where the start of a name does not identify it, the label
/// omits the part that it shares with others.
pub fn shorten_distinctly<'a>(names: impl IntoIterator<Item = &'a str>, max_width: usize) -> BTreeMap<&'a str, String> {
    let names: BTreeSet<_> = names.into_iter().collect();
    let mut used_labels = BTreeSet::new();
    let mut labels = BTreeMap::new();
    for &name in &names {
        let plain_label = truncate_to_width(name, max_width);
        let similar_names =
            names.iter().filter(|&&other| other != name && truncate_to_width(other, max_width) == plain_label);
        let shared_length = similar_names.map(|other| measure_shared_prefix(name, other)).min();
        let shortened = shared_length.map_or(plain_label, |length| omit_shared_prefix(name, length, max_width));
        // Names can also differ in two distant parts, of which a label has room for one.
        let numbered = (2..).map(|number| {
            let suffix = format!(" ({number})");
            truncate_to_width(&shortened, max_width - suffix.len()) + &suffix
        });
        let label = std::iter::once(shortened.clone()).chain(numbered).find(|label| !used_labels.contains(label));
        used_labels.extend(label.clone());
        labels.extend(label.map(|label| (name, label)));
    }
    labels
}

/// Returns the length in bytes of the characters with which both texts start.
fn measure_shared_prefix(left: &str, right: &str) -> usize {
    left.chars().zip(right.chars()).take_while(|(left, right)| left == right).map(|(shared, _)| shared.len_utf8()).sum()
}

/// Shortens `name` to its first characters, and the part around the byte `shared_length`.
fn omit_shared_prefix(name: &str, shared_length: usize, max_width: usize) -> String {
    let head = truncate_to_width(name, max_width / 3);
    let tail_width = max_width - head.width();
    // The tail ends with the name if that is possible. Otherwise it starts at the first difference.
    let offsets = name[..shared_length].char_indices().map(|(offset, _)| offset).rev().take(tail_width);
    let tail_start = offsets.take_while(|&offset| name[offset..].width() <= tail_width).last();
    head + &truncate_to_width(&name[tail_start.unwrap_or(shared_length)..], tail_width)
}
