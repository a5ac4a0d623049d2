//! The `man` command, which generates one man page for all subcommands from their `--help` text and the rule list.

use std::io::{self, Write};

use anyhow::Result;
use clap::{Arg, Command};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, italic, roman};

use crate::cli::common_args::KEY_LOG_VARIABLE;
use crate::cli::terminal;
use crate::management::{PASSWORD_VARIABLE, USER_VARIABLE};
use crate::rules;

/// The name and description of each environment variable.
const ENVIRONMENT_VARIABLES: [(&str, &str); 5] = [
    (KEY_LOG_VARIABLE, "The path of the TLS key log, unless --keylog is given."),
    (USER_VARIABLE, "The user for the management API, unless the URL of --broker or broker-state has one."),
    (PASSWORD_VARIABLE, "The password for the management API, unless the URL has one."),
    ("NO_COLOR", "Disables colored output."),
    ("TMPDIR", "The directory for the private temporary files of the UI, extract and -- COMMAND."),
];

pub fn print_man_page(definition: Command) -> Result<()> {
    let mut page = Vec::new();
    write_man_page(definition, &mut page)?;
    terminal::print_text(&String::from_utf8_lossy(&page))
}

fn write_man_page(definition: Command, output: &mut dyn Write) -> io::Result<()> {
    let mut definition = definition.disable_help_subcommand(true);
    definition.build();
    let man = Man::new(definition.clone());
    man.render_title(output)?;
    man.render_name_section(output)?;
    build_synopsis().to_writer(output)?;
    man.render_description_section(output)?;

    let mut page = Roff::new();
    append_subcommands(&definition, &mut page);
    append_common_options(&definition, &mut page);
    append_rules(&mut page);
    append_environment(&mut page);
    append_examples(&definition, &mut page);
    append_references(&mut page);
    page.to_writer(output)
}

fn build_synopsis() -> Roff {
    let mut page = Roff::new();
    page.control("SH", ["SYNOPSIS"]);
    for source in ["[FILE]...", "-i NAME", "-- COMMAND..."] {
        page.text([bold("amqpscope"), roman(format!(" [SUBCOMMAND] [OPTIONS] {source}"))]).control("br", []);
    }
    page
}

/// Describes each subcommand with its own arguments. Those that it shares with the top level appear once, in OPTIONS.
fn append_subcommands(definition: &Command, page: &mut Roff) {
    let is_common = |argument: &Arg| {
        definition.get_arguments().any(|common| {
            common.get_id() == argument.get_id() && common.get_value_names() == argument.get_value_names()
        })
    };
    page.control("SH", ["SUBCOMMANDS"]);
    for subcommand in definition.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
        let description = subcommand.get_long_about().or(subcommand.get_about());
        page.control("SS", [subcommand.get_name()]);
        page.text([roman(description.map(ToString::to_string).unwrap_or_default())]);
        for argument in subcommand.get_arguments().filter(|argument| !is_common(argument)) {
            append_argument(argument, page);
        }
    }
}

fn append_common_options(definition: &Command, page: &mut Roff) {
    page.control("SH", ["OPTIONS"]);
    page.text([roman("Except for -D and -V, these also apply to every subcommand that analyzes packets.")]);
    for argument in definition.get_arguments() {
        append_argument(argument, page);
    }
}

fn append_rules(page: &mut Roff) {
    page.control("SH", ["RULES"]);
    page.text([
        bold("amqpscope explain"),
        roman(" "),
        italic("RULE"),
        roman(" describes a rule's impact and its fix."),
    ]);
    for rule in rules::list_rules() {
        page.control("TP", []);
        page.text([bold(rule.id), roman(format!(" ({})", rule.severity))]);
        page.text([roman(rule.when)]);
    }
}

fn append_environment(page: &mut Roff) {
    page.control("SH", ["ENVIRONMENT"]);
    for (name, description) in ENVIRONMENT_VARIABLES {
        page.control("TP", []).text([bold(name)]).text([roman(description)]);
    }
}

/// Converts the text at the end of `--help` to the EXAMPLES and EXIT STATUS sections.
fn append_examples(definition: &Command, page: &mut Roff) {
    let after_help = definition.get_after_help().map(ToString::to_string).unwrap_or_default();
    // The indented example lines are set in no-fill mode (`nf`), and the prose after them in fill mode (`fi`).
    page.control("SH", ["EXAMPLES"]).control("nf", []);
    for mut line in after_help.trim_start_matches("Examples:\n").lines() {
        if !line.starts_with(' ') {
            page.control("fi", []);
        }
        if let Some(exit_codes) = line.strip_prefix("Exit codes:") {
            page.control("SH", ["EXIT STATUS"]);
            line = exit_codes;
        }
        page.text([roman(line.trim_start())]);
    }
}

fn append_references(page: &mut Roff) {
    page.control("SH", ["SEE ALSO"]);
    page.text([bold("tcpdump"), roman("(8), "), bold("tshark"), roman("(1), "), bold("pcap-filter"), roman("(7)")]);
}

/// Appends a tagged paragraph with the flags, value names and help text of `argument`, unless it is hidden.
fn append_argument(argument: &Arg, page: &mut Roff) {
    if argument.is_hide_set() {
        return;
    }
    let short_flag = argument.get_short().map(|short| format!("-{short}"));
    let long_flag = argument.get_long().map(|long| format!("--{long}"));
    let flags = short_flag.into_iter().chain(long_flag).collect::<Vec<_>>().join(", ");
    let separator = if argument.is_last_set() {
        "-- "
    } else if flags.is_empty() {
        ""
    } else {
        " "
    };
    let mut value_names = String::new();
    let mut help = argument.get_long_help().or(argument.get_help()).map(ToString::to_string).unwrap_or_default();
    if argument.get_action().takes_values() {
        value_names = argument.get_value_names().unwrap_or_default().join(" ");
        let choices: Vec<_> = argument.get_possible_values().iter().map(|value| value.get_name().to_string()).collect();
        if !choices.is_empty() {
            help += &format!(" [possible values: {}]", choices.join(", "));
        }
        if let Some(default) = argument.get_default_values().first() {
            help += &format!(" [default: {}]", default.display());
        }
    }
    page.control("TP", []).text([bold(flags), roman(separator), italic(value_names)]).text([roman(help)]);
}
