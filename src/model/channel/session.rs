//! The state that an AMQP 1.0 session has in addition to that of a channel: its links and its delivery ids.

use foldhash::HashMap;
use slotmap::SlotMap;

use super::link::Link;
use crate::base::{Limit, Name, PerSide, Side};

slotmap::new_key_type! {
    /// A key of [`Session::links`].
    pub struct LinkId;
}

/// The links of a session. Each side refers to a link by a handle of its own choice.
#[derive(Default)]
pub struct Session {
    pub links: SlotMap<LinkId, Link>,
    links_by_handle: PerSide<HashMap<u32, LinkId>>,
    /// The links that only one side has attached, by name and sending side.
    half_attached_links: HashMap<(Name, Side), LinkId>,
    /// The highest delivery id of each side, widened to 64 bits.
    highest_delivery_ids: PerSide<Option<u64>>,
}

impl Session {
    /// Iterates over the links that neither side has detached.
    pub fn iter_links(&self) -> impl Iterator<Item = &Link> {
        self.links.values().filter(|link| !link.is_detaching)
    }

    /// Returns the link to which `side` has assigned `handle`.
    #[inline]
    pub fn find_link(&self, side: Side, handle: u32) -> Option<LinkId> {
        self.links_by_handle[side].get(&handle).copied().filter(|&link_id| self.links.contains_key(link_id))
    }

    /// Adds `link`, to which `side` has assigned `handle`. Returns `None` if [`Limit::Links`] has been reached.
    pub fn insert_link(&mut self, link: Link, side: Side, handle: u32) -> Option<LinkId> {
        if self.links.len() >= Limit::Links.get_value() {
            return None;
        }
        let link_id = self.links.insert(link);
        self.assign_handle(link_id, side, handle);
        Some(link_id)
    }

    pub fn assign_handle(&mut self, link_id: LinkId, side: Side, handle: u32) {
        self.links[link_id].handles[side] = Some(handle);
        self.links_by_handle[side].insert(handle, link_id);
    }

    /// Records that the link awaits the peer's `attach`.
    pub fn mark_half_attached(&mut self, link_id: LinkId) {
        let link = &self.links[link_id];
        self.half_attached_links.insert((link.name.clone(), link.sender), link_id);
    }

    /// Completes the half-attached link with `name` and `link_sender`, if there is one, with the `handle` of `side`.
    pub fn complete_attach(&mut self, name: &Name, link_sender: Side, side: Side, handle: u32) -> Option<LinkId> {
        let link_id = self.half_attached_links.remove(&(name.clone(), link_sender))?;
        self.links.get(link_id)?;
        self.assign_handle(link_id, side, handle);
        Some(link_id)
    }

    /// Releases the `handle` of `side`, and returns the link as it was before. The link is removed once no side is
    /// known to be attached.
    pub fn detach_link(&mut self, side: Side, handle: u32) -> Option<Link> {
        let link_id = self.links_by_handle[side].remove(&handle)?;
        let link = self.links.get_mut(link_id)?;
        if link.is_detaching || link.handles[side.get_peer()].is_none() {
            return self.links.remove(link_id);
        }
        let attached_link = link.clone();
        link.is_detaching = true;
        Some(attached_link)
    }

    /// Widens a 32-bit `delivery_id` of `sender` to the 64-bit value that is nearest to its highest id so far.
    /// Delivery ids wrap around, but the trackers need ascending numbers.
    #[inline]
    pub fn widen_delivery_id(&self, sender: Side, delivery_id: u32) -> u64 {
        let widened = self.highest_delivery_ids[sender].and_then(|highest_id| {
            let distance = delivery_id.wrapping_sub(highest_id as u32) as i32;
            highest_id.checked_add_signed(distance.into())
        });
        widened.unwrap_or(delivery_id.into())
    }

    /// Records a new delivery of `sender` and returns its widened id.
    #[inline]
    pub fn record_delivery_id(&mut self, sender: Side, delivery_id: u32) -> u64 {
        let widened_id = self.widen_delivery_id(sender, delivery_id);
        self.highest_delivery_ids[sender] = self.highest_delivery_ids[sender].max(Some(widened_id));
        widened_id
    }
}
