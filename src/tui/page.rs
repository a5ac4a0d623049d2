//! The identifiers of the screens.

/// Identifies a screen. The variant's name is displayed on its tab and is part of a saved view.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::IntoStaticStr)]
pub enum Page {
    #[default]
    Overview,
    Connections,
    Tags,
    Heartbeats,
    Queues,
    Messages,
    Frames,
    /// The details of one finding. This screen opens from the overview and has no tab of its own.
    Finding,
}

impl Page {
    /// The screens that have a tab, in the order of the keys `1` to `7`.
    pub const TABS: [Self; 7] =
        [Self::Overview, Self::Connections, Self::Tags, Self::Heartbeats, Self::Queues, Self::Messages, Self::Frames];

    pub fn get_name(self) -> &'static str {
        self.into()
    }
}
