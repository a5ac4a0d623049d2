//! The entry point of `wire`: a [`StreamHandler`] that decodes every stream of a source.

use tracing::info;

use super::body::Body;
use super::context::{BrokerEndpoints, DecoderContext};
use super::conversation::Conversation;
use super::layered_stream::{LayeredStream, TransformContexts};
use super::sink::FrameSink;
use crate::base::{Limit, PacketRef, Side, Timestamp};
use crate::stream::{DetectionState, StreamEvent, StreamHandler, StreamInfo};

/// The configuration of a [`Decoder`].
#[derive(Clone, Debug, Default)]
pub struct DecoderOptions {
    /// The broker ports in addition to 5671 and 5672.
    pub ports: Vec<u16>,
    /// The server ports whose streams are ignored.
    pub excluded_ports: Vec<u16>,
    /// The number of bytes to retain from the start of each body. At least [`Body::AFFIX_LENGTH`] are retained.
    pub body_prefix_length: usize,
    /// Whether to ignore streams whose start the source did not observe.
    pub only_new_connections: bool,
}

/// Detects AMQP in the streams of a source, and passes the decoded frames to the sink `S`.
pub struct Decoder<S> {
    pub sink: S,
    brokers: BrokerEndpoints,
    body_prefix_length: usize,
    excluded_ports: Vec<u16>,
    only_new_connections: bool,
    transform_contexts: TransformContexts,
}

impl<S: FrameSink> Decoder<S> {
    pub fn new(sink: S, options: DecoderOptions) -> Self {
        Self {
            sink,
            brokers: BrokerEndpoints::new(options.ports),
            body_prefix_length: options.body_prefix_length.max(Body::AFFIX_LENGTH),
            excluded_ports: options.excluded_ports,
            only_new_connections: options.only_new_connections,
            transform_contexts: TransformContexts::default(),
        }
    }

    /// Parses `text`, the next part of a TLS key log, and returns the number of secrets in it. A stream that waits for
    /// a key resumes at its next event or retry.
    ///
    /// TLS on ports other than AMQP ports is followed only after the first call, so call this for an empty log too.
    pub fn append_key_log(&mut self, text: &[u8]) -> usize {
        let key_log = &mut self.transform_contexts.transform.key_log;
        let secret_count = key_log.append_text(text);
        if key_log.take_overflow() {
            info!(limit = ?Limit::TlsSecrets, "oldest TLS secrets evicted at a limit");
            self.sink.handle_limit_reached(Limit::TlsSecrets, None);
        }
        secret_count
    }

    /// Borrows the state of the conversations and that of the transforms separately.
    #[inline]
    fn split_contexts(&mut self) -> (DecoderContext<'_, S>, &mut TransformContexts) {
        let Self { sink, brokers, body_prefix_length, transform_contexts, .. } = self;
        (DecoderContext { sink, brokers, body_prefix_length: *body_prefix_length }, transform_contexts)
    }
}

impl<S: FrameSink> StreamHandler for Decoder<S> {
    type Stream = LayeredStream<S::Connection>;

    fn open_stream(&mut self, info: &StreamInfo) -> Self::Stream {
        let mut conversation = Conversation::new(info, &self.brokers);
        let Self { sink, brokers, body_prefix_length, .. } = self;
        let context = &mut DecoderContext { sink, brokers, body_prefix_length: *body_prefix_length };
        conversation.apply_selection(context, &self.excluded_ports, self.only_new_connections);
        LayeredStream::new(conversation)
    }

    #[inline(always)]
    fn handle_event(
        &mut self,
        stream: &mut Self::Stream,
        direction: Side,
        packet_ref: PacketRef,
        event: StreamEvent<'_>,
    ) {
        let (context, transform_contexts) = self.split_contexts();
        stream.handle_event(context, transform_contexts, direction, packet_ref, event);
    }

    #[inline]
    fn get_detection_state(stream: &Self::Stream) -> DetectionState {
        stream.get_detection_state()
    }

    #[inline]
    fn is_waiting(stream: &Self::Stream) -> bool {
        stream.is_waiting()
    }

    fn retry_stream(&mut self, stream: &mut Self::Stream, now: Timestamp) {
        let (context, transform_contexts) = self.split_contexts();
        stream.retry_transforms(context, transform_contexts, now);
    }

    fn close_stream(&mut self, stream: Self::Stream) {
        let (context, transform_contexts) = self.split_contexts();
        stream.close(context, transform_contexts);
    }

    fn handle_limit_reached(&mut self, limit: Limit, packet_ref: Option<PacketRef>) {
        self.sink.handle_limit_reached(limit, packet_ref);
    }
}
