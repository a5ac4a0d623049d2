//! The rules about the capture itself.

use crate::rules::engine::declare_rules;

declare_rules! {
    JOINED_MIDSTREAM = "joined-midstream", Note, Capture, nondeterministic {
        when: "A connection's AMQP handshake is not in the capture.",
        why: "Its name, limits, queues and ack modes are unknown until the wire shows them, and only what can be \
              proven from there on is judged. Connections live for weeks, so this is the usual case.",
        fix: "for the full picture, start the capture before the client; `--broker URL` supplies most of the setup",
    }
    CAPTURE_GAP = "capture-gap", Note, Capture, nondeterministic {
        when: "Bytes are missing from a connection, or the kernel dropped packets.",
        why: "The peers had those bytes, but the capture does not. Nothing is claimed that rests on their absence, so \
              a fault may go unreported.",
        fix: "capture with a larger buffer and a narrower filter, as in `tcpdump -B 65536 -w FILE port 5672`",
    }
    ONE_SIDED = "one-sided", Note, Capture, nondeterministic {
        when: "Only one direction of a connection was captured.",
        why: "Every check that needs both sides is off: tags, confirms and heartbeats. A filter such as `dst port`, a \
              mirror of one direction or an asymmetric route does this.",
        fix: "capture both directions: filter with `port 5672`, and not with `src port` or `dst port`",
    }
    SNAPLEN = "snaplen", Note, Capture, nondeterministic {
        when: "Packets were truncated.",
        why: "A packet usually holds several frames, so those after the cut are lost, and not just the end of a body.",
        fix: "capture whole packets, with `tcpdump -s 0`",
    }
    FILE_CUT_SHORT = "file-cut-short", Note, Capture, nondeterministic {
        when: "The file ends inside a packet, or is damaged from some point on.",
        why: "It was copied while it was being written, its writer was killed, or a transfer changed it. Everything \
              before that point is read.",
        fix: "stop the capture with Ctrl-C before copying the file, and copy it as binary",
    }
    ENCRYPTED = "encrypted", Note, Capture, nondeterministic {
        when: "There is TLS with no key for it: on an AMQP port, or on another port of a broker's address unless its \
               ALPN extension names another protocol.",
        why: "Only endpoints, volume and how the connection ended can be seen. The broker's private key is of no use; \
              it takes the secrets that the client or the broker logs for each connection.",
        fix: "have the client write a key log, often by setting SSLKEYLOGFILE, and pass it with `--keylog FILE`",
    }
    NOT_DECODED = "not-decoded", Note, Capture, nondeterministic {
        when: "Traffic that is or may be for a broker is not decoded: AMQP 0-10, AMQP inside WebSocket or a proxy tunnel, \
               RabbitMQ streams, bytes in which no frame is found, or packets of an unsupported link type. It is also \
               raised for AMQP 1.0 transactions.",
        why: "That traffic is left out of every count and verdict. Of a transaction, only the commit or rollback is.",
        fix: "use Wireshark for this traffic",
    }
    LIMIT_REACHED = "limit-reached", Note, Capture, nondeterministic {
        when: "One of the analyzer's own limits is reached.",
        why: "Every table has a limit, so that no capture can use up the machine's memory. The finding says which one, \
              and what was left out.",
        fix: "analyse a narrower capture: a shorter time, one host or one port",
    }
}
