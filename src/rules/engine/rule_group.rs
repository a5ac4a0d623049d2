//! The interface between the dispatcher and the rules.

use super::context::{ChannelContext, ConnectionContext, RuleContext};
use crate::model::EventKind;

/// A set of related rules and the state that they share.
///
/// Each event is passed to exactly one of these methods, as `EventScope::from_kind` in the dispatcher selects.
pub trait RuleGroup {
    /// Handles an event that has no connection, such as `Tick`, or one that occurs per message, such as `Published`.
    ///
    /// For a per-message event, an implementation should apply its cheap conditions first and only then call
    /// [`RuleContext::resolve_channel`].
    #[inline]
    fn handle_event(&mut self, _context: &mut RuleContext, _kind: &EventKind) {}

    /// Handles an event that concerns a connection as a whole.
    fn handle_connection_event(&mut self, _context: &mut ConnectionContext, _kind: &EventKind) {}

    /// Handles an event on a channel that does not occur for every message.
    fn handle_channel_event(&mut self, _context: &mut ChannelContext, _kind: &EventKind) {}
}
