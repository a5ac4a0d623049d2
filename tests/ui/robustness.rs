//! Invariants of every screen, for every capture and at every terminal size.

use std::io::Cursor;

use amqpscope::base::text::is_unsafe_char;
use amqpscope::base::{Side, Timestamp};
use amqpscope::capture::{PacketBatch, PacketSource};
use amqpscope::filter::Filter;
use amqpscope::report::Report;
use amqpscope::tui::InputKind;
use amqpscope::wire::v091::MethodId;
use crossterm::event::{MouseButton, MouseEventKind};
use ratatui::layout::Size;
use ratatui::style::Color;
use serde_json::json;

use super::driver::{SELECTION_MARKER, SMALL_SCREEN, UiDriver, load_capture};
use crate::support::capture_builder::CaptureBuilder;
use crate::support::capture_builder::v091::{
    TICKET, encode_content, encode_handshake, encode_method, encode_short_string,
};
use crate::support::compress_gzip;
use crate::support::fixtures::{get_capture_path, list_all_captures};
use crate::support::json::as_array;
use crate::support::packet::open_reader;
use crate::support::rng::SeededRng;

const PASSWORD: &str = "correct-horse-battery";
/// The keys that visit every screen and pane, and use every jump between screens. They end on the Frames screen.
const ALL_SCREENS_KEYS: &str = "\n\n\n\x1bt\x1bcbm1j2G\n\x1bsh3n\n\x1b]G4+l\n5\t\t6G\n\n7G\t\tG\t";
/// The smallest terminal in which the UI draws its screens.
const MIN_SCREEN: Size = Size::new(44, 12);
/// A terminal that is tall enough for all fields of a login frame.
const TALL_SCREEN: Size = Size::new(120, 46);

/// Asserts the layout that all screens share: seven tabs, panels that fill the width, and the key hints.
#[track_caller]
fn assert_standard_layout(ui: &UiDriver) {
    let screen = ui.get_screen();
    let lines: Vec<_> = screen.lines().collect();
    // A narrow terminal abbreviates the tabs to three letters.
    for tab in ["1 Ove", "2 Con", "3 Tag", "4 Hea", "5 Que", "6 Mes", "7 Fra"] {
        assert!(lines[0].contains(tab), "the tab {tab:?} is missing:\n{screen}");
    }
    let last_column = ui.buffer.area.width - 1;
    let right_edge: String = (0..ui.buffer.area.height).map(|row| ui.buffer[(last_column, row)].symbol()).collect();
    assert_eq!(ui.buffer[(0, 1)].symbol(), "╭", "no panel starts below the tabs:\n{screen}");
    assert_eq!(ui.buffer[(last_column, 1)].symbol(), "╮", "the panels do not fill the width:\n{screen}");
    assert!(right_edge.contains('╯'), "the panels have no bottom border:\n{screen}");
    assert!(lines[lines.len() - 1].ends_with("? help  q quit"), "the key hints are missing:\n{screen}");
    assert!(!screen.contains(|character| character != '\n' && is_unsafe_char(character)), "{screen:?}");
}

#[test]
fn no_screen_of_any_fixture_contains_control_characters() {
    for path in list_all_captures() {
        // The harness shows this output only if the test fails.
        println!("{}", path.display());
        let mut ui = UiDriver::open_file(&path, SMALL_SCREEN);
        for key in ALL_SCREENS_KEYS.chars() {
            assert_standard_layout(ui.press_key(key));
        }
    }
}

/// Reads the fixture `name` with `corrupt_byte_count` random bytes overwritten, and gives one packet in 12 a random
/// timestamp.
fn read_corrupt_batch(name: &str, corrupt_byte_count: u64, rng: &mut SeededRng) -> PacketBatch {
    // The file header and the start of the first connection stay intact, so that there is something to display.
    const INTACT_PREFIX_LENGTH: usize = 1500;
    let mut file = std::fs::read(get_capture_path(name)).unwrap();
    for _ in 0..corrupt_byte_count {
        let offset = INTACT_PREFIX_LENGTH + rng.next_below(file.len() - INTACT_PREFIX_LENGTH);
        file[offset] = rng.next_u64() as u8;
    }
    let mut batch = PacketBatch::default();
    open_reader(Cursor::new(file)).fill_batch(&mut batch);
    for packet in &mut batch.packets {
        if rng.is_one_in(12) {
            // The shifts put the timestamp within centuries, hours or milliseconds of the epoch.
            packet.packet_ref.time = Timestamp::from_nanos(rng.next_u64() >> rng.choose(&[0, 20, 40]));
        }
    }
    batch
}

#[test]
fn corrupt_capture_is_displayed_as_the_report_describes_it() {
    let names =
        ["amqp091/double-ack", "amqp091/healthy-retry-queue", "amqp091/heartbeat-timeout", "amqp10/amqp10-healthy"];
    for (seed, name) in (0..48).zip(names.iter().cycle()) {
        println!("{name}, seed {seed}");
        let mut batch = read_corrupt_batch(name, seed % 5, &mut SeededRng::new(seed));
        // The seeds alternate between a pipe with a watermark, a pipe without one, and a file.
        batch.watermark = batch.packets.last().map(|packet| packet.packet_ref.time).filter(|_| seed % 3 == 0);
        let input_kind = if seed % 3 < 2 { InputKind::Pipe } else { InputKind::Files(1) };
        let mut ui = UiDriver::open_empty("corrupt", input_kind, Size::new(161, 30));
        ui.feed_batch(&batch).assert_contains(&format!("corrupt · {} packets", batch.packets.len()));
        let report = json!(Report::new(&ui.state.analysis, &ui.state.input_names, &Filter::default()));

        // The overview lists the report's findings in the report's order.
        for finding in as_array(&report["findings"]) {
            let [severity, rule] = ["severity", "rule"].map(|key| finding[key].as_str().unwrap());
            ui.assert_selected(&format!("{severity} {rule}")).press_key('j');
        }
        assert_eq!(ui.save_view()["findings"], report["findings"]);
        assert_eq!(ui.press_key('2').save_view()["connections"], report["connections"]);
        assert_eq!(ui.press_key('6').save_view()["rows"], report["capture"]["messages"]);

        for key in std::iter::once('1').chain(ALL_SCREENS_KEYS.chars()) {
            assert_standard_layout(ui.press_key(key));
        }
        // The Frames screen has a row for each frame, and more for gaps, framing errors and TCP events.
        let frame_count: u64 = report["frames"].as_object().unwrap().values().filter_map(|count| count.as_u64()).sum();
        let row_count = ui.save_view()["rows"].as_u64().unwrap();
        assert!(frame_count > 0 && row_count >= frame_count, "{row_count} rows for {frame_count} frames");
        ui.press_key('7').assert_contains(&format!("of {row_count} "));
    }
}

/// Returns terminal sizes on both sides of [`MIN_SCREEN`] and of the widths at which the layout changes.
fn list_terminal_sizes() -> Vec<Size> {
    let widths = [0, 1, 20, 43, 44, 45, 61, 129, 151, 400];
    let heights = [0, 1, 11, 12, 13, 19, 37];
    widths.into_iter().flat_map(|width| heights.map(|height| Size::new(width, height))).collect()
}

fn is_usable_size(size: Size) -> bool {
    size.width >= MIN_SCREEN.width && size.height >= MIN_SCREEN.height
}

#[test]
fn every_screen_is_drawn_at_every_terminal_size() {
    // Each screen's key, the title of its first panel, and a value from the capture.
    let screens = [
        ('1', "Findings: 1 error", "double-ack"),
        ('2', "Connections, by start", "orders-"),
        ('3', "Delivery tags of orders-worker", "acked"),
        ('4', "Heartbeats", "1 orders-worker"),
        ('5', "Queues", "▸✗ orders"),
        ('6', "Messages", "✓ acked"),
        ('7', "Frames", "1 of 54"),
    ];
    for size in list_terminal_sizes() {
        println!("{size}");
        let mut ui = UiDriver::open("amqp091/double-ack", size);
        for (key, title, value) in screens {
            ui.press_key(key);
            if is_usable_size(size) {
                assert_standard_layout(&ui);
                ui.assert_contains(title);
                // In a lower terminal, the details panel can take all rows of the list.
                if size.height >= 19 {
                    ui.assert_contains(value).assert_contains(&SELECTION_MARKER.to_string());
                }
            } else if size.width >= 20 && size.height >= 11 {
                ui.assert_contains("Too small").assert_contains("It needs 44").assert_not_contains(title);
            }
        }
        // A previous size leaves no trace, such as a scroll offset.
        let mut reference = UiDriver::open("amqp091/double-ack", SMALL_SCREEN);
        assert_eq!(ui.resize(SMALL_SCREEN).press_key('1').get_screen(), reference.press_key('1').get_screen());
    }
}

#[test]
fn arbitrary_keys_and_clicks_preserve_the_layout_at_every_terminal_size() {
    for size in list_terminal_sizes() {
        println!("{size}");
        let mut ui = UiDriver::open("amqp091/double-ack-odd-names", size);
        for (key, index) in ALL_SCREENS_KEYS.chars().chain("?j".chars()).zip(0_u16..) {
            ui.press_key(key);
            if index % 3 == 0 {
                let is_click = index % 2 == 0;
                let kind = if is_click { MouseEventKind::Down(MouseButton::Left) } else { MouseEventKind::ScrollDown };
                ui.send_mouse_event(kind, index * 7 % size.width.max(1), index * 5 % size.height.max(1));
            }
            if is_usable_size(size) {
                assert_standard_layout(&ui);
            }
        }
        // Esc closes the help. The prompt replaces the key hints, and must display wide and multi-byte characters.
        ui.press_keys("\x1b/größe 宽 == ");
        if is_usable_size(size) {
            ui.assert_contains("größe 宽 ==").assert_contains("✗");
        }
        ui.resize(SMALL_SCREEN).press_keys("\x1b1").assert_contains("delivery tag 1 was acked twice");
        assert_standard_layout(&ui);
    }
}

#[test]
fn credentials_are_redacted_in_the_field_and_hex_panes() {
    // A row of the hex pane can break the password anywhere, so the test searches for 5-byte chunks as text and as hex.
    let mut password_chunks = Vec::new();
    for chunk in PASSWORD.as_bytes()[2..].chunks_exact(5) {
        password_chunks.push(String::from_utf8_lossy(chunk).into_owned());
        password_chunks.push(chunk.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(" "));
    }
    for name in [
        "amqp091/double-ack",
        "amqp091/healthy-every-field",
        "amqp091/malformed-frame",
        "amqp10/amqp10-healthy-token",
        "clients/go-healthy-update-secret",
        "clients/py-amqp-auth-failed-amqplain",
        "clients/shovel-healthy-dynamic",
    ] {
        let mut ui = UiDriver::open(name, TALL_SCREEN);
        let view = ui.press_keys("7").save_view();
        assert!(!view.to_string().contains(PASSWORD), "{name}");
        let mut has_redacted_bytes = false;
        for _ in 0..view["rows"].as_u64().unwrap().min(60) {
            // The hex pane is checked at its start and at its end.
            for screen in [ui.get_screen(), ui.press_keys("\t\tG").get_screen()] {
                assert!(!password_chunks.iter().any(|chunk| screen.contains(chunk)), "{name}\n{screen}");
                has_redacted_bytes |= screen.contains("×× ××");
            }
            ui.press_keys("\tj");
        }
        assert!(has_redacted_bytes, "{name}");
    }
}

#[test]
fn compressed_credential_is_redacted_for_either_case_of_the_encoding() {
    const CONTENT_ENCODING_FLAG: [u8; 2] = [0x40, 0];
    const GZIP_MAGIC_HEX: &str = "1f 8b";
    let body = compress_gzip(format!(r#"{{"user":"app","password":"{PASSWORD}"}}"#).as_bytes());
    let route = [encode_short_string(b""), encode_short_string(b"jobs")].concat();
    for encoding in ["gzip", "GZIP"] {
        let publish = encode_method(1, MethodId::BasicPublish, &[TICKET, &route, &[0]]);
        let properties = [&CONTENT_ENCODING_FLAG[..], &encode_short_string(encoding.as_bytes())].concat();
        let mut builder = CaptureBuilder::default();
        let mut connection = builder.connect_with_handshake(&encode_handshake(b"worker", 0, 60));
        builder.send(&mut connection, Side::Client, &[publish, encode_content(1, &properties, &body)].concat());

        let mut ui = UiDriver::open_empty("synthetic", InputKind::Files(1), TALL_SCREEN);
        ui.feed_capture(builder.output);
        ui.press_keys("7G").assert_contains("[hidden]").assert_contains("are not shown");
        ui.assert_not_contains(GZIP_MAGIC_HEX);
    }
}

#[test]
fn login_frame_is_decoded_and_malformed_frame_has_no_hex_dump() {
    // The locale follows the SASL response in `connection.start-ok`.
    let mut ui = UiDriver::open("amqp091/double-ack", TALL_SCREEN);
    ui.press_keys("7jj\tG").assert_contains("[hidden]").assert_contains("\"en_US\"");

    let mut ui = UiDriver::open("amqp091/malformed-frame", TALL_SCREEN);
    ui.press_keys("\n\n").assert_contains("MALFORMED").assert_contains("are not shown").assert_not_contains(" 0000 ");
}

#[test]
fn screen_text_is_identical_without_color() {
    let path = get_capture_path("amqp091/double-ack");
    let mut colored = UiDriver::open_file(&path, SMALL_SCREEN);
    let mut monochrome = UiDriver::with_color_mode(load_capture(&path), SMALL_SCREEN, false);
    for key in ALL_SCREENS_KEYS.chars() {
        assert_eq!(monochrome.press_key(key).get_screen(), colored.press_key(key).get_screen());
        assert!(monochrome.buffer.content.iter().all(|cell| cell.fg == Color::Reset && cell.bg == Color::Reset));
        // A background color would suit either a light or a dark terminal theme, but not both.
        assert!(colored.buffer.content.iter().all(|cell| cell.bg == Color::Reset));
    }
}
