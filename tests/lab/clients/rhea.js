// Scenarios for rhea. usage: LAB_URL=amqp://... node rhea.js MODE
const fs = require('fs');
const rhea = require('rhea');

const url = new URL(process.env.LAB_URL);

// Connects to LAB_URL, over TLS if its scheme is amqps. Error events are ignored, since scenarios provoke them.
function openConnection(options = {}) {
  const useTls = url.protocol === 'amqps:';
  if (useTls) {
    const ca = fs.readFileSync(`${process.env.LAB_STATE}/cert.pem`);
    options = {transport: 'tls', servername: 'localhost', ca, ...options};
  }
  const connection = rhea.create_container({id: 'shop'}).connect({
    host: url.hostname, port: url.port, username: url.username, password: url.password, reconnect: false, ...options,
  });
  if (useTls) connection.socket.on('keylog', line => fs.appendFileSync(process.env.LAB_KEYLOG, line));
  for (const event of ['connection_error', 'session_error', 'sender_error', 'receiver_error', 'disconnected', 'error'])
    connection.on(event, () => {});
  return connection;
}

const buildParcel = i => ({parcel: i, tags: ['a', 'b']});

function sendMessages(connection, count, address = '/queues/parcels', buildBody = buildParcel) {
  const sender = connection.open_sender(address);
  sender.once('sendable', () => {
    for (let i = 0; i < count; i++) {
      const body = buildBody(i);
      sender.send({durable: true, message_id: `parcel-${i}`, application_properties: {weight: 1.5}, body});
    }
  });
}

const openReceiver = (connection, options) =>
  connection.open_receiver({source: '/queues/parcels', autoaccept: false, ...options});
const scheduleClose = (connection, delayMs) => setTimeout(() => connection.close(), delayMs);

const modes = {
  'work-queue'() {
    const connection = openConnection({max_frame_size: 4096});
    let remaining = 20;
    sendMessages(connection, 20, undefined, i => (i === 7 ? 'x'.repeat(10000) : {parcel: i}));
    openReceiver(connection, {credit_window: 5}).on('message', ({delivery}) => {
      delivery.accept();
      if (!--remaining) scheduleClose(connection, 200);
    });
  },
  'release-loop'() {
    const connection = openConnection();
    let remaining = 40;
    sendMessages(connection, 1);
    openReceiver(connection).on('message', ({delivery}) => {
      if (remaining--) return delivery.release();
      delivery.accept();
      scheduleClose(connection, 200);
    });
  },
  'credit-starved'() {
    const connection = openConnection();
    sendMessages(connection, 10);
    const receiver = openReceiver(connection, {credit_window: 0});
    receiver.add_credit(3);
    receiver.on('message', ({delivery}) => delivery.accept());
    scheduleClose(connection, 35000);
  },
  'missing-queue'() {
    const connection = openConnection();
    openReceiver(connection, {source: '/queues/parcles'});
    scheduleClose(connection, 500);
  },
  unroutable() {
    const connection = openConnection();
    sendMessages(connection, 1, '/exchanges/amq.direct/nowhere');
    scheduleClose(connection, 500);
  },
  load() {
    const connection = openConnection({tcp_no_delay: true});
    const count = Number(process.argv[3]);
    const address = '/queues/load';
    let sentCount = 0;
    let remaining = count;
    connection.open_sender(address).on('sendable', ({sender}) => {
      for (; sentCount < count && sender.sendable(); sentCount++) {
        const body = rhea.message.data_section(Buffer.from(JSON.stringify({order: sentCount, pad: 'x'.repeat(76)})));
        sender.send({message_id: `order-${sentCount}`, application_properties: {tenant: `t${sentCount % 9}`}, body});
      }
    });
    openReceiver(connection, {source: address, credit_window: 200}).on('message', ({delivery}) => {
      delivery.accept();
      if (!--remaining) scheduleClose(connection, 200);
    });
  },
  login() {
    process.on('uncaughtException', () => {});
    openConnection();
  },
};

modes[process.argv[2]]();
