<?php
// Scenarios for php-amqplib. usage: LAB_URL=amqp://... php phpamqplib.php MODE

require 'PhpAmqpLib/autoload.php';

use PhpAmqpLib\Connection\AMQPStreamConnection;
use PhpAmqpLib\Exception\{AMQPExceptionInterface, AMQPTimeoutException};
use PhpAmqpLib\Message\AMQPMessage;

function publishMessages($channel, $count)
{
    for ($i = 0; $i < $count; $i++) {
        $properties = ['delivery_mode' => 2, 'content_type' => 'application/json', 'message_id' => uniqid()];
        $channel->basic_publish(new AMQPMessage(json_encode(['invoice' => $i]), $properties), '', 'invoices');
    }
    $channel->wait_for_pending_acks();
}

// Dispatches deliveries on $channel for $seconds.
function processEvents($channel, $seconds)
{
    for ($deadline = microtime(true) + $seconds; microtime(true) < $deadline;) {
        try {
            $channel->wait(null, false, 0.25);
        } catch (AMQPTimeoutException) {
        }
    }
}

$mode = $argv[1];
$url = parse_url(getenv('LAB_URL'));
$handlers = [
    'work-queue' => fn ($message) => $message->ack(),
    'sleep' => function ($message) {
        sleep(8);
        $message->ack();
    },
    // Simulates an unset delivery tag: null is encoded as 0.
    'tag-zero' => fn ($message) => $message->getChannel()->basic_ack((int) null),
];
try {
    $heartbeat = in_array($mode, ['work-queue', 'sleep']) ? 2 : 0;
    $connection = new AMQPStreamConnection(
        $url['host'], $url['port'], $url['user'], $url['pass'], read_write_timeout: 5, heartbeat: $heartbeat);
    $publishChannel = $connection->channel();
    $publishChannel->queue_declare('invoices', false, true, false, false);
    $publishChannel->confirm_select();
    $channel = $connection->channel();
    $channel->basic_qos(0, 5, false);
    $channel->basic_consume('invoices', callback: $handlers[$mode]);
    foreach ($mode == 'work-queue' ? [4.7, 4.7, 0.5] : [1] as $seconds) {
        publishMessages($publishChannel, $mode == 'work-queue' ? 4 : 1);
        processEvents($channel, $seconds);
    }
    $connection->close();
} catch (AMQPExceptionInterface $error) {
    echo $error->getMessage(), "\n";
}
