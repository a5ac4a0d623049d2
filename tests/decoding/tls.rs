//! TLS decryption with keys that are present, late, wrong or missing.

use std::time::Duration;

use amqpscope::base::Side;
use amqpscope::tls::{DecryptionError, TlsAlert, TlsEvent};

use crate::support::decoder::{DecoderHarness, RecordingSink, decode_packets, decode_with_key_logs};
use crate::support::fixtures::{get_capture_path, read_key_log};
use crate::support::packet::{Packet, ParsedCapture};
use crate::support::script::Script;

/// A TLS fixture with its key log.
struct TlsSample {
    packets: Vec<Packet>,
    key_log: String,
    /// The result of decoding `packets` with `key_log`.
    decrypted: RecordingSink,
}

/// Loads a TLS 1.2 sample and a TLS 1.3 sample.
fn load_samples() -> [TlsSample; 2] {
    ["tls/tls12-double-ack", "tls/tls13-double-ack"].map(|name| {
        let path = get_capture_path(name);
        let packets = ParsedCapture::open(&path).packets;
        let key_log = String::from_utf8(read_key_log(&path)).unwrap();
        let decrypted = decrypt_packets(&packets, &key_log);
        assert!(decrypted.frames.len() > 40, "{name}");
        TlsSample { packets, key_log, decrypted }
    })
}

fn decrypt_packets(packets: &[Packet], key_log: &str) -> RecordingSink {
    decode_with_key_logs(packets, [key_log.as_bytes()])
}

/// Returns the latest `Decrypting` or `DecryptionFailed` event of each side.
fn get_decryption_states(decoded: &RecordingSink) -> [Option<&TlsEvent>; 2] {
    Side::BOTH.map(|side| {
        let mut events = decoded.tls_events.iter().filter(|(sender, _)| *sender == side).map(|(_, event)| event);
        events.rfind(|event| matches!(event, TlsEvent::Decrypting | TlsEvent::DecryptionFailed(_)))
    })
}

#[track_caller]
fn assert_not_decrypted(decoded: &RecordingSink, expected_error: DecryptionError) {
    assert_eq!(get_decryption_states(decoded), [Some(&TlsEvent::DecryptionFailed(expected_error)); 2]);
    assert_eq!(decoded.frames, []);
}

#[test]
fn hellos_are_reported_without_a_key() {
    let suites = ["TLS 1.2 TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", "TLS 1.3 TLS_AES_256_GCM_SHA384"];
    for (sample, expected_suite) in load_samples().into_iter().zip(suites) {
        let decoded = decode_packets(&sample.packets);
        assert_not_decrypted(&decoded, DecryptionError::NoKey);
        let client_hello = TlsEvent::ClientHello {
            server_name: Some(b"localhost"[..].into()),
            application_protocol: amqpscope::tls::ApplicationProtocol::Unspecified,
        };
        assert_eq!(decoded.tls_events[0], (Side::Client, client_hello));
        let (Side::Broker, TlsEvent::ServerHello { version, cipher }) = decoded.tls_events[1] else {
            panic!("expected a ServerHello: {:?}", decoded.tls_events)
        };
        assert_eq!(format!("{version} {cipher}"), expected_suite);
    }
}

#[test]
fn wrong_key_is_distinguished_from_a_missing_key() {
    let corrupt_secret = |line: &str| format!("{}00000000\n", &line[..line.len() - 8]);
    for TlsSample { packets, key_log, .. } in load_samples() {
        let all_secrets: String = key_log.lines().map(corrupt_secret).collect();
        assert_not_decrypted(&decrypt_packets(&packets, &all_secrets), DecryptionError::WrongKey);
        let traffic_secrets: String =
            key_log.lines().filter(|line| !line.contains("HANDSHAKE")).map(corrupt_secret).collect();
        assert_not_decrypted(&decrypt_packets(&packets, &traffic_secrets), DecryptionError::WrongKey);
    }
}

#[test]
fn missing_handshake_and_unsupported_cipher_are_reported() {
    const HANDSHAKE_TYPE_OFFSET: usize = 5;
    const SERVER_HELLO: u8 = 2;
    // It follows the record header (5 bytes), the handshake header (4), the version (2) and the random (32).
    const SESSION_ID_LENGTH_OFFSET: usize = 43;
    const TLS_AES_128_CCM_SHA256: [u8; 2] = [0x13, 0x04];

    for TlsSample { mut packets, key_log, .. } in load_samples() {
        let mut payloads = packets.iter_mut().map(|packet| &mut packet.payload);
        let hello = payloads.find(|payload| payload.get(HANDSHAKE_TYPE_OFFSET) == Some(&SERVER_HELLO)).unwrap();
        let cipher_offset = SESSION_ID_LENGTH_OFFSET + 1 + usize::from(hello[SESSION_ID_LENGTH_OFFSET]);
        hello[cipher_offset..][..2].copy_from_slice(&TLS_AES_128_CCM_SHA256);
        assert_not_decrypted(&decrypt_packets(&packets, &key_log), DecryptionError::UnsupportedCipher);
        assert_not_decrypted(&decrypt_packets(&packets[20..], &key_log), DecryptionError::HandshakeMissing);
    }
}

#[test]
fn key_log_is_parsed_in_any_case_spacing_and_chunk_size() {
    let count_secrets = |key_log: &str| DecoderHarness::default().append_key_log(key_log.as_bytes());
    for TlsSample { packets, key_log, decrypted } in load_samples() {
        let is_required =
            |line: &&str| !line.contains("HANDSHAKE") && !line.starts_with('#') && !line.starts_with("EXPORTER");
        let required_lines: Vec<_> = key_log.lines().filter(is_required).collect();
        let reformatted = required_lines.join("\r\n# comment\r\n").to_uppercase().replace(' ', "\t ");
        let reformatted = format!("\u{feff}{reformatted}");

        let mut harness = DecoderHarness::default();
        for byte in reformatted.bytes() {
            harness.append_key_log(&[byte]);
        }
        harness.feed_packets(&packets);
        assert_eq!(harness.finish(), decrypted);
        assert_eq!(count_secrets(&reformatted), required_lines.len());
        assert_eq!(count_secrets(&format!("# {}\n-----BEGIN KEY-----\n", required_lines[0])), 0);
    }
}

#[test]
fn records_are_buffered_until_their_key_arrives() {
    for TlsSample { packets, key_log, decrypted } in load_samples() {
        let mut harness = DecoderHarness::default();
        harness.feed_packets(&packets);
        assert_eq!(harness.get_sink().frames, []);
        assert_eq!(get_decryption_states(harness.get_sink()), [None; 2]);

        harness.append_key_log(key_log.as_bytes());
        harness.advance_clock(packets.last().unwrap().time + Duration::from_millis(100));
        assert_eq!(harness.get_sink(), &decrypted);
    }
}

#[test]
fn key_that_arrives_after_the_timeout_decrypts_later_records() {
    for TlsSample { packets, key_log, decrypted } in load_samples() {
        let (before_key, after_key) = packets.split_at(25);
        let mut harness = DecoderHarness::default();
        harness.feed_packets(before_key);
        harness.advance_clock(before_key.last().unwrap().time + Duration::from_secs(3));
        assert_not_decrypted(harness.get_sink(), DecryptionError::NoKey);

        harness.append_key_log(key_log.as_bytes());
        harness.feed_packets(after_key);
        let decoded = harness.finish();
        assert_eq!(get_decryption_states(&decoded), [Some(&TlsEvent::Decrypting); 2]);
        assert!(decoded.frames.len() > 10);
        assert!(decrypted.frames.ends_with(&decoded.frames));
    }
}

#[test]
fn lost_or_corrupt_record_affects_only_its_own_frames() {
    // A record header with the content type `application_data` and the version 0x0303.
    const APPLICATION_DATA_HEADER: [u8; 3] = [23, 3, 3];
    for TlsSample { packets, key_log, decrypted } in load_samples() {
        let count_frames = |packet_count| decrypt_packets(&packets[..packet_count], &key_log).frames.len();
        for index in (0..packets.len()).filter(|&index| packets[index].payload.starts_with(&APPLICATION_DATA_HEADER)) {
            let mut unaffected_frames = decrypted.frames.clone();
            unaffected_frames.drain(count_frames(index)..count_frames(index + 1));

            let mut with_loss = packets.clone();
            with_loss.remove(index);
            let mut with_corruption = packets.clone();
            with_corruption[index].payload[20] ^= 1;
            for modified_packets in [with_loss, with_corruption] {
                let decoded = decrypt_packets(&modified_packets, &key_log);
                assert_eq!(get_decryption_states(&decoded), [Some(&TlsEvent::Decrypting); 2], "index {index}");
                assert!(unaffected_frames.iter().all(|frame| decoded.frames.contains(frame)), "index {index}");
            }
        }
    }
}

#[test]
fn tls_on_a_nonstandard_port_is_detected_as_amqp_only_with_a_key() {
    for TlsSample { packets, key_log, decrypted } in load_samples() {
        let mut script = Script::start_with_header(b"PROXY TCP4 203.0.113.9 127.0.0.1 40123 443\r\n");
        for packet in &packets {
            script.send(if packet.segment.source.port == 5671 { Side::Broker } else { Side::Client }, &packet.payload);
        }
        for Packet { segment, .. } in &mut script.packets {
            let broker = if segment.source.port == 5672 { &mut segment.source } else { &mut segment.destination };
            broker.port = 443;
        }
        let expected = RecordingSink { client_addresses: vec!["203.0.113.9:40123".into()], ..decrypted };
        assert_eq!(decrypt_packets(&script.packets, &key_log), expected);
        assert_eq!(script.decode(), RecordingSink::default());
        assert_eq!(decrypt_packets(&script.packets, "# no keys\n"), RecordingSink::default());
    }
}

#[test]
fn alert_is_reported_with_its_sender_and_name() {
    let decoded = decode_packets(&ParsedCapture::open(&get_capture_path("amqp091/plain-on-tls-port")).packets);
    let [(Side::Broker, TlsEvent::Alert(alert))] = decoded.tls_events[..] else {
        panic!("expected one alert from the broker: {:?}", decoded.tls_events)
    };
    assert_eq!(alert.to_string(), "unexpected_message");
    assert!(alert.is_fatal);
    assert_eq!(TlsAlert { code: 200, is_fatal: false }.to_string(), "alert 200");
}
