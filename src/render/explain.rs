//! Renders the output of `explain`: one rule, the list of rules, or the reference of filter fields.

use std::fmt::Write;

use super::table::{Column, TextTable};
use super::text_style::TextStyle;
use crate::base::text::join_items;
use crate::filter::FIELDS;
use crate::rules::{self, Rule};

/// The maximum width of a rule's paragraphs in columns, which keeps them readable on a wide terminal.
const MAX_PARAGRAPH_WIDTH: usize = 100;

const FILTER_SYNTAX: &str = "Compare with == != < <= > >= contains matches in {a, b}, and combine with and, or, not \
                             and parentheses. A field by itself asks whether it is there. For example:";

const FILTER_EXAMPLES: [&str; 4] = [
    r#"queue == "orders" and method == basic.nack"#,
    r#"header.tenant == "t3""#,
    r#"routing_key matches "^user\.""#,
    "ack_time > 2s",
];

/// Renders the trigger condition, the rationale and the fix of `rule`.
pub fn render_rule(rule: &Rule, style: TextStyle) -> String {
    let style = TextStyle { width: style.width.min(MAX_PARAGRAPH_WIDTH), ..style };
    let label = style.apply_severity_color(rule.severity, format!("{}[{}]", rule.severity, rule.id));
    format!(
        "{label}\n\n{}\n\n{}\n\n{}\n",
        style.wrap_text("  ", rule.when),
        style.wrap_text("  ", rule.why),
        style.wrap_text("  fix: ", rule.fix)
    )
}

/// Renders the id, severity and trigger condition of every rule, grouped by category.
pub fn render_rule_list(style: TextStyle) -> String {
    let mut text = String::new();
    for category_rules in rules::list_rules().chunk_by(|left, right| left.category == right.category) {
        _ = writeln!(text, "{}", style.apply_bold(category_rules[0].category.get_title()));
        for rule in category_rules {
            let label = format!("  {:<21} {:<8}", rule.id, style.apply_severity_color(rule.severity, rule.severity));
            _ = writeln!(text, "{}", style.wrap_text(&label, rule.when));
        }
        text.push('\n');
    }
    text + "`amqpscope explain RULE` says more, and `amqpscope explain filters` lists the fields of -Y.\n"
}

/// Renders the fields and the syntax that `-Y` accepts.
pub fn render_filter_reference(style: TextStyle) -> String {
    let mut table = TextTable::new(["field", "of", "meaning"].map(Column::align_left));
    for field in FIELDS.iter() {
        table.push_row([field.name.into(), join_items(field.scopes, ", "), field.description.into()]);
    }
    // These two rows describe open sets of field names, which `FIELDS` cannot list.
    table.push_row(["header.NAME", "frames, messages", "an application header"].map(String::from));
    table.push_row(
        ["message_id ...", "frames, messages", "any property, and for frames any field of a method"].map(String::from),
    );
    let mut text = format!("{}\n{}\n\n", table.render_text(style, ""), style.wrap_text("", FILTER_SYNTAX));
    for example in FILTER_EXAMPLES {
        _ = writeln!(text, "  {example}");
    }
    text
}
