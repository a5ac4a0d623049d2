//! The UI while packets are still arriving, on simulated time.

use std::fs::File;
use std::ops::RangeInclusive;
use std::time::Duration;

use amqpscope::capture::PacketBatch;
use amqpscope::tui::{AppRequest, InputKind};
use tempfile::NamedTempFile;

use super::driver::{LARGE_SCREEN, SMALL_SCREEN, UiDriver, load_capture, read_batch};
use crate::support::packet::build_pcap;
use crate::support::script::{Message, Script};

const DOUBLE_ACK: &str = "amqp091/double-ack";
const REQUEUE_LOOP: &str = "amqp091/requeue-loop";
/// A fixture that was captured on `any`, so its link type is not Ethernet.
const LINUX_COOKED_CAPTURE: &str = "network/nat-double-ack";

/// Reads the packets with `packet_numbers` from the fixture `name`. The watermark is the time of the last one.
fn read_packet_range(name: &str, packet_numbers: RangeInclusive<u64>) -> PacketBatch {
    let mut batch = read_batch(name);
    batch.packets.retain(|packet| packet_numbers.contains(&packet.packet_ref.packet_id.get_number()));
    batch.watermark = Some(batch.packets.last().unwrap().packet_ref.time);
    batch
}

/// Saves the packets that `ui` retains to a temporary file.
fn save_recent_packets(ui: &mut UiDriver) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    ui.state.save_recent_packets(file.as_file_mut()).unwrap();
    file
}

#[test]
fn heartbeat_gap_is_updated_on_each_tick() {
    let mut ui = UiDriver::open_live(SMALL_SCREEN);
    let batch = read_packet_range("amqp091/heartbeat-gap", 1..=30);
    ui.feed_batch(&batch).press_keys("4");
    let build_tick = |idle_seconds| {
        let mut tick = PacketBatch::default();
        tick.watermark = Some(batch.watermark.unwrap() + Duration::from_secs(idle_seconds));
        tick
    };
    ui.feed_batch(&build_tick(3)).assert_contains("T = 4 s").assert_not_contains("silent 3");
    ui.feed_batch(&build_tick(5)).assert_contains("silent 5 s").assert_contains("T▒").assert_not_contains("2T▓");
    ui.feed_batch(&build_tick(9)).assert_contains("silent 9 s").assert_contains("2T▓");
}

#[test]
fn list_follows_until_the_cursor_moves_and_pause_freezes_the_view() {
    let mut ui = UiDriver::open_live(SMALL_SCREEN);
    ui.feed_batch(&read_packet_range(REQUEUE_LOOP, 1..=40));
    ui.press_keys("7").assert_contains("following").assert_selected("40 basic.nack");

    let paused_screen = ui.press_keys("p").get_screen();
    assert_eq!(ui.feed_batch(&read_packet_range(REQUEUE_LOOP, 41..=50)).get_screen(), paused_screen);
    ui.press_keys("p").assert_selected("50 basic.nack");

    ui.press_keys("k").assert_not_contains("following");
    ui.feed_batch(&read_packet_range(REQUEUE_LOOP, 51..=60)).assert_selected("49 body");
    ui.press_keys("f").assert_selected("60 basic.nack");
}

#[test]
fn pause_freezes_a_screen_that_was_never_drawn() {
    let mut reference = UiDriver::open_live(SMALL_SCREEN);
    let view_before_pause = reference.feed_batch(&read_packet_range(REQUEUE_LOOP, 1..=40)).press_keys("5").save_view();

    let mut ui = UiDriver::open_live(SMALL_SCREEN);
    ui.feed_batch(&read_packet_range(REQUEUE_LOOP, 1..=40)).press_keys("p");
    ui.feed_batch(&read_packet_range(REQUEUE_LOOP, 41..=60));
    assert_eq!(ui.press_keys("5").save_view(), view_before_pause);
    assert_ne!(ui.press_keys("p").save_view(), view_before_pause);
}

#[test]
fn filter_is_reevaluated_when_a_message_trace_changes() {
    let mut ui = UiDriver::open_live(SMALL_SCREEN);
    ui.feed_batch(&read_packet_range(DOUBLE_ACK, 1..=33)).press_keys("6/fate == open\n").assert_contains("of 3");
    // Packet 34 acks the first of the three messages.
    ui.feed_batch(&read_packet_range(DOUBLE_ACK, 34..=34)).assert_contains("of 2");
}

#[test]
fn saved_recent_packets_replay_to_the_same_finding() {
    let mut ui = UiDriver::open_live(SMALL_SCREEN);
    ui.feed_batch(&read_packet_range(DOUBLE_ACK, 1..=47));
    assert_eq!(ui.press_keys("w").request, Some(AppRequest::SavePackets));
    let mut replay = UiDriver::open_file(save_recent_packets(&mut ui).path(), SMALL_SCREEN);
    assert_eq!(replay.save_view()["findings"], ui.assert_contains("acked twice").save_view()["findings"]);
}

#[test]
fn save_before_the_first_packet_does_not_affect_the_next_save() {
    let mut ui = UiDriver::open_live(SMALL_SCREEN);
    let empty = load_capture(save_recent_packets(&mut ui).path());
    assert_eq!(empty.analysis.get_packet_stats().packet_count, 0);

    ui.feed_batch(&read_batch(LINUX_COOKED_CAPTURE));
    let saved = load_capture(save_recent_packets(&mut ui).path());
    let [live_count, saved_count] =
        [&ui.state, &saved].map(|state| state.analysis.get_model().frame_counts.get_total());
    assert!(live_count > 0);
    assert_eq!(saved_count, live_count);
}

#[test]
fn saving_packets_of_two_link_types_fails() {
    let mut ui = UiDriver::open_live(SMALL_SCREEN);
    ui.feed_batch(&read_batch(DOUBLE_ACK)).feed_batch(&read_batch(LINUX_COOKED_CAPTURE));
    let error = ui.state.save_recent_packets(&mut tempfile::tempfile().unwrap()).unwrap_err();
    assert!(error.to_string().contains("several link types"), "{error}");
}

#[test]
fn failed_save_does_not_affect_the_next_save() {
    let mut ui = UiDriver::open_live(SMALL_SCREEN);
    ui.feed_batch(&read_packet_range(DOUBLE_ACK, 1..=30));
    let mut read_only_file = File::open(NamedTempFile::new().unwrap().path()).unwrap();
    ui.state.save_recent_packets(&mut read_only_file).unwrap_err();

    ui.feed_batch(&read_packet_range(DOUBLE_ACK, 31..=47));
    let mut replay = UiDriver::open_file(save_recent_packets(&mut ui).path(), SMALL_SCREEN);
    replay.assert_contains("acked twice").assert_contains("47 packets");
}

#[test]
fn keys_are_handled_while_a_file_is_loading() {
    let mut ui = UiDriver::open_empty("large.pcap", InputKind::Files(1000), SMALL_SCREEN);
    let mut batch = read_packet_range(DOUBLE_ACK, 1..=41);
    batch.input_bytes_read = 250;
    batch.watermark = None;
    ui.feed_batch(&batch).assert_contains("■■■■············ 25%");
    ui.press_keys("\n\n").assert_selected("38 basic.ack");
}

/// Returns a live UI that has received the packets of `script`, and whose clock is `idle_seconds` past the last one.
fn open_script(script: &Script, idle_seconds: u64) -> UiDriver {
    let mut ui = UiDriver::open_live(LARGE_SCREEN);
    ui.feed_capture(build_pcap(&script.packets));
    advance_clock(&mut ui, script, idle_seconds);
    ui
}

fn advance_clock(ui: &mut UiDriver, script: &Script, idle_seconds: u64) {
    let mut tick = PacketBatch::default();
    tick.watermark = Some(script.packets.last().unwrap().get_packet_ref().time + Duration::from_secs(idle_seconds));
    ui.feed_batch(&tick);
}

/// Returns the first line of the screen that contains `text`, and its index.
fn find_line(ui: &mut UiDriver, text: &str) -> (usize, String) {
    let screen = ui.get_screen();
    let (index, line) = screen.lines().enumerate().find(|(_, line)| line.contains(text)).expect(&screen);
    (index, line.into())
}

#[test]
fn queues_sort_by_problems_and_traffic_and_idle_ones_fold() {
    let mut script = Script::start_midstream();
    script.connect("worker", 60);
    for (channel, queue, delivery_count) in [(1, "a-idle", 0), (2, "b-slow", 2), (3, "c-busy", 9), (4, "d-failing", 1)]
    {
        script.open_channel(channel).declare_queue(channel, queue, 0).consume(channel, queue);
        script.deliver_all(channel, 1..=delivery_count);
    }
    script.requeue(4, 1);
    let mut ui = open_script(&script, 0);
    ui.press_keys("5").assert_not_contains("a-idle");
    assert!(["d-failing", "c-busy", "b-slow", "1 idle queue"].map(|text| find_line(&mut ui, text).0).is_sorted());
    ui.press_keys("G\n").assert_contains("a-idle").press_keys("\n").assert_not_contains("a-idle");
}

#[test]
fn live_rate_of_a_queue_decays_after_its_last_delivery() {
    let mut script = Script::start_midstream();
    script.connect("worker", 0).open_channel(1).consume(1, "jobs");
    for tag in 1..=40 {
        script.advance_time(0.05).deliver_all(1, [tag]).ack(1, tag);
    }
    let mut ui = open_script(&script, 0);
    let get_rate = |ui: &mut UiDriver| {
        // The rate lies between the counts of deliveries and acks.
        let (_, row) = find_line(ui.press_keys("5"), "jobs");
        row.split(" 40 ").nth(1).unwrap().trim().parse().unwrap_or(0.0)
    };
    let initial_rate = get_rate(&mut ui);
    assert!((15.0..=20.0).contains(&initial_rate), "{initial_rate}");
    advance_clock(&mut ui, &script, 3);
    assert!((1.0..initial_rate / 2.0).contains(&get_rate(&mut ui)));
    advance_clock(&mut ui, &script, 240);
    assert_eq!(get_rate(&mut ui), 0.0);
}

#[test]
fn settlement_is_drawn_on_the_lifeline_of_its_consumer() {
    let message = Message::with_id("order-4711");
    let mut script = Script::start_midstream();
    script.connect("shop", 60).open_channel(1).publish(1, message);
    script.connect("first", 60).open_channel(1).consume(1, "jobs").deliver(1, 1, message).requeue(1, 1);
    script.connect("second", 60).open_channel(1).consume(1, "jobs");
    script.deliver(1, 1, Message { is_redelivered: true, ..message }).ack(1, 1);
    let mut ui = open_script(&script, 0);
    ui.press_keys("/order-4711\n");
    let get_end_column = |line: &str, text: &str| line[..line.rfind(text).unwrap() + text.len()].chars().count();
    let (_, heading) = find_line(&mut ui, "broker");
    for (step, consumer) in [("─ requeued", "2/1 first"), ("─ acked", "3/1 second")] {
        assert_eq!(get_end_column(&find_line(&mut ui, step).1, "─│"), get_end_column(&heading, consumer), "{step}");
    }
}
