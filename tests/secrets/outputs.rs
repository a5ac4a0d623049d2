//! Every command and every screen, on captures with planted secrets.

use amqpscope::tui::InputKind;
use ratatui::layout::Size;

use super::captures::PlantedCapture;
use super::list_seeds;
use super::syntaxes::ORDINARY_VALUE;
use crate::support::analysis::AnalysisHarness;
use crate::support::directory::TestDirectory;
use crate::ui::driver::UiDriver;

const SHARING_COMMANDS: [&str; 7] = [
    "report",
    "report --json",
    "report --html output",
    "check --junit output",
    "snapshot --allow-incomplete -o output",
    "extract --all -o output",
    "extract -o output",
];
const VIEWING_COMMANDS: [&str; 6] = [
    "frames --bodies",
    "frames --json --bodies --body-limit 100",
    "messages --bodies",
    "messages --json --bodies",
    "extract --all --bodies --headers -o output",
    "frames -vv",
];
/// This height fits the field tree and the hex dump of every generated frame.
const SCREEN_SIZE: Size = Size::new(220, 160);

/// Runs `command` on `capture`. Returns what it printed, followed by the file `output` if it wrote one.
fn collect_output(command: &str, capture: &[u8]) -> Vec<u8> {
    let directory = TestDirectory::new();
    directory.write_file("input.pcap", capture);
    let arguments: Vec<_> = command.split(' ').chain(["input.pcap"]).collect();
    let output = directory.run_amqpscope(&arguments);
    assert!(matches!(output.exit_code, Some(0 | 1)), "{command}: {}", output.stderr);
    let file =
        if command.ends_with("output") { std::fs::read(directory.get_path("output")).unwrap() } else { Vec::new() };
    [output.stdout.as_bytes(), output.stderr.as_bytes(), &file].concat()
}

/// Removes the zero bytes that separate the letters of UTF-16.
fn remove_zeros(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().copied().filter(|&byte| byte != 0).collect()
}

#[test]
fn outputs_for_sharing_contain_no_secret_even_if_nothing_marks_it() {
    for seed in list_seeds(4) {
        let capture = PlantedCapture::generate(seed);
        assert!(capture.unmarked_secrets.find_leak(&capture.file).is_some());
        for command in SHARING_COMMANDS {
            let output = remove_zeros(&collect_output(command, &capture.file));
            assert_eq!(capture.marked_secrets.find_leak(&output), None, "seed {seed}: {command}");
            assert_eq!(capture.unmarked_secrets.find_leak(&output), None, "seed {seed}: {command}");
        }
    }
}

#[test]
fn outputs_for_viewing_contain_the_other_values_but_no_marked_secret() {
    for seed in list_seeds(6) {
        let capture = PlantedCapture::generate(seed);
        assert!(capture.marked_secrets.find_leak(&capture.file).is_some());
        for command in VIEWING_COMMANDS {
            let output = remove_zeros(&collect_output(command, &capture.file));
            assert_eq!(capture.marked_secrets.find_leak(&output), None, "seed {seed}: {command}");
            assert!(memchr::memmem::find(&output, ORDINARY_VALUE.as_bytes()).is_some(), "seed {seed}: {command}");
            assert!(capture.unmarked_secrets.find_leak(&output).is_some() || command == "messages --bodies");
        }
    }
}

#[test]
fn filter_cannot_probe_for_a_marked_secret() {
    for seed in list_seeds(4) {
        let capture = PlantedCapture::generate(seed);
        let pattern = capture.marked_secrets.build_pattern();
        let filter = format!("body matches '{pattern}' or header.input matches '{pattern}'");
        let analysis = AnalysisHarness::new(capture.file);
        assert_eq!((analysis.get_frames(&filter), analysis.get_messages(&filter)), (vec![], vec![]), "seed {seed}");
        assert!(!analysis.get_messages(&format!("body contains {ORDINARY_VALUE}")).is_empty(), "seed {seed}");
    }
}

#[test]
fn screens_and_saved_views_contain_no_marked_secret() {
    for seed in list_seeds(2) {
        let capture = PlantedCapture::generate(seed);
        let mut ui = UiDriver::open_empty("generated", InputKind::Files(1), SCREEN_SIZE);
        ui.feed_capture(capture.file.clone());
        let mut screens = String::new();
        for screen_key in "1234567".chars() {
            let view = ui.press_key(screen_key).save_view();
            screens += &view.to_string();
            ui.press_key('g');
            for _ in 0..view["rows"].as_u64().unwrap_or(1) {
                screens += &ui.get_screen();
                ui.press_key('j');
            }
        }
        assert_eq!(capture.marked_secrets.find_leak(screens.as_bytes()), None, "seed {seed}");
        assert!(screens.contains("×× ××") && screens.contains(ORDINARY_VALUE), "seed {seed}");
    }
}
