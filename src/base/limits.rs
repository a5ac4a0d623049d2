//! The resource limits past which input is refused, skipped or analyzed incompletely.
//!
//! Exceeding [`Limit::Files`] is an error, and exceeding [`Limit::PacketSize`] ends the file as a corrupt record does.
//! Every other limit raises the `limit-reached` finding. The table in `docs/limits.md` is generated from this one.
//!
//! Bounds on retained history, caches, search effort and display size are not listed here. Each is a constant in the
//! module that enforces it.

use super::text::{HumanBytes, HumanCount};

const MIB: usize = 1 << 20;

/// Defines [`Limit`] from rows of the form `Variant = value, formatter, description, consequence;`.
macro_rules! limits {
    ($($variant:ident = $value:expr, $formatter:ident, $description:literal, $consequence:literal;)*) => {
        /// A resource limit that a capture can reach.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Limit { $($variant),* }

        impl Limit {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Returns the maximum, in bytes for a size and otherwise as a count.
            pub const fn get_value(self) -> usize {
                match self { $(Self::$variant => $value),* }
            }

            /// Formats the maximum with its unit, such as `16 MiB` or `4,096`.
            pub fn format_value(self) -> String {
                match self { $(Self::$variant => $formatter(self.get_value() as u64).to_string()),* }
            }

            /// Returns the user-facing name of the limited resource.
            pub fn get_description(self) -> &'static str {
                match self { $(Self::$variant => $description),* }
            }

            /// Returns the user-facing description of what happens when the limit is exceeded.
            pub fn get_consequence(self) -> &'static str {
                match self { $(Self::$variant => $consequence),* }
            }
        }
    };
}

limits! {
    Files = 65_535, HumanCount, "capture files in one run", "the run is refused";
    PacketSize = 16 * MIB, HumanBytes, "size of one packet record", "the rest of the file is not read";
    DecompressionRatio = 5_000, HumanCount, "decompressed bytes for each compressed byte, after the first GiB",
        "the rest of the file is not read";
    Fragments = 4_096, HumanCount, "IP datagrams waiting for fragments", "the oldest is discarded, which causes a gap";
    UnknownFlows = 65_536, HumanCount, "TCP flows not known to be AMQP",
        "the oldest is evicted; if it is AMQP, it is decoded midstream from its next packet";
    Servers = 65_536, HumanCount, "server endpoints of brokers, or of TCP flows that could not be identified",
        "further flows cannot be ruled out as AMQP";
    Connections = 200_000, HumanCount, "open AMQP connections",
        "those idle longest are evicted, and decoded midstream if they resume";
    FlowBuffer = 32 * MIB, HumanBytes, "bytes of one flow waiting behind a hole", "the hole is treated as a gap";
    TotalFlowBuffers = 128 * MIB, HumanBytes, "bytes of all flows waiting behind holes",
        "the holes are treated as gaps";
    TlsSecrets = 500_000, HumanCount, "secrets from TLS key logs",
        "the oldest are evicted, and their connections stay encrypted";
    FrameSize = 16 * MIB, HumanBytes, "size of a frame other than a body", "the frame is skipped";
    NestingDepth = 64, HumanCount, "depth of nested tables and arrays", "the frame is skipped";
    Transfers = 4_096, HumanCount, "unfinished AMQP 1.0 deliveries in one direction of a connection",
        "further messages of several frames are counted, but not read";
    Channels = 250_000, HumanCount, "open channels", "frames on further channels are counted, but not analyzed";
    Consumers = 250_000, HumanCount, "consumers", "deliveries to further consumers belong to no queue";
    PendingRequests = 10_000, HumanCount, "requests on one channel that await a response",
        "the oldest is dropped, and its declaration, binding or consumer stays unknown";
    Links = 65_536, HumanCount, "AMQP 1.0 links in one session", "frames on further links are counted, but not analyzed";
    UnsettledTags = 4_000_000, HumanCount, "unsettled delivery tags and unconfirmed publishes",
        "the channel that adds more discards its tags, and its settlements are no longer checked";
    Clients = 10_000, HumanCount, "distinct clients", "further clients are counted as one";
    Topology = 250_000, HumanCount, "queues, exchanges and bindings", "further ones stay unknown";
    PendingMessages = 1_000_000, HumanCount, "pending messages and unanswered requests, besides the latest 262,144",
        "waits and round trips are measured on a sample, and their budgets cannot pass";
    TraceMemory = 256 * MIB, HumanBytes, "memory for unfinished traces in `messages` and the UI",
        "the oldest are listed early, and later steps separately; no count or latency changes";
    IncidentConnections = 100_000, HumanCount, "connections in incidents",
        "further losses and reconnects belong to no incident";
    Findings = 1_000, HumanCount, "distinct findings of one rule", "further ones are added to the count of the last";
}

impl Limit {
    /// Returns whether exceeding this limit leaves AMQP traffic unanalyzed, in which case `check`, `snapshot` and
    /// `diff` treat the capture as incomplete.
    pub fn affects_coverage(self) -> bool {
        !matches!(
            self,
            Self::UnknownFlows
                | Self::TlsSecrets
                | Self::Fragments
                | Self::PendingMessages
                | Self::TraceMemory
                | Self::IncidentConnections
                | Self::Findings
        )
    }
}
