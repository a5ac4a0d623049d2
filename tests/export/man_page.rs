//! The man page and the shell completions, checked with the programs that use them.

use regex::Regex;

use crate::support::command::{CommandOutput, get_binary_path, get_stdout, require_tool};
use crate::support::directory::TestDirectory;

#[test]
fn man_page_renders_without_warnings_and_lists_every_option() {
    let Some(mut man) = require_tool("man") else { return };
    let directory = TestDirectory::new();
    directory.write_file("amqpscope.1", get_amqpscope_stdout(&["man"]));
    man.env("MANWIDTH", "200").env("LC_ALL", "C").args(["--warnings", "--no-hyphenation", "-l"]);
    let CommandOutput { stdout: page, stderr: warnings, .. } =
        man.arg(directory.get_path("amqpscope.1")).output().unwrap().into();
    assert_eq!(warnings, "");

    let long_option = Regex::new(" --[a-z-]+").unwrap();
    for subcommand in ["report", "frames", "messages", "check", "snapshot", "diff", "extract"] {
        assert!(page.contains(&format!("\n   {subcommand}\n")), "the page has no section for {subcommand}");
        for option in long_option.find_iter(&get_amqpscope_stdout(&[subcommand, "-h"])) {
            assert!(page.contains(option.as_str()), "the page omits {subcommand}{}", option.as_str());
        }
    }
    for expected in ["double-ack (error)", "[OPTIONS] -- COMMAND...", "NEW", "\nEXIT STATUS\n", "SSLKEYLOGFILE"] {
        assert!(page.contains(expected), "the page does not contain {expected:?}");
    }
}

#[test]
fn bash_completes_subcommands_and_their_options() {
    let Some(mut bash) = require_tool("bash") else { return };
    let script = get_amqpscope_stdout(&["completions", "bash"])
        + r#"
        print_completions() {
            COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
            _amqpscope "$1" "${@: -1}" "${@: -2:1}"
            echo "${COMPREPLY[*]}"
        }
        print_completions amqpscope extr
        print_completions amqpscope report --ht"#;
    assert_eq!(get_stdout(bash.args(["-c", &script])), "extract\n--html\n");
}

#[test]
fn zsh_completes_the_options_of_a_subcommand() {
    let Some(mut zsh) = require_tool("zsh") else { return };
    let directory = TestDirectory::new();
    directory.write_file("completions", get_amqpscope_stdout(&["completions", "zsh"]));
    // Completion needs an interactive shell on a pseudo-terminal. A stub prints the completed line and exits.
    let script = r#"
        zmodload zsh/zpty; zpty shell zsh -f -i
        zpty -w shell "autoload compinit; compinit -uD; source $1; amqpscope() { print -r got \$*; exit }"
        zpty -w shell $'amqpscope check --ju\t'
        zpty -r shell"#;
    let transcript = get_stdout(zsh.args(["-f", "-c", script, "zsh"]).arg(directory.get_path("completions")));
    assert!(transcript.contains("got check --junit"), "{transcript}");
}

fn get_amqpscope_stdout(arguments: &[&str]) -> String {
    get_stdout(std::process::Command::new(get_binary_path()).args(arguments))
}
