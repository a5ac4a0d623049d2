//! The layers from capture files to frames: file formats, link types, TCP, TLS, AMQP 0-9-1 and AMQP 1.0.

mod file_encoder;
mod file_formats;
mod fixtures;
mod links;
mod resync;
mod sample;
mod tls;
mod v091;
mod v10_messages;
mod v10_types;
