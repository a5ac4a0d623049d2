//! Checks that the generated sections of `docs/` match the code.
//!
//! `UPDATE_DOCS=1 tests/run analysis::docs` rewrites them.

use std::fs;
use std::path::{Path, PathBuf};

use amqpscope::base::Limit;
use amqpscope::base::text::join_items;
use amqpscope::filter::FIELDS;
use amqpscope::render::TextStyle;
use amqpscope::rules::{Thresholds, list_rules};

const END_MARKER: &str = "<!-- end -->";

/// Renders a heading for each rule category, and a section for each rule.
fn render_rules() -> String {
    let mut blocks = Vec::new();
    for rules in list_rules().chunk_by(|left, right| left.category == right.category) {
        blocks.push(format!("## {}", rules[0].category.get_title()));
        for rule in rules {
            blocks.push(format!("### {}", rule.id));
            let paragraphs =
                [format!("**{}.** {}", rule.severity, rule.when), rule.why.into(), format!("Fix: {}.", rule.fix)];
            blocks.extend(paragraphs.map(|paragraph| TextStyle::default().wrap_text("", &paragraph)));
        }
    }
    blocks.join("\n\n") + "\n"
}

fn render_table(headings: [&str; 3], rows: impl Iterator<Item = [String; 3]>) -> String {
    let mut table = format!("| {} |\n|---|---|---|\n", headings.join(" | "));
    for row in rows {
        table += &format!("| {} |\n", row.join(" | "));
    }
    table
}

/// Returns the name in each generated section's marker, and the section's Markdown.
fn render_sections() -> [(&'static str, String); 4] {
    let fields = FIELDS
        .iter()
        .map(|field| [format!("`{}`", field.name), join_items(field.scopes, ", "), field.description.into()]);
    let thresholds = Thresholds::REFERENCE
        .iter()
        .map(|&(key, default, description)| [format!("`{key}`"), format!("`{default}`"), description.into()]);
    let limits = Limit::ALL
        .iter()
        .map(|limit| [limit.get_description().into(), limit.format_value(), limit.get_consequence().into()]);
    [
        ("rules", render_rules()),
        ("fields", render_table(["Field", "Of", "Meaning"], fields)),
        ("thresholds", render_table(["Key", "Default", "Meaning"], thresholds)),
        ("limits", render_table(["What", "Limit", "Past it"], limits)),
    ]
}

/// Returns the path and the text, with LF line endings, of the page in `docs/` that contains `marker`.
fn find_page(marker: &str) -> (PathBuf, String) {
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "md") {
            let text = fs::read_to_string(&path).unwrap().replace('\r', "");
            if text.contains(marker) {
                return (path, text);
            }
        }
    }
    panic!("no page in docs/ contains {marker:?}");
}

#[test]
fn generated_sections_are_up_to_date() {
    for (section_name, section) in render_sections() {
        let start_marker = format!("<!-- generated: {section_name} -->\n");
        let (path, actual) = find_page(&start_marker);
        let (prefix, remainder) = actual.split_once(&start_marker).unwrap();
        let (_, suffix) = remainder.split_once(END_MARKER).unwrap();
        let expected = format!("{prefix}{start_marker}{section}{END_MARKER}{suffix}");
        if std::env::var_os("UPDATE_DOCS").is_some() {
            fs::write(path, expected).unwrap();
        } else {
            assert!(actual == expected, "{} is out of date; run the tests with UPDATE_DOCS=1", path.display());
        }
    }
}
