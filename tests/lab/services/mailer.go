// Consumes orders from the queue "emails" at half the rate at which they are published, and reconnects after a failure.
// usage: LAB_URL=amqp://... LAB_LOG=FILE mailer
package main

import (
	"fmt"
	"os"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	prefetch       = 5
	workTime       = 100 * time.Millisecond
	reconnectDelay = time.Second
)

var log, _ = os.OpenFile(os.Getenv("LAB_LOG"), os.O_WRONLY|os.O_APPEND, 0)

func logEvent(event, messageID string) {
	fmt.Fprintf(log, "%.6f %s %s\n", float64(time.Now().UnixMicro())/1e6, event, messageID)
}

func subscribe(connection *amqp.Connection) (<-chan amqp.Delivery, error) {
	channel, err := connection.Channel()
	if err == nil {
		_, err = channel.QueueDeclare("emails", true, false, false, false, nil)
	}
	if err == nil {
		err = channel.QueueBind("emails", "order.created", "shop", false, nil)
	}
	if err == nil {
		err = channel.Qos(prefetch, 0, false)
	}
	if err != nil {
		return nil, err
	}
	return channel.Consume("emails", "", false, false, false, false, nil)
}

// consumeOrders returns when the connection fails.
func consumeOrders() error {
	config := amqp.Config{Heartbeat: 10 * time.Second, Locale: "en_US", Properties: amqp.NewConnectionProperties()}
	config.Properties.SetClientConnectionName("email-sender")
	connection, err := amqp.DialConfig(os.Getenv("LAB_URL"), config)
	if err != nil {
		return err
	}
	defer connection.Close()
	deliveries, err := subscribe(connection)
	if err != nil {
		return err
	}
	logEvent("connected", "")
	// A separate goroutine logs each arrival, so that the logged wait excludes the time in the prefetch buffer.
	buffered := make(chan amqp.Delivery, prefetch)
	go func() {
		defer close(buffered)
		for delivery := range deliveries {
			logEvent(map[bool]string{false: "delivered", true: "redelivered"}[delivery.Redelivered], delivery.MessageId)
			buffered <- delivery
		}
	}()
	for delivery := range buffered {
		time.Sleep(workTime)
		if delivery.Ack(false) == nil {
			logEvent("acked", delivery.MessageId)
		}
	}
	logEvent("disconnected", "")
	return amqp.ErrClosed
}

func main() {
	for {
		fmt.Println(consumeOrders())
		time.Sleep(reconnectDelay)
	}
}
