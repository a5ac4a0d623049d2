// Scenarios for amqplib. usage: LAB_URL=amqp://... node amqplib.js MODE

const amqp = require('amqplib');
const {once} = require('node:events');
const {setTimeout: sleep} = require('node:timers/promises');

const printError = error => console.log(error.message);
const waitForClose = emitter => new Promise(resolve => emitter.once('close', resolve));

async function openConnection(name, query = '') {
  const options = {noDelay: true, clientProperties: {connection_name: name}};
  return (await amqp.connect(process.env.LAB_URL + query, options)).on('error', printError);
}

async function publishMessages(channel, queue, count, getOptions = () => ({messageId: crypto.randomUUID()})) {
  for (let i = 0; i < count; i++)
    channel.sendToQueue(queue, Buffer.from(JSON.stringify({job: i})), {persistent: true, ...getOptions()});
  await channel.waitForConfirms();
}

// Declares `queue` and publishes `count` messages on a new confirm channel. Returns the channel.
async function fillQueue(connection, queue, count, getOptions) {
  const channel = await connection.createConfirmChannel();
  await channel.assertQueue(queue, {durable: true});
  await publishMessages(channel, queue, count, getOptions);
  return channel;
}

// Consumes `queue` on a new channel. Returns the channel and a function that waits for the next delivery.
async function startConsumer(connection, queue, prefetch) {
  const channel = (await connection.createChannel()).on('error', printError);
  const deliveries = [];
  await channel.prefetch(prefetch);
  await channel.consume(queue, message => { deliveries.push(message); channel.emit('buffered'); });
  const receiveDelivery = async () => {
    if (!deliveries.length) await once(channel, 'buffered');
    return deliveries.shift();
  };
  return [channel, receiveDelivery];
}

const modes = {
  async 'work-queue'() {
    const connection = await openConnection('notifier', '?heartbeat=2');
    const publishChannel = await fillQueue(connection, 'emails', 0);
    const [channel, receiveDelivery] = await startConsumer(connection, 'emails', 5);
    for (let round = 0; round < 3; round++) {
      if (round) await sleep(4700);
      await publishMessages(publishChannel, 'emails', 4);
      for (let i = 0; i < 4; i++) channel.ack(await receiveDelivery());
    }
    await channel.close();
    await connection.close();
  },

  async 'dead-letter'() {
    const connection = await openConnection('notifier');
    const publishChannel = await fillQueue(connection, 'emails.failed', 0);
    await publishChannel.bindQueue('emails.failed', 'amq.fanout', '');
    await fillQueue(connection, 'emails', 6);
    const [channel, receiveDelivery] = await startConsumer(connection, 'emails', 5);
    const [deadLetterChannel, receiveDeadLetter] = await startConsumer(connection, 'emails.failed', 5);
    for (let i = 0; i < 6; i++) {
      const message = await receiveDelivery();
      if (i % 3 == 1) channel.nack(message, false, false);
      else channel.ack(message);
    }
    for (let i = 0; i < 2; i++) deadLetterChannel.ack(await receiveDeadLetter());
    await channel.close();
    await deadLetterChannel.close();
    await connection.close();
  },

  async 'double-ack-pipelined'() {
    const connection = await openConnection('notifier');
    await (await fillQueue(connection, 'emails', 10)).assertQueue('receipts', {durable: true});
    const [channel, receiveDelivery] = await startConsumer(connection, 'emails', 10);
    const messages = [];
    for (let i = 0; i < 10; i++) messages.push(await receiveDelivery());
    for (const [i, message] of messages.slice(0, 6).entries()) {
      channel.sendToQueue('receipts', Buffer.from(`sent ${i}`), {persistent: true});
      channel.ack(message);
      if (i == 2) channel.ack(message);
    }
    await waitForClose(channel);
    await connection.close();
  },

  async 'requeue-loop'() {
    const connection = await openConnection('notifier');
    await fillQueue(connection, 'emails', 6, () => ({}));
    const [channel, receiveDelivery] = await startConsumer(connection, 'emails', 3);
    for (let i = 0; i < 35; i++) {
      const message = await receiveDelivery();
      if (JSON.parse(message.content).job == 2) channel.nack(message);
      else channel.ack(message);
    }
    await channel.close();
    await connection.close();
  },

  async 'busy-loop'() {
    const connection = await openConnection('thumbnailer', '?heartbeat=2');
    await fillQueue(connection, 'images', 2);
    const [channel, receiveDelivery] = await startConsumer(connection, 'images', 1);
    const message = await receiveDelivery();
    // Blocks the event loop for 8 s, so that no heartbeat is sent.
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 8000);
    channel.ack(message);
    await waitForClose(connection);
  },

  async 'large-header'() {
    const producer = await openConnection('notifier');
    await fillQueue(producer, 'emails', 1, () => ({headers: {stack_trace: 'at handler\n'.repeat(1200)}}));
    await producer.close();
    const consumer = await openConnection('mailer', '?frameMax=8192');
    const connectionClosed = waitForClose(consumer);
    const handled = startConsumer(consumer, 'emails', 5).then(async ([channel, receiveDelivery]) => {
      channel.ack(await receiveDelivery());
      await channel.close();
      await consumer.close();
    });
    await Promise.race([connectionClosed, handled.catch(printError)]);
    process.exit();
  },

  login: () => openConnection('notifier').catch(printError),
};

modes[process.argv[2]]();
