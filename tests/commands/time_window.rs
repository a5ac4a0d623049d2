//! `--since` and `--until` on every command.

use serde_json::{Value as Json, json};

use crate::support::command::{run_amqpscope, run_amqpscope_with_stdin};
use crate::support::directory::TestDirectory;
use crate::support::json::{collect_field, get_alarm_rules};
use crate::support::packet::build_pcap;
use crate::support::script::{Message, Script};

/// Writes `run.pcap`. The connection `early` double-acks at once and ends. `worker` subscribes at the start, takes 3 s
/// for each of two deliveries, acks three more at once from 20 s on, and double-acks at 30 s.
fn write_capture() -> TestDirectory {
    let mut script = Script::start_midstream();
    script.connect("early", 0).open_channel(1).set_prefetch(1, 10).consume(1, "other");
    script
        .deliver_all(1, [1])
        .ack(1, 1)
        .ack(1, 1)
        .close_with_unknown_tag(1, 1)
        .send_reset(amqpscope::base::Side::Client);
    script.connect("worker", 0).open_channel(1).set_prefetch(1, 10).consume(1, "jobs");
    for tag in 1..=2 {
        script.deliver_all(1, [tag]).advance_time(3.0).ack(1, tag);
    }
    script.advance_time(14.0);
    for tag in 3..=5 {
        script.deliver(1, tag, Message::with_id(&format!("order-{tag}"))).ack(1, tag);
    }
    script.advance_time(10.0).ack(1, 5).close_with_unknown_tag(1, 5);
    let directory = TestDirectory::new();
    directory.write_file("run.pcap", build_pcap(&script.packets));
    directory
}

fn get_report(directory: &TestDirectory, arguments: &[&str]) -> Json {
    directory.run_amqpscope(&[&["report", "--json"], arguments].concat()).into_json()
}

fn find_queue<'a>(report: &'a Json, name: &str) -> &'a Json {
    report["queues"].as_array().unwrap().iter().find(|queue| queue["name"] == name).unwrap()
}

#[test]
fn report_covers_the_window_and_keeps_the_earlier_setup() {
    let directory = write_capture();
    let report = get_report(&directory, &["--since", "10s", "run.pcap"]);
    assert_eq!(get_alarm_rules(&report), ["double-ack"]);
    assert_eq!([&report["findings"][0]["client"], &report["findings"][0]["queue"]], ["worker", "jobs"]);
    assert_eq!(collect_field(report["connections"].as_array().unwrap(), "name"), ["worker"]);
    assert_eq!([&report["capture"]["messages"], &report["methods"]["basic.deliver"]], [3, 3]);
    let queue = find_queue(&report, "jobs");
    assert_eq!([&queue["deliveries"]["messages"], &queue["deliveries"]["ack_time"]["count"]], [3, 3]);
    assert!(queue["deliveries"]["ack_time"]["max"].as_f64().unwrap() < 1.0);
    assert_eq!(queue["consumers"][0]["prefetch"], 10);

    let report = get_report(&directory, &["--since", "10s", "--until", "25s", "run.pcap"]);
    assert_eq!(get_alarm_rules(&report), [""; 0]);
    assert_eq!(get_report(&directory, &["--until", "10s", "run.pcap"])["findings"][0]["client"], "early");
}

#[test]
fn all_forms_of_a_time_select_the_same_frames() {
    const CAPTURE: &str = "amqp091/double-ack.pcap";
    let list_packets = |options: &[&str]| {
        let frames = run_amqpscope(&[&["frames", "--json", CAPTURE], options].concat()).into_json_lines();
        collect_field(&frames, "packet")
    };
    // Packet 38 follows a silence of 51 ms.
    let frames = run_amqpscope(&["frames", "--json", "-Y", "packet >= 38", CAPTURE]).into_json_lines();
    let time = frames[0]["time"].as_str().unwrap();
    let in_other_zone = time.parse::<jiff::Timestamp>().unwrap().display_with_offset(jiff::tz::offset(2)).to_string();
    let (date, time_of_day) = time.trim_end_matches('Z').split_once('T').unwrap();
    for since in ["40ms", "+0.04", "-20ms", time, &in_other_zone, time_of_day, &format!("{date} {time_of_day}")] {
        assert_eq!(list_packets(&["--since", since]), collect_field(&frames, "packet"), "{since}");
    }
    assert_eq!(list_packets(&["--since", time, "--until", time]), [json!(38)]);
}

#[test]
fn messages_check_snapshot_and_diff_use_the_window() {
    let directory = write_capture();
    let run = |arguments: &[&str]| directory.run_amqpscope(&[arguments, &["run.pcap"]].concat());
    assert_eq!(run(&["messages", "--since", "10s"]).into_stdout().lines().count(), 3);
    let followed = run(&["report", "--follow", "--since", "10s"]).into_stdout();
    assert!(followed.contains("tag 5 was acked twice") && !followed.contains("early"), "{followed}");

    directory.write_file("amqpscope.toml", "[[budget]]\nmeasure = \"ack_time\"\nmax = \"1s\"\n");
    run(&["check", "--since", "10s", "--until", "25s"]).assert_exit_code(0);
    run(&["check", "--since", "2s", "--until", "25s"]).assert_exit_code(1);
    // The window has no frame.
    run(&["check", "--since", "10s", "--until", "11s"]).assert_exit_code(2);

    run(&["snapshot", "--since", "10s", "--until", "25s", "-o", "window.json"]).assert_exit_code(0);
    assert!(!directory.read_file("window.json").contains("double-ack"));
    run(&["diff", "--since", "10s", "--until", "25s", "window.json"]).assert_exit_code(0);
    run(&["diff", "--since", "10s", "window.json"]).assert_exit_code(1).assert_stdout_contains("double-ack");
}

#[test]
fn extract_has_the_window_and_the_setup_but_no_earlier_message() {
    let directory = write_capture();
    directory
        .run_amqpscope(&["extract", "--all", "--since", "10s", "-o", "out.pcapng", "run.pcap"])
        .assert_exit_code(0);
    let report = get_report(&directory, &["out.pcapng"]);
    assert_eq!(get_alarm_rules(&report), ["double-ack"]);
    assert_eq!([&report["findings"][0]["client"], &report["findings"][0]["queue"]], ["worker", "jobs"]);
    assert_eq!([&report["methods"]["basic.deliver"], &report["capture"]["connections"]], [3, 1]);
}

#[test]
fn window_outside_the_capture_and_invalid_times_are_errors() {
    let directory = write_capture();
    let run = |options: &[&str]| directory.run_amqpscope(&[&["check", "run.pcap"], options].concat());
    run(&["--since", "1h"]).assert_error("which was read from");
    run(&["--since", "20s", "--until", "10s"]).assert_error("later than `--until`");
    run(&["--until", "1999-01-01"]).assert_error("no packet before `--until`");
    run(&["--since", "yesterday"]).assert_error("17:04:11");
    run_amqpscope_with_stdin(&["report", "--since", "-5m", "-"], b"").assert_error("requires capture files");
}
