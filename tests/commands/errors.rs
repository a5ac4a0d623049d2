//! Usage errors and unusable inputs: each exits with code 2 and one message that names the cause and the remedy.

use crate::support::command::{CommandOutput, build_command, get_binary_path, run_amqpscope, run_amqpscope_with_stdin};
use crate::support::directory::TestDirectory;
use crate::support::fixtures::get_fixture_path;

const CAPTURE: &str = "amqp091/double-ack.pcap";

/// Asserts exit code 2, an empty stdout, and one error message that contains each of `expected_substrings`.
#[track_caller]
fn assert_single_error(output: CommandOutput, expected_substrings: &[&str]) {
    let CommandOutput { stdout, stderr, .. } = output.assert_exit_code(2);
    assert_eq!(stdout, "", "{stderr}");
    assert_eq!(stderr.matches("error:").count(), 1, "{stderr}");
    // Line wrapping can replace any space with a newline and indentation.
    let message = stderr.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in expected_substrings {
        assert!(message.contains(expected), "the message does not contain {expected:?}: {message}");
    }
}

#[test]
fn missing_file_is_named_by_every_subcommand() {
    for arguments in [&[][..], &["report"], &["frames"], &["messages"], &["report", CAPTURE]] {
        assert_single_error(
            run_amqpscope(&[arguments, &["missing.pcap"]].concat()),
            &["missing.pcap", "no such file", "-i INTERFACE"],
        );
    }
}

#[test]
fn control_characters_in_a_file_name_are_escaped() {
    assert_single_error(run_amqpscope(&["report", "a\x1b[2J\u{202e}.pcap"]), &["no such file"]);
}

#[test]
fn non_capture_input_is_diagnosed_by_type() {
    assert_single_error(run_amqpscope(&["report", "README.md"]), &["README.md", "not a pcap", "text", "tcpdump -w"]);
    assert_single_error(run_amqpscope(&["report", "amqp091"]), &["directory", "*.pcap"]);
    assert_single_error(run_amqpscope_with_stdin(&["report", "-"], b""), &["standard input", "empty"]);
    assert_single_error(run_amqpscope_with_stdin(&["report", "-"], &[0x99; 64]), &["standard input", "not a pcap"]);
}

#[test]
fn missing_source_error_lists_the_source_types() {
    assert_single_error(run_amqpscope(&["report"]), &["capture file", "standard input", "-i INTERFACE"]);
}

#[test]
fn misplaced_subcommand_error_suggests_the_correct_order() {
    for arguments in [&[CAPTURE, "frames"][..], &["--json", "frames", CAPTURE], &["--port", "5672", "frames", CAPTURE]]
    {
        assert_single_error(run_amqpscope(arguments), &["comes first", "amqpscope frames"]);
    }
}

#[test]
fn misplaced_option_error_names_its_subcommands() {
    assert_single_error(
        run_amqpscope(&["--json", CAPTURE]),
        &["belongs to report, frames", "`amqpscope report --json`"],
    );
    assert_single_error(run_amqpscope(&["report", "-o", "out", CAPTURE]), &["'-o' belongs to snapshot, extract"]);
    assert_single_error(run_amqpscope(&["report", "--jsno", CAPTURE]), &["similar", "'--json'"]);
}

#[test]
fn unknown_option_error_does_not_suggest_a_double_dash() {
    let output = run_amqpscope(&["report", "--zzz", CAPTURE]);
    assert!(!output.stderr.contains("-- --zzz"), "{}", output.stderr);
    assert_single_error(output, &["'--zzz'"]);
}

#[test]
fn port_option_accepts_a_comma_separated_list() {
    let output = run_amqpscope(&["report", "--port", "1,5672", CAPTURE]);
    assert!(output.stdout.contains("double-ack"), "{}", output.stderr);
}

#[test]
fn misspelled_name_error_suggests_the_closest_match() {
    assert_single_error(run_amqpscope(&["reprot", CAPTURE]), &["amqpscope report"]);
    assert_single_error(run_amqpscope(&["explain", "doubel-ack"]), &["`double-ack`"]);
}

#[test]
fn program_as_source_and_stdout_as_junit_file_are_rejected() {
    assert_single_error(run_amqpscope(&["check", "sh"]), &["sh is a program", "`-- sh`"]);
    assert_single_error(
        run_amqpscope(&["check", "--junit", "-", CAPTURE]),
        &["standard output", "specify a file path"],
    );
}

#[test]
fn live_options_are_rejected_for_a_file_source() {
    assert_single_error(run_amqpscope(&["report", "-f", "port 5672", CAPTURE]), &["-Y"]);
    assert_single_error(run_amqpscope(&["report", "--duration", "1", CAPTURE]), &["--duration"]);
    assert_single_error(run_amqpscope(&["report", CAPTURE, "-"]), &["cannot be merged"]);
}

#[test]
fn missing_key_log_or_configuration_is_named() {
    assert_single_error(run_amqpscope(&["report", "--keylog", "missing.keys", CAPTURE]), &["key log missing.keys"]);
    assert_single_error(
        run_amqpscope(&["report", "--config", "missing.toml", CAPTURE]),
        &["configuration missing.toml"],
    );
}

#[test]
fn output_never_overwrites_an_implicit_input() {
    let capture = std::fs::read(get_fixture_path(CAPTURE)).unwrap();
    // These are the default configuration, the key log from the environment, and the file behind stdin.
    let inputs = [
        ("amqpscope.toml", &b"allow = []"[..]),
        ("tls.keys", b"# No keys so far."),
        #[cfg(target_os = "linux")]
        ("redirected.pcap", &capture),
    ];
    let directory = TestDirectory::new();
    directory.write_file("redirected.pcap", &capture);
    for (file_name, content) in inputs {
        directory.write_file(file_name, content);
    }
    for arguments in [["report", "--html"], ["extract", "-o"], ["snapshot", "-o"], ["check", "--junit"]] {
        for (file_name, content) in inputs {
            let mut command = build_command(get_binary_path());
            command.current_dir(&directory).env("SSLKEYLOGFILE", "tls.keys").args(arguments).args([file_name, "-"]);
            command.stdin(std::fs::File::open(directory.get_path("redirected.pcap")).unwrap());
            CommandOutput::from(command.output().unwrap()).assert_error("one of the inputs");
            assert_eq!(std::fs::read(directory.get_path(file_name)).unwrap(), content, "{arguments:?} {file_name}");
        }
    }
}

#[cfg(all(feature = "live", target_os = "linux"))]
#[test]
fn unknown_interface_error_lists_the_interfaces() {
    assert_single_error(
        run_amqpscope(&["report", "-i", "nowhere0"]),
        &["no interface named nowhere0", "lo", "amqpscope -D"],
    );
    assert!(run_amqpscope(&["-D"]).into_stdout().lines().any(|line| line.starts_with("lo ")));
}

#[cfg(all(feature = "live", target_os = "linux"))]
#[test]
fn permission_error_suggests_sudo_setcap_and_tcpdump() {
    let run_unprivileged = |arguments: &[&str]| {
        let mut setpriv = build_command("setpriv");
        setpriv.arg("--no-new-privs");
        if nix::unistd::geteuid().is_root() {
            setpriv.args(["--bounding-set=-net_raw", "--inh-caps=-net_raw"]);
        }
        CommandOutput::from_command(setpriv.arg(get_binary_path()).args(arguments), &[])
    };
    let output = run_unprivileged(&["report", "-i", "lo", "--duration", "1"]);
    assert_single_error(output, &["no permission", "with the same arguments", "setcap cap_net_raw", "tcpdump -i lo"]);

    // A pipe from tcpdump cannot run a command, and plain `sudo` would not find it.
    let output = run_unprivileged(&["check", "-i", "lo", "--", "true"]);
    assert!(!output.stderr.contains("tcpdump"), "{}", output.stderr);
    assert_single_error(output, &["was not run", "setcap cap_net_raw", "PATH=$PATH", "--cap-add NET_RAW"]);
}

#[cfg(not(feature = "live"))]
#[test]
fn build_without_libpcap_suggests_tcpdump() {
    assert_single_error(run_amqpscope(&["report", "-i", "lo"]), &["no live capture", "tcpdump"]);
}
