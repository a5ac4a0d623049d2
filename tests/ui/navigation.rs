//! Navigation with keys and the mouse: from a finding to its packets, between screens, and back.

use crossterm::event::MouseEventKind;
use ratatui::layout::Rect;
use ratatui::style::Modifier;

use super::driver::{LARGE_SCREEN, SMALL_SCREEN, UiDriver};

#[test]
fn enter_navigates_to_the_second_ack_and_esc_navigates_back() {
    let mut ui = UiDriver::open("amqp091/double-ack", SMALL_SCREEN);
    let overview_screen = ui.get_screen();
    let frames_screen = ui.press_keys("\n\n").assert_selected("38 basic.ack delivery_tag=3").get_screen();
    ui.press_keys("\n").assert_contains("Trace of #3").assert_contains("\"order\": 2");
    assert_eq!(ui.press_keys("\x1b").get_screen(), frames_screen);
    ui.press_keys("t").assert_selected("3 acked twice,").press_keys("\x1b");
    ui.press_keys("c").assert_selected("ch 1 orders 406").press_keys("\x1b");
    assert_eq!(ui.press_keys("\x1b\x1b").get_screen(), overview_screen);
}

#[test]
fn evidence_selects_its_frame_in_a_multi_frame_packet() {
    let mut ui = UiDriver::open("amqp091/double-ack", LARGE_SCREEN);
    ui.press_keys("\ng\n").assert_selected("33 basic.deliver delivery_tag=3");
    ui.press_keys("j\n").assert_contains("Trace of #3");
}

#[test]
fn tcp_reset_has_a_row_and_a_pure_ack_has_a_status_message() {
    let mut ui = UiDriver::open("amqp091/heartbeat-timeout", LARGE_SCREEN);
    ui.press_keys("\n\n").assert_selected("42 TCP RST");
    ui.press_keys("\x1bk\n").assert_contains("packet 41 completes no frame");
}

#[test]
fn heartbeat_gap_navigates_to_the_preceding_frame() {
    let mut ui = UiDriver::open("amqp091/heartbeat-gap", SMALL_SCREEN);
    let unzoomed_screen = ui.press_keys("b").assert_contains("gap 7 s").get_screen();
    assert_ne!(ui.press_keys("+").get_screen(), unzoomed_screen);
    assert_eq!(ui.press_keys("-").get_screen(), unzoomed_screen);
    ui.press_keys("\n").assert_selected("28 basic.consume");
}

#[test]
fn tag_span_navigates_to_its_packets_and_its_message() {
    let mut ui = UiDriver::open("amqp091/requeue-loop", LARGE_SCREEN);
    ui.press_keys("3n").assert_selected("2 requeued").press_keys("\n").assert_selected("32 basic.nack delivery_tag=2");
    ui.press_keys("\x1bh\n").assert_selected("31 basic.deliver delivery_tag=2");
    ui.press_keys("\x1bm").assert_contains("Trace of #1").assert_contains("redelivered from emails");
    ui.press_keys("3]").assert_contains("Confirms of mailer");
    ui.press_keys("\n").assert_selected("← basic.ack delivery_tag=1");
}

#[test]
fn stuck_delivery_navigates_to_its_tag_span() {
    UiDriver::open("amqp091/stuck-delivery", SMALL_SCREEN).press_keys("t").assert_selected("2 abandoned");
}

#[test]
fn jump_without_a_target_shows_a_status_message() {
    UiDriver::open("amqp091/double-ack", SMALL_SCREEN)
        .press_keys("7m")
        .assert_contains("this is about no message")
        .assert_contains("Bytes");
}

#[test]
fn field_and_byte_selections_are_synchronized() {
    let mut ui = UiDriver::open("amqp091/double-ack", SMALL_SCREEN);
    ui.press_keys("\n\n").assert_selected("delivery_tag 3");
    let hex_digits_area = Rect::new(45, 13, 24, 11);
    let cells = hex_digits_area.positions().map(|position| &ui.buffer[position]);
    let highlighted_cells = cells.filter(|cell| cell.modifier.contains(Modifier::REVERSED));
    assert_eq!(highlighted_cells.map(|cell| cell.symbol().trim()).collect::<String>(), "0000000000000003");

    ui.press_keys("\t\tgl").assert_selected("channel 1").click_text(" ce").press_keys("G").assert_selected("end 0xce");
}

#[test]
fn mouse_switches_screens_selects_opens_and_scrolls() {
    let mut ui = UiDriver::open("amqp091/double-ack", SMALL_SCREEN);
    ui.click_text("Frames").click_text("connection.tune-ok").assert_selected("connection.tune-ok");
    ui.send_mouse_event(MouseEventKind::ScrollUp, 20, 5).assert_selected("connection.start");
    ui.click_text("connection.start ").assert_contains("Connections, by start");
}

#[test]
fn connections_can_be_sorted_and_collapsed() {
    let mut ui = UiDriver::open("amqp091/retry-fanout", LARGE_SCREEN);
    ui.press_keys("2").assert_selected("mailer");
    ui.press_keys("s").assert_contains("by name").assert_selected("crm");
    ui.press_keys("S").assert_selected("mailer").assert_contains("ch 2 signups.mail");
    ui.press_keys("h").assert_not_contains("ch 2 signups.mail");
    ui.press_keys("l").assert_contains("ch 2 signups.mail");
}

#[test]
fn saved_view_contains_the_rows_and_no_message_body() {
    let mut ui = UiDriver::open("amqp091/double-ack", SMALL_SCREEN);
    let cases = [
        ("1", "/findings/0/rule", "double-ack"),
        ("\n", "/finding/evidence/0/what", "basic.deliver"),
        ("2", "/connections/0/name", "orders-worker"),
        ("3", "/lanes/2/steps/2/step", "acked"),
        ("4", "/connections/0/client", "orders-worker"),
        ("5", "/queues/0/name", "orders"),
        ("6", "/messages/2/routing_key", "orders"),
        ("7", "/frames/1/method", "connection.start"),
    ];
    for (key, pointer, expected) in cases {
        let view = ui.press_keys(key).save_view();
        assert_eq!(view.pointer(pointer), Some(&expected.into()), "{view:#}");
        // Every body in the capture contains an address in this domain.
        assert!(!view.to_string().contains("example.com"));
    }
}

#[test]
fn enter_lists_the_findings_of_an_incident_and_tab_selects_its_clients() {
    let mut ui = UiDriver::open("clients/node-restarts", LARGE_SCREEN);
    ui.assert_selected("error incident 1").assert_not_contains("connection-error");
    ui.press_keys("\t\t\nj")
        .assert_selected("error connection-error")
        .press_keys("\n")
        .assert_contains("connection.close");
    ui.press_keys("\x1bk\n").assert_not_contains("connection-error");
    ui.press_keys("\tj").assert_contains("2 of 4");
}
