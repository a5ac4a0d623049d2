//! A packet-level AMQP analyzer. Data flows down this list and never back: a module imports only those above it.
//!
//! The library exists for the binary, its tests and its fuzz targets, and promises no stable interface.

pub mod base;

pub mod storage;

pub mod capture;

pub mod stream;

pub mod tcp;

pub mod tls;

pub mod wire;

pub mod broker_state;

pub mod management;

pub mod model;

pub mod rules;

pub mod pipeline;

pub mod body;

pub mod filter;

pub mod report;

pub mod render;

pub mod check;

pub mod snapshot;

pub mod extract;

pub mod history;

pub mod tui;

pub mod cli;
