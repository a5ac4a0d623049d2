// Scenarios for the RabbitMQ Java client. usage: LAB_URL=amqp://... java -cp JARS Client.java MODE

import com.rabbitmq.client.*;
import java.io.IOException;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.*;

public class Client {
    static final ConnectionFactory factory = new ConnectionFactory();
    static final BlockingQueue<Long> deliveryTags = new LinkedBlockingQueue<>();

    /** Consumes {@code queue} on a new channel, and adds each delivery tag to {@code deliveryTags}. */
    static Channel startConsumer(Connection connection, String queue, int prefetch) throws Exception {
        Channel channel = connection.createChannel();
        channel.basicQos(prefetch);
        channel.basicConsume(queue, false,
            (consumerTag, delivery) -> deliveryTags.add(delivery.getEnvelope().getDeliveryTag()), consumerTag -> {});
        return channel;
    }

    static void publishMessage(Channel channel, String exchange, String routingKey, int priority)
            throws Exception {
        var properties = MessageProperties.PERSISTENT_TEXT_PLAIN.builder()
            .messageId(UUID.randomUUID().toString()).priority(priority).build();
        channel.basicPublish(exchange, routingKey, properties, ("job for " + routingKey).getBytes());
    }

    /** Declares {@code queue} and publishes {@code count} messages on a new channel in confirm mode. */
    static Channel fillQueue(Connection connection, String queue, int count, Map<String, Object> arguments)
            throws Exception {
        Channel channel = connection.createChannel();
        channel.queueDeclare(queue, true, false, false, arguments);
        channel.confirmSelect();
        for (int i = 0; i < count; i++) publishMessage(channel, "", queue, 0);
        channel.waitForConfirmsOrDie();
        return channel;
    }

    static void awaitShutdown(ShutdownNotifier notifier) throws Exception {
        var cause = new CompletableFuture<ShutdownSignalException>();
        notifier.addShutdownListener(cause::complete);
        System.out.println(cause.get(30, TimeUnit.SECONDS));
    }

    static void runMode(String mode, Connection connection) throws Exception {
        switch (mode) {
            case "work-queue" -> {
                Channel publishChannel = fillQueue(connection, "orders", 0, null);
                Channel consumeChannel = startConsumer(connection, "orders", 5);
                for (int round = 0; round < 3; round++) {
                    if (round > 0) Thread.sleep(4700);
                    for (int i = 0; i < 4; i++) publishMessage(publishChannel, "", "orders", 0);
                    publishChannel.waitForConfirmsOrDie();
                    for (int i = 0; i < 4; i++) consumeChannel.basicAck(deliveryTags.take(), false);
                }
                consumeChannel.close();
            }
            case "transactions" -> {
                fillQueue(connection, "ledger.in", 6, null).queueDeclare("ledger.out", true, false, false, null);
                Channel channel = startConsumer(connection, "ledger.in", 2);
                channel.txSelect();
                for (int i = 0; i < 6; i++) {
                    long tag = deliveryTags.take();
                    var properties = MessageProperties.PERSISTENT_TEXT_PLAIN.builder().messageId("entry-" + i).build();
                    for (int attempt = i == 2 ? 0 : 1; attempt < 2; attempt++) {
                        channel.basicPublish("", "ledger.out", properties, ("entry " + i).getBytes());
                        channel.basicAck(tag, false);
                        if (attempt == 0) channel.txRollback(); else channel.txCommit();
                    }
                }
            }
            case "routing" -> {
                Channel publishChannel = fillQueue(connection, "tickets", 0, Map.of("x-max-priority", 5));
                publishChannel.exchangeDeclare("lost", "fanout", true);
                publishChannel.exchangeDeclare("front", "topic", true, false,
                    Map.of("alternate-exchange", "lost"));
                publishChannel.exchangeDeclare("support", "fanout", true, false, true, null);
                publishChannel.exchangeBind("support", "front", "ticket.#");
                publishChannel.queueBind("tickets", "support", "");
                publishChannel.queueDeclare("strays", true, false, false, null);
                publishChannel.queueBind("strays", "lost", "");
                for (int i = 0; i < 8; i++) publishMessage(publishChannel, "front", "ticket.opened", i % 4);
                publishChannel.basicPublish("front", "invoice.sent", true,
                    MessageProperties.PERSISTENT_BASIC, "stray".getBytes());
                publishChannel.waitForConfirmsOrDie();
                for (String queue : new String[] {"tickets", "strays"}) {
                    Channel consumeChannel = startConsumer(connection, queue, 1);
                    int messageCount = queue.equals("tickets") ? 8 : 1;
                    for (int i = 0; i < messageCount; i++) consumeChannel.basicAck(deliveryTags.take(), false);
                    consumeChannel.close();
                }
            }
            case "slow-jobs" -> {
                Channel channel = startConsumer(connection, "videos", 3);
                for (int i = 0; i < 5; i++) {
                    long tag = deliveryTags.take();
                    Thread.sleep(35_000 + 1000 * i);
                    channel.basicAck(tag, false);
                }
                channel.close();
            }
            case "double-ack-transaction" -> {
                fillQueue(connection, "ledger", 3, null);
                Channel channel = startConsumer(connection, "ledger", 5);
                channel.txSelect();
                channel.basicAck(deliveryTags.take(), false);
                channel.txCommit();
                long tag = deliveryTags.take();
                channel.basicAck(tag, false);
                channel.basicAck(tag, false);
                awaitShutdown(channel);
            }
            case "stale-ack-recover" -> {
                fillQueue(connection, "orders", 2, null);
                Channel channel = startConsumer(connection, "orders", 5);
                long staleTag = deliveryTags.take();
                deliveryTags.take();
                channel.basicRecover(true);
                deliveryTags.take();
                deliveryTags.take();
                channel.basicAck(staleTag, false);
                awaitShutdown(channel);
            }
            case "requeue-loop-quorum" -> {
                fillQueue(connection, "emails", 1, Map.of("x-queue-type", "quorum"));
                Channel channel = startConsumer(connection, "emails", 1);
                for (Long tag; (tag = deliveryTags.poll(2, TimeUnit.SECONDS)) != null; )
                    channel.basicReject(tag, true);
            }
            case "declare-mismatch" -> {
                fillQueue(connection, "invoices", 0, Map.of("x-queue-type", "quorum"));
                try (Connection otherConnection = factory.newConnection("shipping-service")) {
                    otherConnection.createChannel().queueDeclare("invoices", true, false, false, null);
                } catch (IOException error) {
                    System.out.println(error.getCause());
                }
            }
            // Leaves one delivery unacked, prints "ready", and waits for the connection to close.
            case "wait-for-disconnect" -> {
                fillQueue(connection, "orders", 1, null);
                startConsumer(connection, "orders", 5);
                deliveryTags.take();
                System.out.println("ready");
                awaitShutdown(connection);
            }
            default -> throw new IllegalArgumentException("unknown mode " + mode);
        }
    }

    public static void main(String[] arguments) throws Exception {
        factory.setUri(System.getenv("LAB_URL") + "%2f");
        factory.setAutomaticRecoveryEnabled(false);
        factory.setRequestedHeartbeat(switch (arguments[0]) {
            case "work-queue", "wait-for-disconnect" -> 2;
            case "slow-jobs" -> 10;
            default -> 60;
        });
        Connection connection = factory.newConnection("billing-service");
        try {
            runMode(arguments[0], connection);
        } finally {
            if (connection.isOpen()) connection.close();
        }
    }
}
