//! The top-level argument parser, and its hints for misplaced subcommands and options.
//!
//! The doc comments of clap types and their fields are the `--help` text.

use std::path::Path;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{ArgAction, CommandFactory, Parser};

use super::commands::Command;
use super::common_args::CommonArgs;
use crate::base::text::{SanitizedText, find_closest_match};

/// The man page derives its EXAMPLES and EXIT STATUS sections from this text.
const AFTER_HELP: &str = "\
Examples:
  amqpscope capture.pcap                  open a capture in the terminal UI
  amqpscope -i any                        capture live on all interfaces
  amqpscope report capture.pcap           print the findings and their fixes
  amqpscope check -- pytest               fail if the tests cause AMQP errors
  ssh -n broker sudo tcpdump -i any -U -w - port 5672 | amqpscope -

-i and `-- COMMAND` require root or CAP_NET_RAW: sudo setcap cap_net_raw+ep \"$(command -v amqpscope)\"

Exit codes: 0 success, 1 check failed or diff found a difference, 2 error or incomplete capture.";

/// A packet-level AMQP analyzer that says what went wrong, on which channel, and how to fix it
///
/// Without a subcommand, it opens the terminal UI, or prints the report if standard output is not a terminal.
#[derive(Parser)]
#[command(name = "amqpscope", version, args_conflicts_with_subcommands = true, arg_required_else_help = true)]
#[command(after_help = AFTER_HELP, max_term_width = 120, subcommand_value_name = "SUBCOMMAND")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// List the network interfaces that are available for -i
    #[arg(short = 'D', long)]
    pub list_interfaces: bool,
    #[command(flatten)]
    pub common: CommonArgs,
    /// Log to standard error why flows were ignored, synchronization was lost or findings were withheld; -vv adds
    /// detail
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = "Logging")]
    pub verbose: u8,
}

impl Cli {
    /// Parses the process arguments. On a usage error, `--help` or `--version`, prints the message and exits.
    pub fn parse_or_exit() -> Self {
        // The arguments after `--` belong to the child process.
        let arguments: Vec<String> = std::env::args_os()
            .skip(1)
            .take_while(|argument| argument != "--")
            .map(|argument| argument.to_string_lossy().into_owned())
            .collect();
        let first_argument = arguments.first().map(String::as_str);
        let mut definition = Self::command();
        let has_subcommand = first_argument.is_some_and(|name| definition.find_subcommand(name).is_some());
        let result = Self::try_parse();
        // A misplaced or misspelled subcommand either parses as a file name, or causes a misleading error.
        let candidates = match &result {
            Ok(cli) => cli.common.files.iter().map(|path| path.to_string_lossy().into_owned()).collect(),
            Err(error) if error.use_stderr() && !has_subcommand && first_argument != Some("help") => arguments.clone(),
            Err(_) => Vec::new(),
        };
        if let Some(message) = diagnose_subcommand(&definition, &candidates, first_argument) {
            definition.error(ErrorKind::InvalidSubcommand, message).exit();
        }
        result.unwrap_or_else(|error| {
            redact_arguments(replace_unknown_option_tip(error, &definition, has_subcommand)).exit()
        })
    }
}

/// Redacts the arguments that `error` quotes, since a misplaced URL may contain a password.
fn redact_arguments(mut error: clap::Error) -> clap::Error {
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidValue, ContextKind::InvalidSubcommand] {
        if let Some(ContextValue::String(argument)) = error.get(kind) {
            error.insert(kind, ContextValue::String(SanitizedText(argument.as_bytes()).to_string()));
        }
    }
    error
}

/// Returns an error message if one of `candidates` is not an existing file, and is either a subcommand in the wrong
/// position or, as the first argument, a misspelled one.
fn diagnose_subcommand(
    definition: &clap::Command,
    candidates: &[String],
    first_argument: Option<&str>,
) -> Option<String> {
    let unresolved: Vec<&str> =
        candidates.iter().map(String::as_str).filter(|name| !Path::new(name).exists()).collect();
    if let Some(name) = unresolved.iter().find(|name| definition.find_subcommand(name).is_some()) {
        return Some(format!("the subcommand comes first, as in `amqpscope {name} [OPTIONS] FILE`"));
    }
    let name = *unresolved.first()?;
    let is_path_or_option = name.contains(['.', '/', '-']);
    if Some(name) != first_argument || is_path_or_option {
        return None;
    }
    let suggestion = find_closest_match(name, definition.get_subcommands().map(clap::Command::get_name))?;
    Some(format!("no subcommand or file named `{}`; did you mean `amqpscope {suggestion}`?", name.escape_debug()))
}

/// Replaces clap's tip for an unknown option with the subcommands that accept it, if there are any.
///
/// clap suggests moving the option after `--`, where it would be executed as a command.
fn replace_unknown_option_tip(mut error: clap::Error, definition: &clap::Command, has_subcommand: bool) -> clap::Error {
    if error.kind() != ErrorKind::UnknownArgument {
        return error;
    }
    error.remove(ContextKind::Suggested);
    let Some(option) = error.get(ContextKind::InvalidArg).map(ToString::to_string) else { return error };
    let matches_option = |argument: &clap::Arg| {
        argument.get_long().is_some_and(|long| option == format!("--{long}"))
            || argument.get_short().is_some_and(|short| option == format!("-{short}"))
    };
    let subcommand_names: Vec<_> = definition
        .get_subcommands()
        .filter(|subcommand| subcommand.get_arguments().any(matches_option))
        .map(clap::Command::get_name)
        .collect();
    if let Some(first_name) = subcommand_names.first() {
        let example = if has_subcommand { String::new() } else { format!(", as in `amqpscope {first_name} {option}`") };
        let tip = format!("'{option}' belongs to {}{example}", subcommand_names.join(", "));
        error.remove(ContextKind::SuggestedArg);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn argument_definitions_are_consistent() {
        Cli::command().debug_assert();
    }
}
