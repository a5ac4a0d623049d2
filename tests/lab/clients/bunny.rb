# Scenarios for Bunny. usage: LAB_URL=amqp://... ruby bunny.rb MODE

require "bunny"
require "securerandom"

$stdout.sync = true
mode = ARGV.fetch(0)
connection = Bunny.new(ENV.fetch("LAB_URL").chomp("/"),
                       heartbeat: { "work-queue" => 2, "resume-after-idle" => 4 }.fetch(mode, :server),
                       connection_name: "storefront", automatically_recover: false, log_level: :fatal).start

# Declares the queue `name` and publishes `count` messages on a new channel in confirm mode. Returns the queue.
def fill_queue(connection, name, count)
  channel = connection.create_channel
  channel.confirm_select
  queue = channel.queue(name, durable: true)
  count.times { |index| queue.publish(%({"order":#{index}}), persistent: true, message_id: SecureRandom.uuid) }
  channel.wait_for_confirms
  queue
end

# Consumes the queue `name` on a new channel. Returns the channel and a Queue of its delivery tags.
def start_consumer(connection, name, manual_ack: true)
  channel = connection.create_channel
  channel.prefetch(5)
  tags = Queue.new
  channel.queue(name, durable: true).subscribe(manual_ack: manual_ack) { |info| tags << info.delivery_tag }
  [channel, tags]
end

case mode
when "work-queue"
  queue = fill_queue(connection, "orders", 0)
  channel, tags = start_consumer(connection, "orders")
  3.times do |round|
    sleep 4.7 if round > 0
    4.times do |index|
      queue.publish(%({"order":#{4 * round + index}}), persistent: true, message_id: SecureRandom.uuid)
    end
    queue.channel.wait_for_confirms
    4.times { channel.ack(tags.pop) }
  end
when "fanout"
  publish_channel = connection.create_channel
  publish_channel.confirm_select
  exchange = publish_channel.fanout("ticks", durable: true)
  consumers = %w[ticks.cache ticks.search].map do |name|
    publish_channel.queue(name, durable: true).bind(exchange)
    start_consumer(connection, name)
  end
  12.times do
    exchange.publish("refresh", persistent: true)
    publish_channel.wait_for_confirms
    consumers.each { |channel, tags| channel.ack(tags.pop) }
  end
when "ack-auto-ack" # Bunny's default is manual_ack: false.
  fill_queue(connection, "orders", 4)
  channel, tags = start_consumer(connection, "orders", manual_ack: false)
  channel.ack(tags.pop)
  sleep 0.5
when "ack-wrong-channel"
  queue = fill_queue(connection, "orders", 3)
  _, tags = start_consumer(connection, "orders")
  queue.channel.ack(tags.pop.to_i)
  sleep 0.5
when "unroutable"
  publish_channel = connection.create_channel
  publish_channel.confirm_select
  exchange = publish_channel.topic("shop", durable: true)
  exchange.on_return { |info| puts info.reply_text }
  publish_channel.queue("shop.orders", durable: true).bind(exchange, routing_key: "order.*")
  %w[order.created order.eu.created order.paid order.us.created].each do |routing_key|
    exchange.publish(routing_key, routing_key: routing_key, persistent: true, mandatory: true)
  end
  publish_channel.wait_for_confirms
when "declare"
  begin
    connection.create_channel.queue("orders", durable: true)
  rescue Bunny::AccessRefused => error
    puts error.message
  end
when "resume-after-idle" # Prints "ready" after the first ack, and processes another message 10 s later.
  fill_queue(connection, "orders", 1)
  channel, tags = start_consumer(connection, "orders")
  channel.ack(tags.pop)
  puts "ready"
  sleep 10
  fill_queue(connection, "orders", 1)
  channel.ack(tags.pop)
else
  abort "unknown mode #{mode}"
end
connection.close
