//! The `completions` command, which generates shell completion scripts.

use anyhow::Result;
use clap_complete::Shell;

use crate::cli::terminal;

const PROGRAM_NAME: &str = "amqpscope";
/// The action that completes the first word in the generated zsh script, and its replacement that also offers files.
const ZSH_SUBCOMMAND_ACTION: &str = ":: :_amqpscope_commands\"";
const ZSH_SUBCOMMAND_OR_FILE_ACTION: &str = ":: :{_amqpscope_commands; _files}\"";

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell to generate the script for
    shell: Shell,
}

pub fn print_completions(args: &CompletionsArgs, definition: clap::Command) -> Result<()> {
    let script = match args.shell {
        Shell::Zsh => generate_zsh_script(&definition),
        shell => generate_script(shell, definition),
    };
    terminal::print_text(&script)
}

fn generate_script(shell: Shell, mut definition: clap::Command) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut definition, PROGRAM_NAME, &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

/// Generates a script in which the first word is either a subcommand or a file.
///
/// clap's zsh generator expects a subcommand after the top-level positional arguments, whereas here it replaces them.
/// The script is therefore generated without those arguments.
fn generate_zsh_script(definition: &clap::Command) -> String {
    let definition_without_positionals = clap::Command::new(PROGRAM_NAME)
        .version(env!("CARGO_PKG_VERSION"))
        .args(definition.get_arguments().filter(|argument| !argument.is_positional()))
        .subcommands(definition.get_subcommands());
    generate_script(Shell::Zsh, definition_without_positionals)
        .replace(ZSH_SUBCOMMAND_ACTION, ZSH_SUBCOMMAND_OR_FILE_ACTION)
}

#[cfg(test)]
mod tests {
    use clap::{Arg, Command};

    use super::*;

    /// This fails if a new version of `clap_complete` no longer emits [`ZSH_SUBCOMMAND_ACTION`].
    #[test]
    fn zsh_script_completes_the_first_word_as_a_subcommand_or_file() {
        let definition = Command::new(PROGRAM_NAME).arg(Arg::new("files")).subcommand(Command::new("report"));
        let script = generate_zsh_script(&definition);
        assert!(script.contains(ZSH_SUBCOMMAND_OR_FILE_ACTION), "{script}");
        assert!(script.contains("case $line[1] in"), "{script}");
    }
}
