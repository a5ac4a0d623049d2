//! The JSON Schemas of `amqpscope schema`, validated against real output.

use serde_json::{Value as Json, json};

use super::SUITE;
use crate::support::command::SECRET;
use crate::support::directory::TestDirectory;
use crate::support::fixtures::list_captures;

/// Healthy and faulty runs of both protocols, which cover escaped names, every field type and every body format.
const CAPTURES: [&str; 9] = [
    "amqp091/double-ack-odd-names.pcap",
    "amqp091/healthy-every-field.pcap",
    "amqp091/healthy-retry-queue.pcap",
    "amqp091/healthy-rpc.pcap",
    "amqp091/malformed-frame.pcap",
    "amqp10/amqp10-healthy-management.pcap",
    "amqp10/amqp10-healthy.pcap",
    "clients/aio-pika-healthy-body-formats.pcap",
    "clients/celery-healthy-tasks.pcap",
];

#[test]
fn schemas_accept_every_output_and_reject_a_wrong_type() {
    let directory =
        TestDirectory::with_config("budget = [{ measure = 'ack_time', p99 = 1 }, { measure = 'nacked', max = 0 }]");
    // Each schema's name, the arguments that produce its output, and a key that is not a boolean.
    let cases: [(&str, &[&str], &str); 7] = [
        ("report", &["report", "--json"], "findings"),
        ("follow", &["report", "--follow", "--json"], "event"),
        ("frames", &["frames", "--json", "--bodies"], "packet"),
        ("messages", &["messages", "--json", "--bodies"], "steps"),
        ("check", &["check", "--json"], "verdict"),
        ("snapshot", &["snapshot", "--counts"], "clients"),
        ("diff", &["diff", "--json", SUITE], "changes"),
    ];
    let all_schemas = directory.run_amqpscope(&["schema"]).into_json();
    // The schema of `broker-state` is validated in `broker_state::api`.
    assert_eq!(all_schemas.as_object().unwrap().len(), cases.len() + 1);

    for (schema_name, arguments, key) in cases {
        let schema = directory.run_amqpscope(&["schema", schema_name]).into_json();
        assert_eq!(schema, all_schemas[schema_name]);
        let validator = jsonschema::validator_for(&schema).unwrap();

        let run_on_capture = |capture| directory.run_amqpscope(&[arguments, &[capture]].concat()).stdout;
        let stdout = CAPTURES.map(run_on_capture).concat();
        let values: Vec<Json> = serde_json::Deserializer::from_str(&stdout).into_iter().map(Result::unwrap).collect();
        for value in &values {
            if let Err(error) = validator.validate(value) {
                panic!("{schema_name} at {}: {error}", error.instance_path());
            }
        }

        let mut invalid_value = values[0].clone();
        invalid_value[key] = json!(false);
        assert!(!validator.is_valid(&invalid_value), "{schema_name} accepts a boolean `{key}`");
    }
}

#[test]
fn snapshot_of_every_fixture_is_valid_round_trips_and_has_no_secrets() {
    let directory = TestDirectory::new();
    let validator = jsonschema::validator_for(&directory.run_amqpscope(&["schema", "snapshot"]).into_json()).unwrap();
    let mut snapshot_count = 0;
    for path in ["amqp091", "amqp10", "clients", "network"].into_iter().flat_map(list_captures) {
        let capture = path.to_str().unwrap();
        let output = directory.run_amqpscope(&["snapshot", "--allow-incomplete", capture]);
        if output.stderr.contains("no AMQP was decoded") {
            continue;
        }
        assert!(validator.is_valid(&output.parse_json()), "{capture}");
        for forbidden in [SECRET, "127.0.0.1"] {
            assert!(!output.stdout.contains(forbidden), "the snapshot of {capture} contains {forbidden}");
        }
        directory.write_file("amqp.json", output.stdout);
        directory.run_amqpscope(&["diff", "--allow-incomplete", "amqp.json", capture]).assert_exit_code(0);
        snapshot_count += 1;
    }
    assert!(snapshot_count > 100);
}
