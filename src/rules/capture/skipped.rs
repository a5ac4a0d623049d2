//! Adds the packets and flows that the decoder skipped to the coverage, and raises a note for each.

use super::coverage::{Coverage, LINK_TYPE_ADVICE, format_exclusion_advice};
use super::declarations::{CAPTURE_GAP, ENCRYPTED, NOT_DECODED, SNAPLEN};
use super::flow_table::FlowGroup;
use crate::base::Side;
use crate::capture::DissectionError;
use crate::rules::engine::RuleContext;
use crate::stream::GapCause;
use crate::wire::FlowContent;

/// Reports the current packet, whose dissection failed with `error`.
#[inline(never)]
pub fn report_packet(context: &mut RuleContext, coverage: &mut Coverage, error: DissectionError) {
    let (rule, count, fix) = match error {
        DissectionError::Truncated => (&SNAPLEN, &mut coverage.truncated_packets, SNAPLEN.fix),
        _ => (&NOT_DECODED, &mut coverage.undissected_packets, LINK_TYPE_ADVICE),
    };
    *count += 1;
    context.raise_finding_with(rule, error, |context| {
        let message = match error {
            DissectionError::Truncated => "packets were cut off before the end of their headers".into(),
            DissectionError::Malformed => "packets have an invalid link-layer, IP or TCP header".into(),
            DissectionError::UnsupportedLinkType(code) => format!("packets of link type {code} are not decoded"),
            DissectionError::UnsupportedEtherType(code) => format!("packets of EtherType {code:#06x} are not decoded"),
        };
        context
            .create_occurrence(message)
            .with_evidence([context.create_current_packet_evidence(Side::Client, "packet", "the first")])
            .with_cost("nothing in them is seen")
            .with_fix(fix)
    });
}

/// Reports flows that count as AMQP, but were not decoded.
pub fn report_flows(context: &mut RuleContext, coverage: &mut Coverage, &FlowGroup { flow, count }: &FlowGroup) {
    let server = flow.endpoints[Side::Broker];
    let exclusion = format_exclusion_advice([server.port]);
    let (rule, message, fix) = match flow.content {
        FlowContent::Empty | FlowContent::OtherProtocol | FlowContent::Excluded => return,
        FlowContent::Older => return coverage.older_connections += count,
        FlowContent::Encapsulated(encapsulation) => {
            coverage.not_decoded += count;
            let message = format!("a connection to {server} carries AMQP inside {encapsulation}, which is not decoded");
            let fix = format!("connect directly over TCP; to ignore it, pass `--exclude-port {}`", server.port);
            (&NOT_DECODED, message, fix)
        }
        FlowContent::Encrypted { .. } | FlowContent::EncryptedTunnel { .. } => {
            coverage.encrypted += count;
            coverage.encrypted_ports.insert(server.port);
            let route =
                if matches!(flow.content, FlowContent::Encrypted { .. }) { "to" } else { "through the proxy at" };
            let message = format!("a TLS connection {route} {server} may be AMQP, and was not decrypted");
            (&ENCRYPTED, message, format!("{}; {exclusion}", ENCRYPTED.fix))
        }
        FlowContent::Missing { length, cause: GapCause::Lost } => {
            coverage.gaps += count;
            coverage.lost_bytes += length;
            let message = format!("the payload of a connection to {server} is missing");
            (&CAPTURE_GAP, message, format!("{}; {exclusion}", CAPTURE_GAP.fix))
        }
        FlowContent::Missing { length, cause: GapCause::SnapLength } => {
            coverage.truncated_bytes += length;
            let message = format!("the payload of a connection to {server} was cut off by the snap length");
            (&SNAPLEN, message, format!("{}; {exclusion}", SNAPLEN.fix))
        }
        FlowContent::Unidentified => {
            coverage.not_decoded += count;
            let message = format!("no frame was found in a connection to {server}");
            (&NOT_DECODED, message, format!("capture both directions, from before the client connects; {exclusion}"))
        }
    };
    let grouping_key = (server, std::mem::discriminant(&flow.content));
    let evidence = context.create_packet_evidence(flow.first_packet, Side::Client, "packet", "the connection's first");
    let mut occurrence = context
        .create_occurrence(message)
        .with_evidence([evidence])
        .with_count(count)
        .with_cost("none of its frames is seen")
        .with_fix(fix);
    occurrence.subject.address = Some(flow.endpoints[Side::Client]);
    context.raise_finding(rule, grouping_key, occurrence);
}
