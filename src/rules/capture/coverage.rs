//! The account of the traffic that is or may be AMQP and was not analyzed. Every output derives completeness from it.
//!
//! Each packet is dissected to TCP, identified as another protocol, or counted here. Each TCP flow becomes a
//! connection, is shown not to be AMQP, or is counted here. So are the bytes of a connection that yield no frame.

use std::collections::BTreeSet;

use super::declarations::{CAPTURE_GAP, ENCRYPTED, FILE_CUT_SHORT, LIMIT_REACHED, ONE_SIDED, SNAPLEN};
use crate::base::text::{HumanBytes, format_count, join_items};

pub const LINK_TYPE_ADVICE: &str = "capture on an Ethernet or loopback interface, or on `any`";
const NOT_DECODED_ADVICE: &str = "follow the `not-decoded` note of `amqpscope report`";
/// The number of ports that a description names. The findings and the JSON output have all of them.
const MAX_LISTED_PORTS: usize = 8;

// Doc comments on this type are published in the JSON schema.
/// Counts of the AMQP traffic that could not be analyzed, by cause.
#[derive(Clone, Debug, Default, serde::Serialize, schemars::JsonSchema)]
pub struct Coverage {
    /// The number of connections whose handshake is not in the capture.
    #[serde(rename = "joined_late")]
    pub midstream_connections: u64,
    /// The number of connections to a broker that were ignored because they are older than the wrapped command.
    pub older_connections: u64,
    /// The number of connections in RabbitMQ's stream protocol, which is not AMQP and is not decoded.
    pub stream_connections: u64,
    pub gaps: u64,
    pub lost_bytes: u64,
    /// The number of bytes that the snap length truncated.
    pub truncated_bytes: u64,
    /// The number of packets that the snap length truncated inside their headers.
    pub truncated_packets: u64,
    /// The number of packets with an unsupported link type or encapsulation, or with an invalid header.
    pub undissected_packets: u64,
    /// The number of packets that the kernel or the interface dropped.
    pub dropped_packets: u64,
    /// The number of connections of which only one direction was captured.
    pub one_sided: u64,
    /// The number of connections that could not be decrypted.
    pub encrypted: u64,
    /// The server ports, other than AMQP ports, of the connections in `encrypted`.
    pub encrypted_ports: BTreeSet<u16>,
    /// The number of connections whose AMQP version or encapsulation is not decoded, or that have bytes in which no
    /// frame was found.
    pub not_decoded: u64,
    pub files_cut_short: u64,
    /// The descriptions of the resource limits that were reached. Traffic beyond a limit was not analyzed.
    pub limits_reached: BTreeSet<&'static str>,
}

/// A reason why the capture is incomplete.
pub struct Deficiency {
    pub description: String,
    /// An instruction that avoids the deficiency.
    pub advice: String,
}

impl Coverage {
    pub fn is_complete(&self) -> bool {
        self.list_deficiencies().is_empty()
    }

    /// Lists each reason why `check` cannot verify the complete run.
    pub fn list_deficiencies(&self) -> Vec<Deficiency> {
        // The pattern has no `..`, so a new counter does not compile until it is listed or explicitly exempted.
        let Self {
            midstream_connections: _,
            older_connections: _,
            stream_connections: _,
            gaps,
            lost_bytes,
            truncated_bytes,
            truncated_packets,
            undissected_packets,
            dropped_packets,
            one_sided,
            encrypted,
            ref encrypted_ports,
            not_decoded,
            files_cut_short,
            ref limits_reached,
        } = *self;
        let mut deficiencies = Vec::new();
        let mut add = |description, advice: &str| deficiencies.push(Deficiency { description, advice: advice.into() });
        if gaps > 0 {
            add(format!("{} lost in {}", HumanBytes(lost_bytes), format_count(gaps, "gap")), CAPTURE_GAP.fix);
        }
        if truncated_bytes > 0 {
            add(format!("{} cut off by the snap length", HumanBytes(truncated_bytes)), SNAPLEN.fix);
        }
        let (encrypted_predicate, encrypted_advice) = describe_encryption(encrypted_ports);
        for (count, noun, predicate, advice) in [
            (dropped_packets, "packet", "dropped by the kernel", CAPTURE_GAP.fix),
            (truncated_packets, "packet", "cut off inside the headers", SNAPLEN.fix),
            (undissected_packets, "packet", "not decoded", LINK_TYPE_ADVICE),
            (one_sided, "connection", "in one direction only", ONE_SIDED.fix),
            (encrypted, "connection", &encrypted_predicate, &encrypted_advice),
            (not_decoded, "connection", "not decoded", NOT_DECODED_ADVICE),
            (files_cut_short, "input", "not read to the end", FILE_CUT_SHORT.fix),
        ] {
            if count > 0 {
                add(format!("{} {predicate}", format_count(count, noun)), advice);
            }
        }
        for description in limits_reached {
            add(format!("past the limit on {description}"), LIMIT_REACHED.fix);
        }
        deficiencies
    }

    /// Summarizes the completeness of the capture in one line, with the advice for its first deficiency.
    pub fn format_summary(&self) -> String {
        let remarks = [
            (self.midstream_connections, "connection", "joined midstream"),
            (self.older_connections, "older connection", "ignored"),
            (self.stream_connections, "connection", "in RabbitMQ's stream protocol not decoded"),
        ];
        let remarks = (remarks.into_iter().filter(|&(count, ..)| count > 0))
            .map(|(count, noun, predicate)| format!("{} {predicate}", format_count(count, noun)));
        let deficiencies = self.list_deficiencies();
        let summary = join_items(remarks.chain(deficiencies.iter().map(|item| item.description.clone())), ", ");
        match deficiencies.first() {
            Some(deficiency) => format!("{summary}; next time, {}", deficiency.advice),
            None if summary.is_empty() => "complete".into(),
            None => summary,
        }
    }
}

/// Returns the predicate and the advice for encrypted connections, of which some use the non-AMQP `ports`.
fn describe_encryption(ports: &BTreeSet<u16>) -> (String, String) {
    if ports.is_empty() {
        return ("encrypted".into(), ENCRYPTED.fix.into());
    }
    let listed_ports = ports.iter().copied().take(MAX_LISTED_PORTS);
    let noun = if ports.len() == 1 { "port" } else { "ports" };
    let suffix = if ports.len() > MAX_LISTED_PORTS { " and more" } else { "" };
    let predicate = format!("encrypted (TLS on {noun} {}{suffix})", join_items(listed_ports.clone(), ", "));
    (predicate, format!("{}; {}", ENCRYPTED.fix, format_exclusion_advice(listed_ports)))
}

pub fn format_exclusion_advice(ports: impl IntoIterator<Item = u16>) -> String {
    format!("if it is not AMQP, pass `--exclude-port {}`", join_items(ports, ","))
}
