//! Builds captures in which generated secrets occupy every position of both protocols.

use amqpscope::base::Side::{Broker, Client};
use amqpscope::wire::v091::MethodId;

use super::registry::SecretRegistry;
use super::syntaxes::TextGenerator;
use crate::support::capture_builder::v10::{NULL, encode_described, encode_map, encode_string, section};
use crate::support::capture_builder::v091::{encode_long_string, encode_short_string, encode_string_entry};
use crate::support::capture_builder::{CaptureBuilder, Connection, v10, v091};
use crate::support::compress_gzip;
use crate::support::rng::SeededRng;

const MESSAGE_COUNT: u32 = 8;
const MAX_SHORT_STRING_LENGTH: usize = u8::MAX as usize;
/// The property flags of `content-type`, `headers` and `message-id`.
const PROPERTY_FLAGS: [u8; 2] = [0xa0, 0x80];
const MESSAGE_ANNOTATIONS: u8 = 0x72;

/// A capture with its secrets.
pub struct PlantedCapture {
    pub file: Vec<u8>,
    /// The secrets that a name or a syntax marks. No output may contain one.
    pub marked_secrets: SecretRegistry,
    /// The secrets that nothing marks. They may be displayed, but no output for sharing may contain one.
    pub unmarked_secrets: SecretRegistry,
}

impl PlantedCapture {
    pub fn generate(seed: u64) -> Self {
        let mut marked_secrets = SecretRegistry::default();
        let generator = TextGenerator { rng: &mut SeededRng::new(seed), secrets: &mut marked_secrets };
        let mut planter =
            Planter { generator, unmarked_secrets: SecretRegistry::default(), builder: CaptureBuilder::default() };
        planter.write_v091_connection();
        planter.write_v10_connection();
        let Planter { unmarked_secrets, builder, .. } = planter;
        Self { file: builder.output, marked_secrets, unmarked_secrets }
    }
}

struct Planter<'a> {
    generator: TextGenerator<'a>,
    unmarked_secrets: SecretRegistry,
    builder: CaptureBuilder,
}

impl Planter<'_> {
    fn create_text(&mut self) -> Vec<u8> {
        self.generator.create_embedded_text().into_bytes()
    }

    fn create_short_text(&mut self) -> Vec<u8> {
        std::iter::repeat_with(|| self.create_text()).find(|text| text.len() <= MAX_SHORT_STRING_LENGTH).unwrap()
    }

    fn create_marked_word(&mut self) -> Vec<u8> {
        self.generator.secrets.create_word(self.generator.rng).into_bytes()
    }

    fn create_unmarked_word(&mut self) -> Vec<u8> {
        self.unmarked_secrets.create_word(self.generator.rng).into_bytes()
    }

    /// Returns a body with its content type.
    fn create_body(&mut self) -> (Vec<u8>, &'static str) {
        let text = self.generator.create_embedded_text();
        match self.generator.rng.next_below(8) {
            0 => (compress_gzip(text.as_bytes()), self.generator.rng.choose(&["application/gzip", "text/plain"])),
            1 => {
                let name = self.generator.create_name();
                let document = rmpv::Value::Map(vec![
                    (name.into(), self.create_marked_word().into()),
                    ("input".into(), text.into()),
                ]);
                let mut body = Vec::new();
                rmpv::encode::write_value(&mut body, &document).unwrap();
                (body, self.generator.rng.choose(&["application/msgpack", "application/octet-stream"]))
            }
            2 => ([&b"\x08\x01\x12\x7f\n"[..], text.as_bytes()].concat(), "application/x-protobuf"),
            3 => (text.encode_utf16().flat_map(u16::to_le_bytes).collect(), "text/plain; charset=utf-16"),
            4 => (
                serde_json::to_vec(&(String::from_utf8(self.create_unmarked_word()).unwrap(), text)).unwrap(),
                "application/json",
            ),
            _ => (text.into_bytes(), self.generator.rng.choose(&["application/json", "text/plain"])),
        }
    }

    /// Splits `bytes` into up to three nonempty parts at random offsets.
    fn split_randomly<'b>(&mut self, mut bytes: &'b [u8]) -> Vec<&'b [u8]> {
        let mut parts = Vec::new();
        for _ in 0..self.generator.rng.next_below(3) {
            parts.extend(bytes.split_off(..self.generator.rng.next_below(bytes.len())).filter(|part| !part.is_empty()));
        }
        parts.push(bytes);
        parts
    }

    /// Sends `frames` from the client. Sometimes the capture loses a few bytes among the last `body_length`.
    fn send_with_loss(&mut self, connection: &mut Connection, frames: &[u8], body_length: usize) {
        let rng = &mut *self.generator.rng;
        if !rng.is_one_in(4) {
            return self.builder.send(connection, Client, frames);
        }
        let gap_end = frames.len() - 1 - rng.next_below(body_length - 1);
        let gap_length = 1 + rng.next_below(16);
        self.builder.send(connection, Client, &frames[..gap_end - gap_length]);
        connection.skip_bytes(Client, gap_length as u32);
        self.builder.send(connection, Client, &frames[gap_end..]);
    }

    /// Returns the entries of a field table with marked secrets. With `has_unmarked`, it has others too.
    fn encode_v091_entries(&mut self, has_unmarked: bool) -> Vec<u8> {
        let nested_entry = encode_string_entry(&self.create_marked_word(), &self.create_marked_word());
        let mut entries = [
            encode_string_entry(b"input", &self.create_text()),
            [
                encode_short_string(self.generator.create_name().as_bytes()),
                b"F".into(),
                encode_long_string(&nested_entry),
            ]
            .concat(),
            [&b"\x04listA"[..], &encode_long_string(&[b"S".into(), encode_long_string(&self.create_text())].concat())]
                .concat(),
        ]
        .concat();
        if has_unmarked {
            let name =
                self.generator.rng.choose(&[&b"context"[..], b"x-death", b"x-delay", b"x-trace", b"capabilities"]);
            entries.extend(encode_string_entry(name, &self.create_unmarked_word()));
        }
        entries
    }

    fn write_v091_connection(&mut self) {
        let mut writes = v091::encode_handshake(b"", 0, 60);
        let properties = [encode_string_entry(b"connection_name", &self.create_text()), self.encode_v091_entries(true)];
        let login: [&[u8]; 4] = [
            &encode_long_string(&properties.concat()),
            b"\x05PLAIN",
            &encode_long_string(&[b"\0app\0".into(), self.create_marked_word()].concat()),
            b"\x05en_US",
        ];
        writes[2] = v091::encode_method(0, MethodId::ConnectionStartOk, &login);
        let mut connection = self.builder.connect_with_handshake(&writes);

        let queue = encode_short_string(&self.create_short_text());
        let arguments = encode_long_string(&self.encode_v091_entries(false));
        let no_wait_declare =
            v091::encode_method(1, MethodId::QueueDeclare, &[v091::TICKET, &queue, &[0x12], &arguments]);
        self.builder.send(&mut connection, Client, &no_wait_declare);
        for _ in 0..MESSAGE_COUNT {
            let (body, content_type) = self.create_body();
            let properties = [
                PROPERTY_FLAGS.into(),
                encode_short_string(content_type.as_bytes()),
                encode_long_string(&self.encode_v091_entries(true)),
                encode_short_string(&self.create_short_text()),
            ];
            let mut frames = v091::encode_method(1, MethodId::BasicPublish, &[v091::TICKET, &[0], &queue, &[0]]);
            frames.extend(v091::encode_content_header(1, body.len() as u64, &properties.concat()));
            for part in self.split_randomly(&body) {
                frames.extend(v091::encode_frame(v091::FRAME_BODY, 1, part));
            }
            self.send_with_loss(&mut connection, &frames, body.len());
        }
        let reason = encode_short_string(&self.create_short_text());
        let close = v091::encode_method(0, MethodId::ConnectionClose, &[&320_u16.to_be_bytes(), &reason, &[0; 4]]);
        self.builder.send(&mut connection, Broker, &close);
    }

    fn encode_v10_map(&mut self) -> Vec<u8> {
        let nested_list = v10::encode_list(&[&encode_string(&self.create_marked_word())]);
        encode_map(&[
            &encode_string(b"input"),
            &encode_string(&self.create_text()),
            &encode_string(self.generator.create_name().as_bytes()),
            &nested_list,
            &encode_string(b"context"),
            &v10::encode_binary(&self.create_unmarked_word()),
        ])
    }

    fn write_v10_connection(&mut self) {
        let mut writes = v10::encode_handshake(b"", 0);
        let [container_id, properties] = [encode_string(&self.create_text()), self.encode_v10_map()];
        let open = v10::encode_composite("open", &[&[&container_id[..]][..], &[NULL; 8], &[&properties]].concat());
        writes[0] = [v10::PROTOCOL_HEADER, &v10::encode_frame(0, &open)].concat();
        writes.extend([false, true].map(|is_receiver| v10::encode_attach(1, 0, is_receiver, b"/queues/jobs")));
        let mut connection = self.builder.connect_with_handshake(&writes);

        for delivery_id in 0..MESSAGE_COUNT {
            let body = match self.generator.rng.next_below(4) {
                0 => encode_described(section::AMQP_VALUE, &self.encode_v10_map()),
                1 => encode_described(section::AMQP_VALUE, &encode_string(&self.create_text())),
                _ => encode_described(section::DATA, &v10::encode_binary(&self.create_body().0)),
            };
            let annotations = encode_described(MESSAGE_ANNOTATIONS, &self.encode_v10_map());
            let properties = encode_described(section::APPLICATION_PROPERTIES, &self.encode_v10_map());
            let message = [&annotations[..], &properties, &body].concat();
            let parts = self.split_randomly(&message);
            let mut frames = Vec::new();
            for (part_number, part) in (1..).zip(&parts) {
                let [is_settled, has_more] = [true, part_number < parts.len()].map(v10::encode_boolean);
                let fields: [&[u8]; 6] =
                    [&v10::encode_uint(0), &v10::encode_uint(delivery_id), NULL, NULL, &is_settled, &has_more];
                frames.extend(v10::encode_frame(1, &[&v10::encode_composite("transfer", &fields)[..], part].concat()));
            }
            self.send_with_loss(&mut connection, &frames, body.len());
        }
        let condition = v10::encode_variable(0xb3, b"amqp:internal-error");
        let error =
            v10::encode_composite("error", &[&condition, &encode_string(&self.create_text()), &self.encode_v10_map()]);
        self.builder.send(&mut connection, Broker, &v10::encode_frame(0, &v10::encode_composite("close", &[&error])));
    }
}
