//! TCP reassembly: converts captured segments into the events of [`crate::stream`].

mod direction;
mod flow;
mod nat;
mod reassembler;

pub use reassembler::{Reassembler, SegmentLocation};

#[cfg(test)]
mod tests;
