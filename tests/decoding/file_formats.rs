//! Capture file formats, compression, partial reads and merging.

use std::io::{self, Cursor, Read};
use std::time::Duration;

use amqpscope::capture::{CaptureFileReader, FileMerger, SourceEvent};

use super::file_encoder::{ByteOrder, LINKTYPE_ETHERNET, PcapFormat, block_type};
use super::sample::{SAMPLE_FRAMES, build_sample_packets};
use crate::support::capture_builder::LINKTYPE_RAW;
use crate::support::compress_gzip;
use crate::support::decoder::decode_capture;
use crate::support::directory::TestDirectory;
use crate::support::fixtures::{CAPTURED_LENGTH_OFFSET, get_capture_path, read_key_log};
use crate::support::packet::{Packet, ParsedCapture, open_reader};

/// The values of the pcapng option `if_tsresol`.
const MILLISECOND_RESOLUTION: u8 = 3;
const NANOSECOND_RESOLUTION: u8 = 9;

fn encode_raw_ip_pcap(packets: &[Packet]) -> Vec<u8> {
    PcapFormat::new(LINKTYPE_RAW).encode(packets, Packet::encode_raw_ip)
}

fn get_timed_payloads(packets: &[Packet]) -> Vec<(Duration, &[u8])> {
    packets.iter().map(|packet| (packet.time, &packet.payload[..])).collect()
}

/// Asserts that `capture` has the timestamps and payloads of the sample, and no source event.
#[track_caller]
fn assert_sample_packets(capture: &ParsedCapture) {
    assert_eq!(get_timed_payloads(&capture.packets), get_timed_payloads(&build_sample_packets()));
    assert_eq!(capture.events, []);
}

#[test]
fn pcap_is_read_in_both_byte_orders_and_resolutions() {
    for byte_order in [ByteOrder::Little, ByteOrder::Big] {
        for is_nanosecond in [true, false] {
            let format = PcapFormat { byte_order, is_nanosecond, ..PcapFormat::new(LINKTYPE_RAW) };
            let file = format.encode(&build_sample_packets(), Packet::encode_raw_ip);
            assert_sample_packets(&ParsedCapture::from_bytes(file));
        }
    }
}

#[test]
fn pcapng_is_read_with_several_sections_interfaces_and_resolutions() {
    let mut file = Vec::new();
    for (packets, order) in build_sample_packets().chunks(3).zip([ByteOrder::Big, ByteOrder::Little]) {
        file.extend(order.encode_section_header());
        file.extend(order.encode_interface(LINKTYPE_RAW, MILLISECOND_RESOLUTION));
        file.extend(order.encode_interface(LINKTYPE_ETHERNET, NANOSECOND_RESOLUTION));
        file.extend(order.encode_enhanced_packet(0, packets[0].time.as_millis(), &packets[0].encode_raw_ip()));
        for packet in &packets[1..] {
            file.extend(order.encode_enhanced_packet(1, packet.time.as_nanos(), &packet.encode_ethernet()));
        }
    }
    assert_sample_packets(&ParsedCapture::from_bytes(file));
}

#[test]
fn pcapng_is_read_with_binary_resolution_simple_packets_and_custom_blocks() {
    let order = ByteOrder::Little;
    let data = build_sample_packets()[0].encode_raw_ip();
    let enterprise_number = 32_473;
    let blocks = [
        order.encode_section_header(),
        // At 2^10 ticks per second, 1536 ticks are 1.5 s.
        order.encode_interface(LINKTYPE_RAW, 0x80 | 10),
        order.encode_enhanced_packet(0, 1536, &data),
        // A custom block uses a packet number, as in Wireshark.
        order.encode_block(block_type::CUSTOM, &[enterprise_number], b"note"),
        // A simple packet has no timestamp, and inherits that of the previous packet.
        order.encode_block(block_type::SIMPLE_PACKET, &[data.len() as u32], &data),
    ];
    let packets = ParsedCapture::from_bytes(blocks.concat()).packets;
    let numbers_and_times: Vec<_> = packets.iter().map(|packet| (packet.number, packet.time.as_nanos())).collect();
    assert_eq!(numbers_and_times, [(1, 1_500_000_000), (3, 1_500_000_000)]);
}

#[test]
fn pcapng_secrets_block_decrypts_tls() {
    let path = get_capture_path("tls/tls13-double-ack");
    let original = ParsedCapture::open(&path);
    let key_log = read_key_log(&path);

    let order = ByteOrder::Little;
    let secrets_type = u32::from_be_bytes(*b"TLSK");
    let mut file = order.encode_section_header();
    file.extend(order.encode_interface(LINKTYPE_RAW, NANOSECOND_RESOLUTION));
    file.extend(order.encode_block(block_type::DECRYPTION_SECRETS, &[secrets_type, key_log.len() as u32], &key_log));
    for packet in &original.packets {
        file.extend(order.encode_enhanced_packet(0, packet.time.as_nanos(), &packet.encode_raw_ip()));
    }
    assert_eq!(decode_capture(&ParsedCapture::from_bytes(file), b""), decode_capture(&original, &key_log));
}

#[test]
fn compressed_and_concatenated_files_are_detected_by_content() {
    let packets = build_sample_packets();
    let pcap = encode_raw_ip_pcap(&packets);
    let two_gzip_members = [compress_gzip(&pcap[..50]), compress_gzip(&pcap[50..])].concat();
    let two_pcap_files = [encode_raw_ip_pcap(&packets[..2]), encode_raw_ip_pcap(&packets[2..])].concat();
    for file in [compress_gzip(&pcap), two_gzip_members, zstd::encode_all(&pcap[..], 1).unwrap(), two_pcap_files] {
        assert_sample_packets(&ParsedCapture::from_bytes(file));
    }
}

#[test]
fn one_byte_reads_are_accepted() {
    struct OneByteReader(Cursor<Vec<u8>>);

    impl Read for OneByteReader {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            (&mut self.0).take(1).read(buffer)
        }
    }

    let reader = OneByteReader(Cursor::new(encode_raw_ip_pcap(&build_sample_packets())));
    assert_sample_packets(&ParsedCapture::from_source(open_reader(reader)));
}

#[test]
fn truncated_or_corrupt_file_yields_the_preceding_packets() {
    let packets = build_sample_packets();
    let mut truncated = encode_raw_ip_pcap(&packets);
    truncated.truncate(truncated.len() - 3);
    // The header of the fifth record has 4 GiB in both length fields.
    let corrupt = [&encode_raw_ip_pcap(&packets[..4])[..], &[1; 8], &[0xff; 8]].concat();
    for (file, has_reason) in [(truncated, false), (corrupt, true)] {
        let capture = ParsedCapture::from_bytes(file);
        assert_eq!(get_timed_payloads(&capture.packets), get_timed_payloads(&packets[..4]));
        let [SourceEvent::InputTruncated { reason, .. }] = &capture.events[..] else {
            panic!("unexpected events: {:?}", capture.events)
        };
        assert_eq!(reason.is_some(), has_reason);
    }
}

#[test]
fn corrupt_record_length_is_distinguished_from_eof() {
    let packets = build_sample_packets();
    let record_offset = encode_raw_ip_pcap(&packets[..2]).len();
    let mut file = encode_raw_ip_pcap(&packets);
    file[record_offset + CAPTURED_LENGTH_OFFSET..][..4].copy_from_slice(&(1_u32 << 20).to_le_bytes());

    let capture = ParsedCapture::from_bytes(file);
    assert_eq!(get_timed_payloads(&capture.packets), get_timed_payloads(&packets[..2]));
    let [SourceEvent::InputTruncated { reason: Some(reason), .. }] = &capture.events[..] else {
        panic!("unexpected events: {:?}", capture.events)
    };
    let expected_prefix =
        format!("at byte {record_offset}, invalid pcap record: captured length 1048576 exceeds original length");
    assert!(reason.starts_with(&expected_prefix), "{reason}");
}

#[test]
fn error_names_the_format_of_a_non_capture_file() {
    for (content, expected) in [(&b""[..], "empty"), (b"PK\x03\x04", "zip"), (b"12:00:01 IP a > b\n", "text")] {
        let error = CaptureFileReader::new("x".into(), 0, content).err().unwrap();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn files_are_merged_by_timestamp_and_deduplicated() {
    let packets = build_sample_packets();
    let directory = TestDirectory::new();
    directory.write_file("later", encode_raw_ip_pcap(&packets[2..5]));
    directory.write_file("earlier", encode_raw_ip_pcap(&packets[0..4]));
    let paths = [directory.get_path("later"), directory.get_path("earlier")];

    let merged = ParsedCapture::from_source(FileMerger::open(&paths).unwrap());
    assert_sample_packets(&merged);
    assert_eq!(decode_capture(&merged, b"").get_frame_names(), SAMPLE_FRAMES);
}
