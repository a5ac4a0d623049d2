//! The record from which changes of the topology are reverted.
//!
//! A request with `no-wait` takes effect immediately, because no response follows. The broker can still refuse it.

use super::binding_table::{Binding, BindingId, Destination};
use super::entities::Lifecycle;
use crate::model::ids::ExchangeId;

/// The steps that revert the changes of one request, in the order of those changes.
#[derive(Default)]
pub struct Journal(pub(super) Vec<UndoStep>);

pub(super) enum UndoStep {
    RestoreLifecycle(Destination, Lifecycle),
    InsertBinding(ExchangeId, Binding),
    RemoveBinding(ExchangeId, BindingId),
}
