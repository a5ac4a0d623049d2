//! The report is the same whether the packets come from a file, several files, a compressed file or stdin.

use serde_json::Value as Json;

use crate::support::command::{run_amqpscope, run_amqpscope_with_stdin};
use crate::support::compress_gzip;
use crate::support::directory::TestDirectory;
use crate::support::fixtures::{PcapRecords, get_fixture_path};
use crate::support::json::{as_array, get_rules};

const CAPTURE: &str = "amqp091/double-ack.pcap";

fn remove_source_names(mut report: Json) -> Json {
    report["capture"]["sources"] = Json::Null;
    report
}

/// Returns the report of the unmodified [`CAPTURE`], without the file name.
fn get_reference_report() -> Json {
    let report = remove_source_names(run_amqpscope(&["report", "--json", CAPTURE]).into_json());
    assert_eq!(get_rules(&report), ["double-ack"]);
    report
}

/// Writes each of `files` under its index as the file name, and returns the report of all of them.
fn get_merged_report(files: &[Vec<u8>]) -> Json {
    let directory = TestDirectory::new();
    let mut paths = Vec::new();
    for (index, content) in files.iter().enumerate() {
        directory.write_file(&index.to_string(), content);
        paths.push(directory.get_path(&index.to_string()));
    }
    let mut arguments = vec!["report", "--json"];
    arguments.extend(paths.iter().map(|path| path.to_str().unwrap()));
    run_amqpscope(&arguments).into_json()
}

#[test]
fn compression_is_detected_by_content_in_files_and_on_stdin() {
    let expected = get_reference_report();
    let pcap = std::fs::read(get_fixture_path(CAPTURE)).unwrap();
    for content in [compress_gzip(&pcap), zstd::encode_all(&pcap[..], 3).unwrap(), pcap] {
        let stdin_report = run_amqpscope_with_stdin(&["report", "--json", "-"], &content).into_json();
        assert_eq!(remove_source_names(stdin_report), expected);
        assert_eq!(remove_source_names(get_merged_report(&[content])), expected);
    }
}

#[test]
fn rotated_files_are_merged_in_any_order_and_deduplicated() {
    let pcap = PcapRecords::from_fixture(CAPTURE);
    let files =
        [&pcap.records[36..], &pcap.records[..20], &pcap.records[15..36]].map(|records| pcap.build_file(records));
    let merged = get_merged_report(&files);
    let expected = get_reference_report();
    assert_eq!(get_rules(&merged), get_rules(&expected));
    assert_eq!(merged["methods"], expected["methods"]);
    assert_eq!(merged["capture"]["packets"], pcap.records.len());

    // The acks are packets 36 and 38 of the original. Evidence numbers them within their own files.
    let acks = as_array(&merged["findings"][0]["evidence"]).iter().filter(|item| item["what"] == "basic.ack");
    let format_location = |item: &Json| {
        let file_name = item["file"].as_str().unwrap().rsplit('/').next().unwrap();
        format!("{file_name}:{}", item["packet"])
    };
    assert_eq!(acks.map(format_location).collect::<Vec<_>>(), ["2:21", "0:2"]);
}

#[test]
fn messages_from_standard_error_are_skipped() {
    let expected = get_reference_report();
    let pcap = PcapRecords::from_fixture(CAPTURE);
    let file = pcap.build_file(&pcap.records);
    let kubectl = &b"Defaulted container \"rabbitmq\" out of: rabbitmq, setup (init)\n"[..];
    // tcpdump writes the file header before its first message.
    let listening = b"tcpdump: listening on lo, link-type EN10MB (Ethernet), snapshot length 262144 bytes\n";
    let totals = b"47 packets captured\n0 packets dropped by kernel\n";
    for input in [
        [kubectl, &file].concat(),
        [kubectl, &compress_gzip(&file)].concat(),
        [&b"[sudo] password for app: "[..], &file].concat(),
        [kubectl, &pcap.header, listening, &pcap.records.concat(), totals].concat(),
    ] {
        let output = run_amqpscope_with_stdin(&["report", "--json", "-"], &input);
        assert_eq!(remove_source_names(output.assert_stderr_contains("without `2>&1`").into_json()), expected);
    }
    run_amqpscope_with_stdin(&["report", "-"], &[&b"Last login: today\r\n"[..], &file].concat()).assert_error("`-t`");
    run_amqpscope_with_stdin(&["report", "-"], kubectl).assert_error("kubectl, but no packets");
}

#[test]
fn truncated_file_is_read_to_its_last_complete_packet() {
    let pcap = std::fs::read(get_fixture_path(CAPTURE)).unwrap();
    let report = run_amqpscope_with_stdin(&["report", "--json", "-"], &pcap[..pcap.len() - 5]).into_json();
    assert_eq!(get_rules(&report), ["double-ack", "file-cut-short"]);
}

#[test]
fn capture_without_amqp_reports_its_other_traffic() {
    let report = run_amqpscope(&["report", "--json", "--port", "1", CAPTURE]).into_json();
    assert_eq!(report["capture"]["other_traffic"], "47 TCP packets on port 5672, and `--port` left out 47 packets");
    let output = run_amqpscope(&["frames", "--port", "1", CAPTURE]);
    assert_eq!(output.assert_stderr_contains("no AMQP").assert_stderr_contains("47 TCP packets").into_stdout(), "");
}

#[test]
fn default_subcommand_without_a_terminal_is_report() {
    assert_eq!(run_amqpscope(&[CAPTURE]).into_stdout(), run_amqpscope(&["report", CAPTURE]).into_stdout());
}

#[test]
fn bodies_are_printed_only_with_the_bodies_option() {
    // Every body in the capture contains an address in this domain.
    let prints_body =
        |arguments: &[&str]| run_amqpscope(&[arguments, &[CAPTURE]].concat()).into_stdout().contains("@example.com");
    for subcommand in ["report", "frames", "messages"] {
        assert!(!prints_body(&[subcommand]), "{subcommand}");
        assert!(!prints_body(&[subcommand, "--json"]), "{subcommand} --json");
    }
    assert!(prints_body(&["frames", "--bodies"]));
    assert!(prints_body(&["messages", "--bodies"]));
}

#[test]
fn search_for_a_word_names_the_publisher_and_each_consumer() {
    let search = |word| run_amqpscope(&["messages", "-Y", word, "amqp091/retry-fanout.pcap"]);
    let line = search("customer-0@example.com").into_stdout();
    for step in ["published by mailer (connection 1)", "to mailer (connection 1)", "to crm (connection 2)"] {
        assert!(line.contains(step), "{line}");
    }
    assert_eq!(search("customer-9").assert_stderr_contains("selects none").into_stdout(), "");
    search("redeliverd").assert_error("did you mean `redelivered`");
}
