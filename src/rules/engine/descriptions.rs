//! Builds the evidence and the phrases that several rule groups use in their findings.

use super::context::{ChannelContext, RuleContext};
use super::finding::Evidence;
use crate::base::text::{SanitizedText, format_count};
use crate::base::{PacketRef, Side};
use crate::model::trace::Step;
use crate::model::{
    AmqpMethod, ChannelRef, ClientKey, CloseFrame, Connection, ConsumerId, Delivery, FrameRef, Message, QueueId,
    TcpClose, TextField,
};
use crate::stream::CloseKind;
use crate::wire::v091::MethodId;

/// Evidence is attributed to the event's connection and channel, unless a method documents otherwise.
impl<'a, MaybeConnection, MaybeChannel> RuleContext<'a, MaybeConnection, MaybeChannel> {
    pub fn create_packet_evidence(
        &self,
        packet_ref: PacketRef,
        sender: Side,
        label: &'static str,
        detail: impl Into<String>,
    ) -> Evidence {
        let connection = self.get_connection_number();
        let channel = self.get_channel_number();
        Evidence {
            packet_ref,
            sender,
            connection,
            channel,
            label,
            detail: detail.into(),
            tag: None,
            is_close_method: false,
        }
    }

    /// Returns evidence for the packet that caused the event.
    pub fn create_current_packet_evidence(
        &self,
        sender: Side,
        label: &'static str,
        detail: impl Into<String>,
    ) -> Evidence {
        self.create_packet_evidence(self.packet_ref, sender, label, detail)
    }

    pub fn create_frame_evidence(&self, sender: Side, frame: &FrameRef) -> Evidence {
        let evidence = self.create_packet_evidence(frame.packet_ref, sender, frame.method.get_name(), &frame.detail);
        Evidence { tag: frame.tag, ..evidence }
    }

    pub fn create_close_evidence(&self, close: &CloseFrame) -> Evidence {
        let evidence =
            self.create_packet_evidence(close.packet_ref, close.sender, close.method.get_name(), close.to_string());
        Evidence {
            is_close_method: matches!(
                close.method,
                AmqpMethod::V091(MethodId::ConnectionClose | MethodId::ChannelClose)
            ),
            ..evidence
        }
    }

    /// Returns evidence for the frame that caused `close`, if it is known, and then `close`.
    pub fn create_close_and_cause_evidence(&self, close: &CloseFrame) -> Vec<Evidence> {
        let cause = close.offending_frame.as_ref().map(|(frame, channel_number)| {
            self.create_frame_evidence(Side::Client, frame).with_channel(*channel_number)
        });
        cause.into_iter().chain([self.create_close_evidence(close)]).collect()
    }

    pub fn create_tcp_close_evidence(&self, tcp_close: TcpClose, detail: impl Into<String>) -> Evidence {
        let label = if tcp_close.kind == CloseKind::Fin { "TCP FIN" } else { "TCP RST" };
        self.create_packet_evidence(tcp_close.packet_ref, tcp_close.sender, label, detail)
    }

    /// Returns evidence for `step`, attributed to the channel on which the step occurred.
    pub fn create_step_evidence(&self, step: &Step) -> Evidence {
        let sender = if step.kind.is_sent_by_client() { Side::Client } else { Side::Broker };
        let tag = step.get_tag().map(|tag| format!(", tag {tag}")).unwrap_or_default();
        let queue_name = self.model.topology.get_queue_name(step.queue);
        let queue = queue_name.map(|name| format!(", queue {name:?}")).unwrap_or_default();
        let detail = format!("{}{tag}{queue}", step.kind.get_name());
        let label = step.get_method_name().unwrap_or("(inferred)");
        let evidence = self.create_packet_evidence(step.packet_ref, sender, label, detail);
        Evidence { tag: step.get_tag(), ..evidence.with_channel_ref(step.channel_ref) }
    }

    /// Returns [`Self::describe_queue_by_id`] for the queue of a consumer.
    pub fn describe_queue(&self, consumer_id: ConsumerId) -> String {
        self.describe_queue_by_id(self.get_queue_id(consumer_id))
    }

    /// Returns `queue "name"`, or describes the queue by what it receives if the name is unknown.
    pub fn describe_queue_by_id(&self, queue_id: Option<QueueId>) -> String {
        let topology = &self.model.topology;
        if let Some(name) = topology.get_queue_name(queue_id) {
            return format!("queue {name:?}");
        }
        let routes = topology.get_anonymous_queue(queue_id).map(|queue| queue.format_routes()).unwrap_or_default();
        if routes.is_empty() { "its queue".into() } else { format!("the queue that receives \"{routes}\"") }
    }

    /// Returns the client that owns `channel_ref`. Its `Display` form is the client's name in reports.
    pub fn get_client_key(&self, channel_ref: ChannelRef) -> &'a ClientKey {
        &self.model.clients[channel_ref.client]
    }
}

impl<'a, MaybeChannel> RuleContext<'a, &'a Connection, MaybeChannel> {
    /// Selects the text that matches the protocol version of the connection.
    pub fn select_by_protocol(&self, v091_text: &'static str, v10_text: &'static str) -> &'static str {
        if self.connection.is_v10() { v10_text } else { v091_text }
    }

    /// Returns evidence for the last frame from `sender`, not counting content headers and bodies.
    pub fn create_last_frame_evidence(&self, sender: Side, detail: impl Into<String>) -> Option<Evidence> {
        let (packet_ref, kind) = self.connection.stats[sender].last_frame?;
        Some(self.create_packet_evidence(packet_ref, sender, kind.get_name(), detail))
    }

    /// Returns evidence for the frame in which the client stated its limits and its heartbeat timeout.
    pub fn create_tune_frame_evidence(&self) -> Option<Evidence> {
        self.connection.handshake.tune_frame.as_ref().map(|frame| self.create_frame_evidence(Side::Client, frame))
    }

    /// Returns evidence for `delivery` with its tag, followed by `detail_suffix`.
    pub fn create_delivery_evidence(&self, delivery: &Delivery, detail_suffix: &str) -> Evidence {
        let is_polled = self.model.consumers.get(delivery.consumer).is_some_and(|consumer| consumer.is_polling);
        let label = self.select_by_protocol(if is_polled { "basic.get-ok" } else { "basic.deliver" }, "transfer");
        let detail = format!("tag {}{detail_suffix}", delivery.tag);
        self.create_packet_evidence(delivery.packet_ref, Side::Broker, label, detail).with_tag(delivery.tag)
    }

    pub fn create_publish_evidence(&self, packet_ref: PacketRef, detail: impl Into<String>) -> Evidence {
        let label = self.select_by_protocol("basic.publish", "transfer");
        self.create_packet_evidence(packet_ref, Side::Client, label, detail)
    }

    /// Returns `summary`, followed by the number of deliveries that the end of the connection requeued.
    pub fn describe_disconnect_cost(&self, summary: &str) -> String {
        append_requeued_count(summary, self.count_unacked_on_connection())
    }
}

impl ChannelContext<'_> {
    /// Describes the close of the channel and the number of deliveries that it requeued.
    pub fn describe_channel_close_cost(&self) -> String {
        append_requeued_count("the channel was closed", self.model.count_known_unacked(self.channel))
    }
}

fn append_requeued_count(summary: &str, requeued_count: u64) -> String {
    match requeued_count {
        0 => summary.into(),
        _ => format!("{summary}, and {} went back to the queue", format_count(requeued_count, "unacked delivery")),
    }
}

/// Returns `message "id"`, or `one message` if `message` has no message id.
pub fn describe_message(message: &Message) -> String {
    match message.get_text(TextField::MessageId) {
        [] => "one message".into(),
        message_id => format!("message \"{}\"", SanitizedText(message_id)),
    }
}
