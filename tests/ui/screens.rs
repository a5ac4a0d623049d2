//! A snapshot of every screen at two sizes. `INSTA_UPDATE=always tests/run ui::screens` rewrites the snapshots.

use ratatui::layout::Size;

use super::driver::{LARGE_SCREEN, SMALL_SCREEN, UiDriver};

/// Presses `keys` in the UI that `open_ui` returns, and compares the screen with `snapshots/NAME-WIDTHxHEIGHT.snap`.
fn assert_snapshots(name: &str, open_ui: impl Fn(Size) -> UiDriver, keys: &str) {
    for size in [SMALL_SCREEN, LARGE_SCREEN] {
        let screen = open_ui(size).press_keys(keys).get_screen();
        insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!(format!("{name}-{}x{}", size.width, size.height), screen);
        });
    }
}

/// Defines one test for each `name: fixture, keys;`.
macro_rules! snapshot_tests {
    ($($name:ident: $fixture:literal, $keys:literal;)*) => {$(
        #[test]
        fn $name() {
            assert_snapshots(stringify!($name), |size| UiDriver::open($fixture, size), $keys);
        }
    )*};
}

snapshot_tests! {
    overview: "amqp091/double-ack", "";
    overview_healthy: "amqp091/healthy-work-queue", "";
    overview_incident: "clients/node-restarts", "";
    finding: "amqp091/heartbeat-gap", "\n";
    connections: "amqp091/prefetch-stall", "2G";
    tags_double_ack: "amqp091/double-ack-after-multiple", "3";
    tags_requeued: "amqp091/requeue-loop", "3";
    tags_stuck: "amqp091/stuck-delivery", "3";
    tags_confirms: "amqp091/publish-nacked", "3";
    heartbeats: "amqp091/heartbeat-timeout", "4";
    queues: "amqp091/retry-fanout", "5";
    messages: "amqp091/healthy-retry-queue", "6";
    frames: "amqp091/double-ack", "\n\n";
    frames_amqp10: "amqp10/amqp10-release-loop", "\n\n";
    escaped_names: "amqp091/double-ack-odd-names", "2";
    filter_error: "amqp091/double-ack", "7/methd == basic.ack";
    help: "amqp091/double-ack", "7?";
}

#[test]
fn waiting() {
    assert_snapshots("waiting", UiDriver::open_live, "");
}
