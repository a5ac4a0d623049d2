//! Queries on amqpscope's JSON output.

use serde_json::Value as Json;

#[track_caller]
pub fn as_array(json: &Json) -> &[Json] {
    json.as_array().unwrap_or_else(|| panic!("expected an array, found {json}"))
}

/// Returns the value of `key` in each of `objects`.
pub fn collect_field<'a>(objects: impl IntoIterator<Item = &'a Json>, key: &str) -> Vec<Json> {
    objects.into_iter().map(|object| object[key].clone()).collect()
}

/// Returns whether the JSON string `text` contains `substring`.
pub fn contains_text(text: &Json, substring: &str) -> bool {
    text.as_str().unwrap().contains(substring)
}

/// Returns the rule id of each finding in `report`.
pub fn get_rules(report: &Json) -> Vec<&str> {
    as_array(&report["findings"]).iter().map(|finding| finding["rule"].as_str().unwrap()).collect()
}

/// Returns the rule id of each alarm in `report`. An alarm is a finding of severity `warning` or `error`.
pub fn get_alarm_rules(report: &Json) -> Vec<&str> {
    let alarms = as_array(&report["findings"]).iter().filter(|finding| finding["severity"] != "note");
    alarms.map(|finding| finding["rule"].as_str().unwrap()).collect()
}
