//! An HTTP server on loopback that answers as RabbitMQ's management API does, for faults that a broker cannot be made
//! to show. The objects have the shape of those of RabbitMQ 4.2.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::json;

pub const PASSWORD: &str = "tr0ub4dor/@#";
/// The `Authorization` header for the user `monitor` with [`PASSWORD`].
const AUTHORIZATION: &str = "Basic bW9uaXRvcjp0cjB1YjRkb3IvQCM=";
/// The value of every credential in the server's objects.
pub const STORED_SECRET: &str = "hunter2";
const PAGE_SIZE: usize = 500;

/// The status line with any additional headers, and the body.
pub type Response = (String, String);

/// A running server. Its threads end with the test process.
pub struct MockApi {
    address: SocketAddr,
    /// The method and the target of each request so far.
    requests: Arc<Mutex<Vec<String>>>,
}

impl MockApi {
    /// Starts a server that calls `respond` with the resource, such as `queues`, and the page number of each request.
    pub fn start(respond: impl Fn(&str, Option<usize>) -> Response + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let api = Self { address: listener.local_addr().unwrap(), requests: Arc::default() };
        let requests = api.requests.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                serve_request(stream, &requests, &respond);
            }
        });
        api
    }

    /// Returns the server's URL with `credentials`, which are `USER` or `USER:PASSWORD`.
    pub fn format_url(&self, credentials: &str) -> String {
        format!("http://{credentials}@{}", self.address)
    }

    pub fn list_requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

fn serve_request(
    mut stream: TcpStream,
    requests: &Mutex<Vec<String>>,
    respond: impl Fn(&str, Option<usize>) -> Response,
) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some((request, _version)) = head.first().and_then(|line| line.rsplit_once(' ')) else { return };
    requests.lock().unwrap().push(request.into());
    let (path, query) = request.split_once('?').unwrap_or((request, ""));
    let page_number = query.split('&').find_map(|parameter| parameter.strip_prefix("page=")?.parse().ok());
    let (status, body) = if head.iter().any(|line| line.ends_with(AUTHORIZATION)) {
        respond(path.trim_start_matches("GET /api/"), page_number)
    } else {
        ("401 Unauthorized".into(), r#"{"error":"not_authorized"}"#.into())
    };
    _ = write!(stream, "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len());
}

/// Answers for a broker with `connection_count` connections. The first is the one that `Script::start_midstream` has,
/// and consumes from the queue `jobs`.
pub fn respond_as_broker(resource: &str, page_number: Option<usize>, connection_count: usize) -> Response {
    let format_name = |index: usize| format!("10.0.0.1:{} -> 192.0.2.1:5672", 40_001 + index);
    let body = match resource {
        "whoami" => json!({"name": "monitor", "tags": ["monitoring"]}),
        "overview" => json!({
            "cluster_name": "shop", "product_name": "RabbitMQ", "rabbitmq_version": "4.2.5",
            "listeners": [{"node": "rabbit@one", "protocol": "amqp", "ip_address": "::", "port": 5672}],
        }),
        "connections" => (0..connection_count)
            .map(|index| {
                json!({
                    "name": format_name(index), "node": "rabbit@one", "protocol": "AMQP 0-9-1", "user": "app",
                    "vhost": "/", "timeout": 60, "frame_max": 131_072, "channel_max": 2047,
                    "connected_at": 1_600_000_000_000_u64,
                    "client_properties": {"connection_name": "worker", "product": "pika", "session": STORED_SECRET},
                })
            })
            .chain([json!({"name": "10.0.0.9:5 -> 192.0.2.1:1883", "protocol": "MQTT 5-0"})])
            .collect(),
        "channels" => json!([{
            "connection_details": {"name": format_name(0)}, "number": 1, "confirm": false, "transactional": false,
            "prefetch_count": 10, "messages_unacknowledged": 0,
        }]),
        "consumers" => json!([
            {
                "channel_details": {"connection_name": format_name(0), "number": 1}, "queue": {"name": "jobs"},
                "consumer_tag": "c", "ack_required": true, "prefetch_count": 10, "consumer_timeout": 1_800_000,
                "arguments": {"x-api-key": STORED_SECRET},
            },
            {"channel_details": {}, "queue": {"name": "jobs"}, "consumer_tag": "1", "arguments": []},
        ]),
        "queues" => json!([{
            "vhost": "/", "name": "jobs", "type": "quorum", "durable": true, "policy": "retry",
            "delivery_limit": "unlimited", "arguments": {"source": format!("amqp://app:{STORED_SECRET}@other")},
        }]),
        "exchanges" => json!([{"vhost": "/", "name": "amq.topic", "type": "topic", "durable": true}]),
        "policies" => json!([{"vhost": "/", "name": "retry", "definition": {"dead-letter-exchange": "failed"}}]),
        "bindings" => json!([]),
        "vhosts" => json!([{"name": "/"}]),
        _ => return ("404 Not Found".into(), String::new()),
    };
    let body = page_number.map_or(body.clone(), |page_number| {
        let pages: Vec<_> = body.as_array().unwrap().chunks(PAGE_SIZE).collect();
        json!({"items": pages[page_number - 1], "page_count": pages.len()})
    });
    ("200 OK".into(), body.to_string())
}
