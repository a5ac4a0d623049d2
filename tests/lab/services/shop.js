// Two amqplib services that reconnect after a failure. usage: LAB_URL=amqp://... LAB_LOG=FILE node shop.js NAME
const amqp = require('amqplib');
const fs = require('fs');

const ORDER_INTERVAL_MS = 50;
const RECONNECT_DELAY_MS = 1000;
const MAX_ORDER_COUNT = 50000;
const name = process.argv[2];
const unconfirmedIds = new Set();
let orderCount = 0;

function logEvent(event, messageId = '') {
  fs.appendFileSync(process.env.LAB_LOG, `${Date.now() / 1e3} ${event} ${messageId}\n`);
}

// Publishes orders with confirms. After a reconnect, it first publishes the unconfirmed ones again.
async function publishOrders(connection) {
  const channel = await connection.createConfirmChannel();
  const publishOrder = (event, messageId) => {
    unconfirmedIds.add(messageId);
    logEvent(event, messageId);
    const body = Buffer.from(JSON.stringify({order: messageId}));
    const properties = {messageId, persistent: true, contentType: 'application/json'};
    channel.publish('shop', 'order.created', body, properties, error => {
      logEvent(error ? 'unconfirmed' : 'confirmed', messageId);
      if (!error) unconfirmedIds.delete(messageId);
    });
  };
  for (const messageId of [...unconfirmedIds]) publishOrder('republished', messageId);
  const timer = setInterval(() => {
    if (orderCount < MAX_ORDER_COUNT) publishOrder('published', `order-${++orderCount}`);
  }, ORDER_INTERVAL_MS);
  channel.on('close', () => clearInterval(timer));
}

// Consumes every message in no-ack mode.
async function countOrders(connection) {
  const channel = await connection.createChannel();
  await channel.assertQueue('analytics');
  await channel.bindQueue('analytics', 'shop', '#');
  await channel.consume('analytics', message => logEvent('delivered', message.properties.messageId), {noAck: true});
}

async function runService() {
  try {
    const options = {noDelay: true, clientProperties: {connection_name: name}};
    const connection = await amqp.connect(`${process.env.LAB_URL}?heartbeat=30`, options);
    const closed = new Promise(resolve => connection.on('error', console.error).on('close', resolve));
    await {'checkout-api': publishOrders, analytics: countOrders}[name](connection);
    logEvent('connected');
    await closed;
    logEvent('disconnected');
  } catch (error) {
    console.error(error);
  }
  setTimeout(runService, RECONNECT_DELAY_MS);
}

runService();
