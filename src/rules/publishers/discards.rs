//! Reports publishes that the broker ignores because they follow a close.

use super::PUBLISHES_DISCARDED;
use crate::base::text::format_count;
use crate::base::{PacketRef, Side};
use crate::model::ChannelMode;
use crate::rules::engine::{ChannelContext, Decision};

const COST: &str = "those messages are lost, with no error of their own";

/// Raises `publishes-discarded` if publishes followed the frame for which the broker closed the channel.
pub(super) fn check_publishes_after_error(context: &mut ChannelContext) {
    let channel = context.channel;
    let count = channel.count_discarded_publishes();
    let Some(close) = channel.close.as_ref().filter(|_| count > 0) else { return };
    if let Some((frame, _)) = &close.offending_frame
        && !context.connection.stats[Side::Client].is_gap_free_since(frame.packet_ref)
    {
        let reason = "the frame that caused the close may be in bytes that are missing from the capture";
        context.log_decision(&PUBLISHES_DISCARDED, Decision::Withheld, reason);
        return;
    }
    let mut occurrence = context
        .create_occurrence(format!("{} went to a channel that the broker was closing", format_count(count, "publish")))
        .with_evidence(context.create_close_and_cause_evidence(close))
        .with_evidence(
            channel.last_publish.map(|publish| context.create_publish_evidence(publish, "the last that was discarded")),
        )
        .with_count(count)
        .with_cost(COST);
    if channel.mode == ChannelMode::Confirms {
        occurrence =
            occurrence.with_fix("mend the error that closed the channel, and publish again whatever was not confirmed");
    }
    context.raise_finding(&PUBLISHES_DISCARDED, (), occurrence);
}

/// Raises `publishes-discarded` for the discarded publish that began with `first_frame`, if it follows the client's own
/// close. After any other close, the finding about that close covers it.
pub(super) fn check_publish_after_own_close(context: &mut ChannelContext, first_frame: PacketRef) {
    let connection = context.connection;
    // In AMQP 0-9-1, `channel-not-open` reports a frame that follows `channel.close-ok`.
    let channel_close =
        context.channel.close.as_deref().filter(|_| context.channel.ended.is_none() || connection.is_v10());
    let mut closes = connection.close.iter().chain(channel_close);
    let Some(close) = closes.find(|close| close.sender == Side::Client && close.packet_ref <= first_frame) else {
        return;
    };
    let method_name = close.method.get_name();
    context.raise_finding_with(&PUBLISHES_DISCARDED, method_name, |context| {
        context
            .create_occurrence(format!("the client published after its own {method_name}"))
            .with_evidence([
                context.create_close_evidence(close),
                context.create_publish_evidence(first_frame, "the first that was discarded"),
            ])
            .with_cost(COST)
            .with_fix(
                "close only after the last publish is written: look for a forked process that shares the socket and \
                 closes it on exit, for another thread that closes it, and for a close that overtakes buffered writes",
            )
    });
}
