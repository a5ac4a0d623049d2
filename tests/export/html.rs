//! The HTML report of `report --html`.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use super::harness::{IpRecord, get_report, read_ip_records, run_on_capture, write_capture};
use crate::support::command::{SECRET, get_stdout, require_tool};
use crate::support::directory::TestDirectory;
use crate::support::fixtures::{get_capture_path, list_all_captures};
use crate::support::json::as_array;
use crate::support::packet::build_pcap;
use crate::support::script::Script;

fn render_html(capture: &Path) -> String {
    run_on_capture(&["report", "--html", "-"], capture)
}

#[test]
fn html_of_every_fixture_has_its_findings_and_no_secret_or_external_link() {
    let link_pattern = regex::Regex::new(r#"<[a-z]+ [^<>]*\b(?:href|src)="([^"]*)""#).unwrap();
    for capture in list_all_captures() {
        let name = capture.display();
        let html = render_html(&capture);
        for finding in as_array(&get_report(&capture)["findings"]) {
            assert!(html.contains(&format!("id=\"finding-{}\"", finding["id"])), "{name}");
        }
        for forbidden in [SECRET, "<script", "<img", "url(", "@import", "NaN", "\u{1b}", "\u{202e}"] {
            assert!(!html.contains(forbidden), "the HTML of {name} contains {forbidden:?}");
        }
        for link in link_pattern.captures_iter(&html) {
            let target = &link[1];
            let is_internal = target.strip_prefix('#').is_some_and(|id| html.contains(&format!("id=\"{id}\"")));
            assert!(is_internal || target == "data:,", "the HTML of {name} links to {target}");
        }
    }
}

#[test]
fn activity_chart_marks_missed_heartbeats_and_topology_lists_every_queue() {
    const OVERDUE_MARK: &str = "class=\"pulse overdue\"";
    const HEARTBEAT_MARK: &str = "class=\"pulse beat\"";
    assert!(render_html(&get_capture_path("amqp091/heartbeat-timeout")).contains(OVERDUE_MARK));
    let idle_html = render_html(&get_capture_path("amqp091/healthy-idle"));
    assert!(idle_html.contains(HEARTBEAT_MARK));
    assert!(!idle_html.contains(OVERDUE_MARK));

    let capture = get_capture_path("amqp091/healthy-retry-queue");
    let html = render_html(&capture);
    let (_, after_label) = html.split_once("aria-label=\"Topology\"").unwrap();
    let (topology_svg, _) = after_label.split_once("</svg>").unwrap();
    for queue in as_array(&get_report(&capture)["queues"]) {
        assert!(topology_svg.contains(&format!("<title>{}\n", queue["name"].as_str().unwrap())));
    }
}

#[test]
fn html_size_is_bounded_with_1500_faulty_clients() {
    /// The TCP source and destination ports, after an IPv4 header without options.
    const PORT_BYTES: std::ops::Range<usize> = 20..24;
    let template = read_ip_records("amqp091/double-ack");
    let name_pattern = regex::bytes::Regex::new("orders").unwrap();
    let mut records = Vec::new();
    for client_index in 0..1500_u16 {
        // The index is written in base 4 as six letters, because amqpscope normalizes digits in a name.
        let name: Vec<_> = (0..6).map(|digit| b'g' + (client_index >> (2 * digit) & 3) as u8).collect();
        for record in &template {
            let mut bytes = name_pattern.replace_all(&record.bytes, &name[..]).into_owned();
            let client_port = bytes[PORT_BYTES].chunks_mut(2).find(|port| **port != 5672_u16.to_be_bytes()).unwrap();
            client_port.copy_from_slice(&(40_000 + client_index).to_be_bytes());
            records.push(IpRecord { time: record.time + Duration::from_secs(client_index.into()), bytes });
        }
    }
    let html = render_html(write_capture(records, None).path());
    for expected in ["1,000 errors", "more findings", "more queues"] {
        assert!(html.contains(expected), "the HTML does not contain {expected:?}");
    }
    assert!(html.len() < 1_000_000, "the HTML has {} bytes", html.len());
}

#[test]
fn chromium_parses_markup_in_names_as_text() {
    let Some(mut chromium) = require_tool("chromium") else { return };
    let directory = TestDirectory::new();
    let path = directory.get_path("report.html");
    run_on_capture(&["report", "--html", path.to_str().unwrap()], &get_capture_path("amqp091/double-ack-odd-names"));

    chromium.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--dump-dom"]);
    chromium.args(["--disable-background-networking", "--disable-component-update", "--disable-sync"]);
    #[cfg(unix)]
    chromium.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
    chromium.arg(format!("--user-data-dir={}", directory.get_path("profile").display()));
    let document = get_stdout(chromium.arg(format!("file://{}", path.display())));

    assert!(document.contains("&lt;img src=x onerror=alert(1)&gt;"));
    assert!(!document.contains("<img"));
    // The page has three time series charts, the topology graph and the activity chart.
    assert_eq!(document.matches("</svg>").count(), 5);
    assert_eq!(document.matches("class=\"step\"").count(), 5);
}

#[test]
fn similar_names_get_distinct_labels_and_charts_precede_many_findings() {
    let mut script = Script::start_midstream();
    let mut queue_count = 0;
    for region in ["eu-west", "us-east"] {
        for event in ["created", "cancelled", "created.with-a-suffix-of-some-length.1"] {
            let queue = format!("com.example.production.orders.{region}.events.{event}");
            script.connect(&queue, 60).open_channel(1).consume(1, &queue).deliver_all(1, [1]).ack(1, 1).ack(1, 1);
            queue_count += 1;
        }
    }
    let directory = TestDirectory::new();
    directory.write_file("names.pcap", build_pcap(&script.packets));
    let html = render_html(&directory.get_path("names.pcap"));
    let label_pattern = regex::Regex::new(r#"<text class="strong"[^>]*>(com[^<]*)<"#).unwrap();
    let labels: BTreeSet<_> = label_pattern.captures_iter(&html).map(|label| label[1].to_string()).collect();
    assert_eq!(labels.len(), queue_count, "{labels:?}");
    assert!(html.find("id=\"traffic\"").unwrap() < html.find("id=\"finding-1\"").unwrap());
}
