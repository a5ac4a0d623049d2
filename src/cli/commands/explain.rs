//! The `explain` command, which prints the reference text for rules and filter fields.

use anyhow::Result;

use crate::cli::terminal;
use crate::render::explain;
use crate::rules::Rule;

#[derive(clap::Args)]
pub struct ExplainArgs {
    /// A rule ID, or `filters` for the fields of -Y [default: list all rules]
    #[arg(value_name = "RULE")]
    topic: Option<String>,
}

pub fn print_explanation(args: &ExplainArgs) -> Result<()> {
    let style = terminal::get_stdout_style();
    let text = match args.topic.as_deref() {
        None => explain::render_rule_list(style),
        Some("filters" | "filter") => explain::render_filter_reference(style),
        Some(rule_id) => explain::render_rule(Rule::find_by_id(rule_id).map_err(anyhow::Error::msg)?, style),
    };
    terminal::print_text(&text)
}
