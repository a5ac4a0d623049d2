//! Concurrent applications against a real broker: their snapshots are deterministic, and `diff` detects regressions.

use crate::support::broker::TestBroker;
use crate::support::command::{is_successful, skip_test};
use crate::support::directory::TestDirectory;

fn get_program_path(file_name: &str) -> String {
    format!("{}/tests/check/programs/{file_name}", env!("CARGO_MANIFEST_DIR"))
}

/// Asserts that three runs of `program` have identical snapshots. The environment variable `RUNS` changes the count.
/// Each of `regressions` is an argument that changes the program's behavior, and the message that `diff` must print.
fn assert_stable_and_detects_regressions(broker: &TestBroker, program: &str, regressions: &[(&str, &str)]) {
    let directory = TestDirectory::new();
    let program = get_program_path(program);
    let take_snapshot = |file_name| {
        directory.run_live(broker, &["snapshot", "-o", file_name, "--", "python3", &program]).assert_exit_code(0);
        directory.read_file(file_name)
    };
    let baseline = take_snapshot("baseline.json");
    let run_count = std::env::var("RUNS").map_or(3, |runs| runs.parse().unwrap());
    for _ in 1..run_count {
        let repeated = take_snapshot("repeated.json");
        directory.run_amqpscope(&["diff", "baseline.json", "repeated.json"]).assert_exit_code(0);
        assert_eq!(repeated, baseline);
    }
    for (regression, expected_message) in regressions {
        let output = directory.run_live(broker, &["diff", "baseline.json", "--", "python3", &program, regression]);
        output.assert_exit_code(1).assert_stdout_contains(expected_message);
    }
}

#[test]
fn pika_suite_is_stable_and_regressions_are_detected() {
    let Some(broker) = TestBroker::acquire() else { return };
    let regressions = [
        ("no-confirms", "warning: api-* no longer confirms its publishes to shop"),
        ("transient", "warning: delivery mode from api-* to shop: persistent -> transient"),
        ("content-type", "warning: content type from api-* to shop: application/json -> text/plain"),
        ("lost-header", "warning: api-* no longer sends the header traceparent to shop"),
        ("large-prefetch", "warning: prefetch on shop.orders: 5 -> 500"),
        ("auto-ack", "warning: ack mode on shop.orders: manual -> automatic"),
        ("drops-failures", "warning: worker-* now rejects messages from shop.orders"),
        ("double-ack", "error: pricing has a new finding, double-ack"),
        ("no-heartbeat", "warning: heartbeat of worker-*: 30 s -> off"),
        ("short-ttl", "warning: x-message-ttl of queue shop.orders: 600000 -> 5000"),
        ("lost-binding", "warning: queue shop.orders is no longer bound to shop by refund.#"),
    ];
    assert_stable_and_detects_regressions(&broker, "shop.py", &regressions);
}

#[test]
fn proxy_on_a_random_port_does_not_change_the_snapshot() {
    let Some(broker) = TestBroker::acquire() else { return };
    let directory = TestDirectory::new();
    let [proxy, shop] = ["proxy.py", "shop.py"].map(get_program_path);
    directory.run_live(&broker, &["snapshot", "-o", "direct.json", "--", "python3", &shop]).assert_exit_code(0);
    let output = directory.run_live(&broker, &["diff", "direct.json", "--", "python3", &proxy, "python3", &shop]);
    output.assert_exit_code(0);
}

#[test]
fn celery_suite_is_stable_and_regressions_are_detected() {
    let Some(broker) = TestBroker::acquire() else { return };
    if !is_successful(&["python3", "-c", "import celery"]) {
        skip_test("Python with Celery");
        return;
    }
    let regressions = [
        ("no-confirms", "no longer confirms its publishes to queue mail"),
        ("large-prefetch", "prefetch on mail: 4 -> 100"),
        ("drops-failures", "now rejects messages from mail"),
    ];
    assert_stable_and_detects_regressions(&broker, "tasks.py", &regressions);
}
