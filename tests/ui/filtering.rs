//! Entering, applying and suspending a filter in the UI. `filter_parity` tests which rows it selects.

use super::driver::{SMALL_SCREEN, UiDriver};

#[test]
fn invalid_filter_is_not_applied_and_tab_completes_a_field() {
    let mut ui = UiDriver::open("amqp091/double-ack", SMALL_SCREEN);
    ui.press_keys("7/tag ==\n").assert_contains("✗").press_keys("\x1b").assert_contains("1 of 54");
    ui.press_keys("/meth\t== basic.ack\n").assert_contains("/ method == basic.ack").assert_contains("1 of 7");
    ui.press_keys("\x1b").assert_contains("of 54");
}

#[test]
fn filter_is_ignored_on_screens_without_its_fields() {
    let mut ui = UiDriver::open("amqp091/double-ack", SMALL_SCREEN);
    ui.press_keys("/fate == open\n").assert_contains("not for this screen").assert_contains("double-ack");
    ui.press_keys("6").assert_contains("The filter selects none");
}

#[test]
fn jump_to_a_filtered_out_row_suspends_the_filter_until_esc() {
    let mut ui = UiDriver::open("amqp091/double-ack", SMALL_SCREEN);
    ui.press_keys("/frame == heartbeat\n\n\n").assert_selected("38 basic.ack").assert_contains("the filter is off");
    ui.press_keys("\x1b").assert_contains("/ frame == heartbeat");
}

#[test]
fn bare_word_finds_a_message_by_its_id_or_body_in_one_step() {
    let mut ui = UiDriver::open("amqp091/double-ack", SMALL_SCREEN);
    ui.press_keys("/example").assert_contains("Enter searches ids");
    ui.press_keys("\n").assert_contains("Trace of #1").assert_contains("1 of 3");
    ui.press_keys("\x1b/nowhere\n").assert_contains("The filter selects none");
    // A field name is still a filter.
    ui.press_keys("\x1b/redelivered").assert_contains("Enter applies it");
}
