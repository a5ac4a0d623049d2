//! The reasons for which a peer closes a connection, a channel or a link.

/// The reason for a close. Two errors have the same cause if the same change avoids both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CloseCause {
    /// The close reports no error.
    Normal,

    // Deliveries and timeouts.
    /// The client settled a delivery tag that was not outstanding.
    UnknownTag,
    /// A delivery was unsettled for longer than the broker's consumer timeout.
    AckTimeout,
    /// The AMQP 1.0 idle timeout expired.
    IdleTimeout,

    // Framing.
    FrameTooLarge,
    BadFrameEnd,
    Undecodable,
    UnexpectedFrame,
    ChannelNotOpen,
    /// An AMQP 1.0 frame names a link that is not attached.
    UnattachedHandle,

    // Authentication and authorization.
    LoginRefused,
    UnknownMechanism,
    CredentialExpired,
    SecretRefused,
    AuthBackendError,
    MissingVhost,
    VhostPermission,
    ResourcePermission,
    TopicPermission,

    // Topology.
    MissingQueue,
    MissingExchange,
    /// The text does not say whether a queue or an exchange is missing.
    MissingEntity,
    /// The queue name is empty, and the channel has declared no queue for it to refer to.
    EmptyQueueName,
    QueueUnavailable,
    /// The queue of an attached AMQP 1.0 link was deleted.
    QueueDeleted,
    /// The queue is exclusive to another connection.
    ExclusiveQueue,
    ExclusiveConsumer,
    ProtectedQueue,
    ReservedName,
    PredeclaredExchange,
    InternalExchange,
    /// A queue or an exchange was declared again with different properties.
    Inequivalent,
    InvalidArgument,
    /// The queue's type does not support an argument.
    UnsupportedArgument,
    /// The queue's type requires a durable, named queue that is neither exclusive nor auto-delete.
    UnsupportedQueueFlag,
    TransientQueueDenied,
    UnknownExchangeType,
    /// A deletion with `if-unused` or `if-empty` was refused, because its condition is false.
    DeleteConditionFailed,
    DeleteConditionUnsupported,
    InvalidAddress,

    // Publishing.
    MessageTooLarge,
    UserIdMismatch,
    InvalidExpiration,
    InvalidHeader,
    ImmediateFlag,
    MissingReplyConsumer,
    InvalidReplyConsumer,
    NotTransactional,
    /// The client tried to use both confirms and transactions on one channel.
    ChannelModeConflict,
    CommitFailed,

    // Consuming.
    GlobalPrefetch,
    PrefetchSize,
    /// A stream's consumer has no prefetch limit or uses automatic acks.
    InvalidStreamConsumer,
    NoLocalReplica,
    GetUnsupported,
    PurgeUnsupported,
    DuplicateConsumerTag,
    RecoverWithoutRequeue,
    ChannelFlow,

    // The broker's limits and its operation.
    ConnectionLimit,
    ChannelLimit,
    ConsumerLimit,
    /// The broker has reached its limit on queues or on exchanges.
    TopologyLimit,
    /// The node is shutting down or entering maintenance mode.
    Shutdown,
    ClosedByOperator,
    VhostDown,
    MetadataTimeout,
    InternalError,
    Other,
}
