//! The advice for each cause of a close.

use crate::base::Side;
use crate::model::{CloseCause, CloseFrame};

/// Returns the advice for `close`, or `None` if its cause has nothing more specific than its rule's default.
pub(super) fn select_close_fix(close: &CloseFrame) -> Option<&'static str> {
    use CloseCause::*;
    if close.sender == Side::Client {
        return Some("look in the client's log for the exception that made it close");
    }
    Some(match close.get_cause() {
        // Other rules report these causes when they close what those rules expect.
        UnknownTag | AckTimeout | IdleTimeout | LoginRefused | Inequivalent => return None,
        FrameTooLarge | BadFrameEnd | UnexpectedFrame | ChannelNotOpen => return None,
        Normal | Other => return None,
        Undecodable => "the broker could not decode what the client sent: check the message, and upgrade the library",
        UnattachedHandle => "stop using a link once it has been detached",

        UnknownMechanism => "use a SASL mechanism that the broker offers, or enable this one in `auth_mechanisms`",
        CredentialExpired => "renew the token on the open connection before it expires",
        SecretRefused => "send a valid token for the same user; the broker's log has the reason",
        AuthBackendError => "look at the broker's authorization backend, which failed to check the permission",
        MissingVhost => "create the virtual host, or correct its name; in a URI, `/` is written `%2F`",
        VhostPermission => "give the user access to that virtual host, with `rabbitmqctl set_permissions -p VHOST`",
        ResourcePermission => "give the user that permission, with `rabbitmqctl set_permissions`",
        TopicPermission => "allow that routing key for the user, with `rabbitmqctl set_topic_permissions`",

        MissingQueue => {
            "declare the queue before using it, or correct its name; an auto-delete queue may be gone by now"
        }
        MissingExchange => {
            "declare the exchange before using it, or correct its name; an auto-delete exchange goes with its last \
             binding"
        }
        MissingEntity => "declare the queue or exchange before using it, or correct its name",
        EmptyQueueName => {
            "pass the queue's name: an empty one means the last queue that was declared on the same channel"
        }
        QueueUnavailable => {
            "the queue exists but is unavailable: look at the nodes that host it, and retry; a quorum queue survives \
             the loss of one node"
        }
        QueueDeleted => "detach the link before its queue is deleted, or keep the queue",
        ExclusiveQueue => {
            "an exclusive queue belongs to the connection that declared it; use that connection, give each connection \
             a queue of its own, or declare it without `exclusive` everywhere"
        }
        ExclusiveConsumer => {
            "an exclusive consumer cannot share its queue; cancel the other consumer, or consume without `exclusive`"
        }
        ProtectedQueue => "delete the shovel or other entity that owns the queue",
        ReservedName => "choose a name that does not start with `amq.`",
        PredeclaredExchange => {
            "use an exchange of your own: the broker's exchanges cannot be deleted, and the default exchange, which \
             already routes by queue name, cannot be declared or bound"
        }
        InternalExchange => "publish to an exchange that is bound to this one, or declare it without `internal`",
        InvalidArgument => "correct the type or the value of that argument; a number must not be sent as a string",
        UnsupportedArgument => "remove that argument, or choose a queue type that supports it with `x-queue-type`",
        UnsupportedQueueFlag => {
            "a quorum queue or a stream must be named and durable, and neither exclusive nor auto-delete; declare it \
             so, or set `x-queue-type` to `classic`"
        }
        TransientQueueDenied => "make the queue durable or exclusive",
        UnknownExchangeType => "correct the exchange type, or enable the plugin or feature that provides it",
        DeleteConditionFailed => {
            "the broker deleted nothing, as `if-unused` or `if-empty` requested; wait until that holds, or omit the flag"
        }
        DeleteConditionUnsupported => "delete a quorum queue without `if-unused` and `if-empty`",
        InvalidAddress => {
            "use an address such as `/queues/NAME` or `/exchanges/NAME/KEY`, with its parts percent-encoded"
        }

        MessageTooLarge => "send smaller messages, or raise the broker's `max_message_size`",
        UserIdMismatch => "set `user_id` to the user that logged in, or leave it out",
        InvalidExpiration => "give `expiration` as a string of whole milliseconds",
        InvalidHeader => "correct the type of that header; `CC` and `BCC` must be arrays of strings",
        ImmediateFlag => "publish without `immediate`; an expiration of 0 has a similar effect",
        MissingReplyConsumer => {
            "consume `amq.rabbitmq.reply-to` on the channel that publishes, before the first request"
        }
        InvalidReplyConsumer => "consume `amq.rabbitmq.reply-to` once per channel, in no-ack mode, and do not bind it",
        NotTransactional => "send tx.select on the channel before tx.commit or tx.rollback",
        ChannelModeConflict => "use either confirms or transactions on one channel",
        CommitFailed => "a queue refused a message of the transaction: look for a full or unavailable queue",

        GlobalPrefetch => {
            "send basic.qos without `global`, since this type of queue has only a limit for each consumer"
        }
        PrefetchSize => "set `prefetch_size` to 0, and limit the consumer with `prefetch_count`",
        InvalidStreamConsumer => "a stream needs manual acks and a prefetch limit: send basic.qos before basic.consume",
        NoLocalReplica => "connect to a node that has a replica of the stream, or add a replica on this one",
        GetUnsupported => "subscribe with basic.consume, since this queue does not support basic.get",
        PurgeUnsupported => "a stream cannot be purged: delete it, or set its retention with `x-max-age`",
        DuplicateConsumerTag => "give each consumer on a channel its own tag, or let the broker choose",
        RecoverWithoutRequeue => "send basic.recover with `requeue`",
        ChannelFlow => "pause a consumer with basic.cancel, since the broker does not support channel.flow",

        ConnectionLimit => "close the connections that are no longer in use, or raise that limit on the broker",
        ChannelLimit => "close the channels that are no longer in use, or raise the limit on both sides",
        ConsumerLimit => "cancel the consumers that are no longer in use, or raise `consumer_max_per_channel`",
        TopologyLimit => "delete the queues or exchanges that are no longer in use, or raise that limit on the broker",
        Shutdown => "if this shutdown or maintenance was not planned, look in the node's log",
        ClosedByOperator => "if this close was not planned, find the operator or tool that made it in the broker's log",
        VhostDown => "look in the broker's log for why the virtual host is down, and run `rabbitmqctl restart_vhost`",
        MetadataTimeout => "check that a majority of the cluster's nodes is running and reachable, and retry",
        InternalError => "look in the broker's log for the error at this time",
    })
}
