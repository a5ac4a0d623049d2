// Consumes orders from a quorum queue, with the client's automatic recovery. It rejects one order in a hundred.
// usage: LAB_URL=amqp://... LAB_LOG=FILE java Worker NAME QUEUE [HANG_FILE]
// The handler blocks forever once HANG_FILE exists, while the connection's heartbeats continue.

import com.rabbitmq.client.*;
import java.io.*;
import java.util.Locale;
import java.util.Map;

public class Worker {
    static final int PREFETCH = 10;
    static final int WORK_MILLIS = 5;
    static PrintStream log;

    static void logEvent(String event, String messageId) {
        log.print(String.format(Locale.ROOT, "%.3f %s %s%n", System.currentTimeMillis() / 1e3, event, messageId));
    }

    static void sleepMillis(long millis) throws IOException {
        try {
            Thread.sleep(millis);
        } catch (InterruptedException error) {
            throw new IOException(error);
        }
    }

    public static void main(String[] arguments) throws Exception {
        log = new PrintStream(new FileOutputStream(System.getenv("LAB_LOG"), true), true);
        String queue = arguments[1];
        File hangFile = arguments.length > 2 ? new File(arguments[2]) : null;
        var factory = new ConnectionFactory();
        factory.setUri(System.getenv("LAB_URL") + "%2f");
        Connection connection = factory.newConnection(arguments[0]);
        connection.addShutdownListener(cause -> logEvent("disconnected", ""));
        Channel channel = connection.createChannel();
        channel.queueDeclare(queue, true, false, false, Map.of("x-queue-type", "quorum"));
        channel.queueBind(queue, "shop", "order.*");
        channel.basicQos(PREFETCH);
        channel.basicConsume(queue, false, (consumerTag, delivery) -> {
            String messageId = delivery.getProperties().getMessageId();
            long tag = delivery.getEnvelope().getDeliveryTag();
            logEvent(delivery.getEnvelope().isRedeliver() ? "redelivered" : "delivered", messageId);
            sleepMillis(hangFile != null && hangFile.exists() ? Long.MAX_VALUE : WORK_MILLIS);
            boolean isInvalid = hangFile == null && messageId.endsWith("77");
            try {
                if (isInvalid) channel.basicReject(tag, false); else channel.basicAck(tag, false);
                logEvent(isInvalid ? "rejected" : "acked", messageId);
            } catch (IOException | AlreadyClosedException error) {
                logEvent("abandoned", messageId);
            }
        }, consumerTag -> logEvent("cancelled", ""));
        logEvent("connected", "");
    }
}
