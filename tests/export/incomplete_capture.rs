//! `extract` on captures with lost, truncated, repeated, fragmented or tunneled packets, in which a secret is not
//! contained in one well-formed frame of one packet.

use std::path::Path;

use etherparse::PacketBuilder;
use memchr::memmem;
use tempfile::NamedTempFile;

use super::harness::{ExtractFile, IpRecord, get_report, read_ip_records, summarize_findings, write_capture};
use crate::support::fixtures::get_capture_path;
use crate::support::packet::{ETHERTYPE_IPV4, MAC_ADDRESSES, Packet, ParsedCapture, split_packets};

const CAPTURES: [&str; 5] = [
    "amqp091/double-ack",
    "amqp091/healthy-every-field",
    "clients/go-healthy-update-secret",
    "amqp10/amqp10-healthy-token",
    "amqp10/amqp10-release-loop",
];
/// Substrings of the password. They are searched separately, because a loss can remove either.
const PASSWORD_PARTS: [&str; 2] = ["horse", "battery"];

fn read_packets(name: &str) -> Vec<Packet> {
    ParsedCapture::open(&get_capture_path(name)).packets
}

fn write_packets<'a>(packets: impl IntoIterator<Item = &'a Packet>) -> NamedTempFile {
    write_capture(packets.into_iter().map(|packet| IpRecord { time: packet.time, bytes: packet.encode_raw_ip() }), None)
}

/// Concatenates all TCP payloads of the extract at `path`, so that a search finds a secret that spans segments.
fn concatenate_payloads(path: &Path) -> Vec<u8> {
    let capture = ParsedCapture::open(path);
    assert_eq!(capture.non_tcp_count, 0, "an extract must contain only TCP");
    capture.packets.into_iter().flat_map(|packet| packet.payload).collect()
}

/// Asserts that the extract of `capture` contains no password, and has the same findings and counts as `capture`.
fn assert_extract_is_equivalent(capture: &NamedTempFile, case_name: &str) {
    let expected = get_report(capture.path());
    let Ok(extract) = ExtractFile::try_create(capture.path(), &["--all"]) else {
        assert_eq!(expected["capture"]["connections"], 0, "{case_name}");
        return;
    };
    let payloads = concatenate_payloads(&extract.path);
    for secret in PASSWORD_PARTS {
        assert!(!extract.contains(secret), "{case_name}");
        assert_eq!(memmem::find(&payloads, secret.as_bytes()), None, "{case_name}");
    }
    let actual = get_report(&extract.path);
    let finding_keys = ["rule", "severity", "count"];
    assert_eq!(summarize_findings(&actual, &finding_keys), summarize_findings(&expected, &finding_keys), "{case_name}");
    for key in ["frames", "methods", "queues"] {
        assert_eq!(actual[key], expected[key], "`{key}` of {case_name}");
    }
}

#[test]
fn extract_is_scrubbed_with_any_lost_first_or_last_packet() {
    for name in ["amqp091/double-ack", "amqp10/amqp10-healthy-token"] {
        let packets = split_packets(&read_packets(name), 150);
        for index in (0..packets.len()).filter(|&index| !packets[index].payload.is_empty()).take(40) {
            let other_packets = packets[..index].iter().chain(&packets[index + 1..]);
            assert_extract_is_equivalent(&write_packets(other_packets), &format!("{name} without index {index}"));
            assert_extract_is_equivalent(&write_packets(&packets[index..]), &format!("{name} from index {index}"));
            assert_extract_is_equivalent(&write_packets(&packets[..=index]), &format!("{name} up to index {index}"));
        }
    }
}

#[test]
fn extract_is_scrubbed_at_any_snap_length() {
    for name in CAPTURES {
        for snap_length in [60, 68, 96, 128, 256, 380] {
            let capture = write_capture(read_ip_records(name), Some(snap_length));
            assert_extract_is_equivalent(&capture, &format!("{name} with snap length {snap_length}"));
        }
    }
}

#[test]
fn extract_is_scrubbed_with_small_reordered_and_retransmitted_segments() {
    for name in CAPTURES {
        let packets = read_packets(name);
        assert_extract_is_equivalent(&write_packets(&split_packets(&packets, 3)), &format!("{name} in small segments"));

        // Each write is split, its segments after the first are swapped in pairs, and it is retransmitted unsplit.
        let mut reordered = Vec::new();
        for packet in packets {
            let mut segments = packet.split(20);
            for pair in segments[1..].chunks_exact_mut(2) {
                pair.swap(0, 1);
            }
            reordered.extend(segments);
            reordered.push(packet);
        }
        assert_extract_is_equivalent(&write_packets(&reordered), &format!("{name} reordered"));
    }
}

/// Encapsulates `record` in VXLAN, with a part of the password as a trailer after the inner IP packet.
fn encapsulate_in_vxlan(record: IpRecord) -> IpRecord {
    let vxlan_header = [8, 0, 0, 0, 0, 0, 1, 0];
    let trailer = PASSWORD_PARTS[0].as_bytes();
    let udp_payload = [&vxlan_header[..], &MAC_ADDRESSES, &ETHERTYPE_IPV4, &record.bytes, trailer].concat();
    let mut bytes = Vec::new();
    PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64).udp(50_000, 4789).write(&mut bytes, &udp_payload).unwrap();
    IpRecord { bytes, ..record }
}

#[test]
fn extract_is_scrubbed_with_ip_fragments_tunnels_and_trailers() {
    for name in CAPTURES {
        let mut fragments = Vec::new();
        for packet in read_packets(name) {
            let time = packet.time;
            fragments.extend(packet.encode_ipv4_fragments(64).into_iter().map(|bytes| IpRecord { time, bytes }));
        }
        assert_extract_is_equivalent(&write_capture(fragments, None), &format!("{name} in fragments"));

        let tunneled = read_ip_records(name).into_iter().map(encapsulate_in_vxlan);
        assert_extract_is_equivalent(&write_capture(tunneled, None), &format!("{name} in VXLAN"));
    }
}

#[test]
fn password_in_an_undecodable_login_frame_is_scrubbed() {
    for name in ["amqp091/double-ack", "amqp10/amqp10-release-loop"] {
        let packets = read_packets(name);
        let has_password = |packet: &Packet| memmem::find(&packet.payload, PASSWORD_PARTS[0].as_bytes()).is_some();
        let login_index = packets.iter().position(has_password).unwrap();
        // The offsets cover the frame header, the method id or descriptor, and the last byte of the frame.
        for offset in (0..14).chain([packets[login_index].payload.len() - 1]) {
            let mut corrupted = packets.clone();
            corrupted[login_index].payload[offset] ^= 0x44;
            let extract = ExtractFile::create(write_packets(&corrupted).path(), &["--all"]);
            for secret in PASSWORD_PARTS {
                assert!(!extract.contains(secret), "{name} with byte {offset} of the login frame corrupted");
            }
        }
    }
}

#[test]
fn invalid_end_marker_is_not_replaced_by_an_identical_later_frame() {
    const HEARTBEAT_FRAME: [u8; 8] = [8, 0, 0, 0, 0, 0, 0, 0xce];
    let mut packets = read_packets("amqp091/healthy-idle");
    let heartbeat = packets.iter_mut().find(|packet| packet.payload == HEARTBEAT_FRAME).unwrap();
    heartbeat.payload[7] ^= 0x44;
    assert_extract_is_equivalent(&write_packets(&packets), "a heartbeat with an invalid end marker");
}

#[test]
fn frames_after_an_invalid_second_protocol_header_are_copied() {
    let mut packets = read_packets("amqp10/amqp10-release-loop");
    let header = packets.iter_mut().find(|packet| packet.payload.starts_with(b"AMQP\x00\x01\x00\x00")).unwrap();
    header.payload[7] ^= 0x44;
    assert_extract_is_equivalent(&write_packets(&packets), "an unknown version in the protocol header after SASL");
}

#[test]
fn proxy_header_in_its_own_segment_is_copied() {
    let mut packets = read_packets("amqp091/double-ack");
    let first_index = packets.iter().position(|packet| !packet.payload.is_empty()).unwrap();
    let proxy_header = b"PROXY TCP4 203.0.113.9 127.0.0.1 40123 5672\r\n";
    // Without the handshake, the client's stream can be extended backward by the length of the PROXY header.
    packets.drain(..first_index);
    let mut proxy_packet = Packet { payload: proxy_header.to_vec(), ..packets[0].clone() };
    proxy_packet.segment.sequence_number = proxy_packet.segment.sequence_number.wrapping_sub(proxy_header.len() as u32);
    packets.insert(0, proxy_packet);
    let capture = write_packets(&packets);
    assert!(ExtractFile::create(capture.path(), &["--all"]).contains("203.0.113.9"));
    assert_extract_is_equivalent(&capture, "a PROXY header in its own segment");
}
