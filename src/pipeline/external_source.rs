//! The interface through which facts that no packet carries reach the model.

use crate::model::{ExternalInput, Model};

/// A supplier of [`ExternalInput`], such as the broker's state. It does its I/O elsewhere.
pub trait ExternalSource: Send {
    /// Returns the next input if one is ready. It is called before each batch, and must not block.
    fn poll_input(&mut self, model: &Model) -> Option<ExternalInput>;

    /// Returns the problem that currently keeps the source from supplying complete input.
    fn get_warning(&self) -> Option<&str> {
        None
    }
}
