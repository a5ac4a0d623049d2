//! The connection list with more connections than one refresh step updates.

use std::time::Duration;

use amqpscope::base::Side::Client;
use amqpscope::capture::TcpFlags;
use amqpscope::filter::Filter;
use amqpscope::report::Report;
use amqpscope::tui::InputKind;
use serde_json::json;

use super::driver::{SMALL_SCREEN, UiDriver};
use crate::support::capture_builder::CaptureBuilder;
use crate::support::capture_builder::v091::encode_handshake;

const CONNECTIONS_PER_ROUND: u64 = 2500;

#[test]
fn incremental_refresh_lists_the_same_connections_as_the_report() {
    let mut ui = UiDriver::open_empty("standard input", InputKind::Pipe, SMALL_SCREEN);
    let mut builder = CaptureBuilder::default();
    let file_header = builder.output.clone();
    let handshake = encode_handshake(b"worker", 0, 60);
    // The second round evicts the closed connections of the first from the model.
    for _ in 0..2 {
        for _ in 0..CONNECTIONS_PER_ROUND {
            let mut connection = builder.connect_with_handshake(&handshake);
            builder.send_flags(&mut connection, Client, TcpFlags::RST);
            builder.time += Duration::from_secs(1);
        }
        ui.feed_capture(std::mem::replace(&mut builder.output, file_header.clone()));
        assert!(ui.app.is_refreshing(), "the refresh must need more than one step");

        let view = ui.press_keys("2").save_view();
        let report = Report::new(&ui.state.analysis, &ui.state.input_names, &Filter::default());
        assert!(view["connections"] == json!(report.connections), "the UI and the report list different connections");
        assert_eq!(view["folded"], json!(report.aggregated_clients));
    }
    assert!(ui.save_view()["connections"][0]["id"].as_u64().unwrap() > CONNECTIONS_PER_ROUND);
}
