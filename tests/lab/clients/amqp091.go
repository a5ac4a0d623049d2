// Scenarios for amqp091-go. usage: LAB_URL=amqp://... go run amqp091.go MODE
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

var (
	url          = os.Getenv("LAB_URL")
	heartbeat    = 10 * time.Second
	sessionCache = tls.NewLRUClientSessionCache(1)
)

func panicOnError(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	panicOnError(err)
	return value
}

// newTLSConfig returns a configuration that trusts the certificates in rootsPEM, resumes sessions and writes a key log.
func newTLSConfig(rootsPEM []byte) *tls.Config {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(rootsPEM)
	keyLog := must(os.OpenFile(os.Getenv("LAB_KEYLOG"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644))
	return &tls.Config{ServerName: "localhost", RootCAs: roots, KeyLogWriter: keyLog, ClientSessionCache: sessionCache}
}

func openChannel(name string) (*amqp.Connection, *amqp.Channel) {
	config := amqp.Config{Heartbeat: heartbeat, Locale: "en_US", Properties: amqp.NewConnectionProperties()}
	config.Properties.SetClientConnectionName(name)
	if strings.HasPrefix(url, "amqps:") {
		config.TLSClientConfig = newTLSConfig(must(os.ReadFile(os.Getenv("LAB_STATE") + "/cert.pem")))
	}
	connection := must(amqp.DialConfig(url, config))
	return connection, must(connection.Channel())
}

func publishOrder(channel *amqp.Channel, exchange, routingKey string,
	index, paddingLength int) *amqp.DeferredConfirmation {
	body := fmt.Sprintf(`{"order":%d,"note":"%s"}`, index, strings.Repeat("x", paddingLength))
	return must(channel.PublishWithDeferredConfirmWithContext(context.Background(), exchange, routingKey, false, false,
		amqp.Publishing{DeliveryMode: amqp.Persistent, ContentType: "application/json",
			MessageId: fmt.Sprint("order-", index), Body: []byte(body)}))
}

// fillQueue declares queue and publishes count messages to it in confirm mode, on a new connection.
func fillQueue(queue string, count, paddingLength int, arguments amqp.Table) {
	connection, channel := openChannel("orders-api")
	defer connection.Close()
	must(channel.QueueDeclare(queue, true, false, false, false, arguments))
	panicOnError(channel.Confirm(false))
	for index := 0; index < count; index++ {
		publishOrder(channel, "", queue, index, paddingLength).Wait()
	}
}

func startConsumer(channel *amqp.Channel, queue string, prefetch int, arguments amqp.Table) <-chan amqp.Delivery {
	panicOnError(channel.Qos(prefetch, 0, false))
	return must(channel.Consume(queue, "", false, false, false, false, arguments))
}

func notifyClose(channel *amqp.Channel) chan *amqp.Error {
	return channel.NotifyClose(make(chan *amqp.Error, 1))
}

// runWorker consumes count messages, and acks each after calling handler. If ackTwice is set, it acks the last again.
func runWorker(queue string, count, prefetch int, arguments amqp.Table, handler func(index int), ackTwice bool) {
	connection, channel := openChannel("orders-worker")
	defer connection.Close()
	closed := notifyClose(channel)
	deliveries := startConsumer(channel, queue, prefetch, arguments)
	var delivery amqp.Delivery
	for index := 0; index < count; index++ {
		delivery = <-deliveries
		handler(index)
		panicOnError(delivery.Ack(false))
	}
	if ackTwice {
		panicOnError(delivery.Ack(false))
		fmt.Println(<-closed)
	}
	channel.Close()
}

func sleepBriefly(int) { time.Sleep(5 * time.Millisecond) }

var modes = map[string]func(){
	"work-queue": func() {
		heartbeat = 2 * time.Second
		producer, publishChannel := openChannel("orders-api")
		defer producer.Close()
		must(publishChannel.QueueDeclare("orders", true, false, false, false, nil))
		panicOnError(publishChannel.Confirm(false))
		done := make(chan bool)
		go func() { runWorker("orders", 12, 5, nil, sleepBriefly, false); done <- true }()
		for index := 0; index < 12; index++ {
			if index == 4 || index == 8 {
				time.Sleep(4700 * time.Millisecond)
			}
			publishOrder(publishChannel, "", "orders", index, 0).Wait()
		}
		<-done
	},
	// usage: orders COUNT PADDING once|twice
	"orders": func() {
		var count, paddingLength int
		must(fmt.Sscan(os.Args[2]+" "+os.Args[3], &count, &paddingLength))
		fillQueue("orders", count, paddingLength, nil)
		runWorker("orders", count, 5, nil, sleepBriefly, os.Args[4] == "twice")
	},
	"quorum": func() {
		fillQueue("payments", 20, 0, amqp.Table{"x-queue-type": "quorum"})
		runWorker("payments", 20, 5, nil, sleepBriefly, false)
	},
	"stream": func() {
		fillQueue("events", 15, 0, amqp.Table{"x-queue-type": "stream"})
		for reader := 0; reader < 2; reader++ {
			runWorker("events", 15, 5, amqp.Table{"x-stream-offset": "first"}, sleepBriefly, false)
		}
	},
	"slow-jobs": func() {
		runWorker("videos", 3, 1, nil, func(index int) { time.Sleep(time.Duration(36+index) * time.Second) }, false)
	},
	"update-secret": func() {
		connection, _ := openChannel("orders-api")
		defer connection.Close()
		panicOnError(connection.UpdateSecret("token.renewed-horse-battery.signature", "token refresh"))
	},
	"reject-after-ack": func() {
		fillQueue("orders", 6, 0, nil)
		connection, channel := openChannel("orders-worker")
		defer connection.Close()
		closed := notifyClose(channel)
		deliveries := startConsumer(channel, "orders", 10, nil)
		time.Sleep(100 * time.Millisecond)
		func(delivery amqp.Delivery) {
			defer delivery.Reject(true) // The simulated bug: this is intended only for the error path.
			panicOnError(delivery.Ack(false))
		}(<-deliveries)
		fmt.Println(<-closed)
	},
	"ack-other-connection": func() {
		fillQueue("orders", 3, 0, nil)
		consumerConnection, channel := openChannel("orders-worker")
		defer consumerConnection.Close()
		otherConnection, otherChannel := openChannel("orders-worker")
		defer otherConnection.Close()
		closed := notifyClose(otherChannel)
		panicOnError(otherChannel.Ack((<-startConsumer(channel, "orders", 10, nil)).DeliveryTag, false))
		fmt.Println(<-closed)
	},
	"stale-ack-reconnect": func() {
		fillQueue("orders", 5, 0, nil)
		connection, channel := openChannel("orders-worker")
		deliveries := startConsumer(channel, "orders", 1, nil)
		for index := 0; index < 3; index++ {
			panicOnError((<-deliveries).Ack(false))
		}
		staleDelivery := <-deliveries
		connection.Close()
		connection, channel = openChannel("orders-worker")
		defer connection.Close()
		closed := notifyClose(channel)
		<-startConsumer(channel, "orders", 1, nil)
		panicOnError(channel.Ack(staleDelivery.DeliveryTag, false))
		fmt.Println(<-closed)
	},
	"missing-exchange": func() {
		connection, channel := openChannel("orders-api")
		defer connection.Close()
		closed := notifyClose(channel)
		panicOnError(channel.Confirm(false))
		publishOrder(channel, "ordres", "order.created", 1, 0)
		fmt.Println(<-closed)
	},
	"login": func() {
		_, err := amqp.Dial(url)
		fmt.Println(err)
	},
	"untrusted": func() {
		_, err := amqp.DialTLS(url, newTLSConfig(nil))
		fmt.Println(err)
	},
	// Leaves one delivery unacked, prints "ready", and waits for the connection to close.
	"wait-for-disconnect": func() {
		heartbeat = 2 * time.Second
		fillQueue("orders", 1, 0, nil)
		_, channel := openChannel("orders-worker")
		closed := notifyClose(channel)
		<-startConsumer(channel, "orders", 5, nil)
		fmt.Println("ready")
		fmt.Println(<-closed)
	},
}

func main() { modes[os.Args[1]]() }
