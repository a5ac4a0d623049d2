//! The configuration and key logs are accepted in the encodings that Windows tools write.

use crate::support::command::run_amqpscope;
use crate::support::directory::TestDirectory;
use crate::support::fixtures::{get_capture_path, read_key_log};

/// Encodes `text` with a byte order mark as UTF-8, UTF-16LE and UTF-16BE.
fn encode_with_bom(text: &str) -> [Vec<u8>; 3] {
    let text = format!("\u{feff}{text}");
    [
        text.as_bytes().to_vec(),
        text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ]
}

#[test]
fn configuration_is_decoded_by_its_byte_order_mark() {
    let directory = TestDirectory::new();
    let config_path = directory.get_path("config.toml");
    let arguments = ["check", "--config", config_path.to_str().unwrap(), "amqp091/double-ack.pcap"];
    for content in encode_with_bom("# größe\r\nallow = [\"double-ack\"]\r\n") {
        directory.write_file("config.toml", content);
        run_amqpscope(&arguments).assert_exit_code(0);
    }
    directory.write_file("config.toml", b"order_key = \"gr\xf6sse\"");
    run_amqpscope(&arguments).assert_error("is not UTF-8 text");
}

#[test]
fn key_log_is_read_in_any_encoding_and_in_mixed_encodings() {
    let capture = get_capture_path("tls/tls13-double-ack");
    let key_log = String::from_utf8(read_key_log(&capture)).unwrap();
    let utf16_without_bom = key_log.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let ascii_after_utf16_bom = [&[0xff, 0xfe], key_log.as_bytes()].concat();
    let directory = TestDirectory::new();
    let key_log_path = directory.get_path("tls.keys");
    for content in encode_with_bom(&key_log).into_iter().chain([utf16_without_bom, ascii_after_utf16_bom]) {
        directory.write_file("tls.keys", content);
        let output = run_amqpscope(&["report", "--keylog", key_log_path.to_str().unwrap(), capture.to_str().unwrap()]);
        output.assert_stdout_contains("error[double-ack]");
    }
}
