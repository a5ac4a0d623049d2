//! The broker's state: reading it from the management API and from files, and joining it to the traffic.

mod api;
mod fixtures;
mod harness;
mod joins;
mod mock_api;
mod option;
mod setup_removal;
