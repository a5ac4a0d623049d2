//! Names the client of a step in a message trace.

use std::fmt::{self, Display};

use crate::model::{ChannelRef, Model};

/// Formats the name that the connection of `channel_ref` gave itself, or else the identity of its client.
pub fn format_client_name(model: &Model, channel_ref: ChannelRef) -> impl Display {
    let name =
        model.find_connection(channel_ref.connection_id).and_then(|connection| connection.identity.name.as_ref());
    fmt::from_fn(move |f| match name {
        Some(name) => name.fmt(f),
        None => model.clients[channel_ref.client].fmt(f),
    })
}
