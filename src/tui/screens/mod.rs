//! The screens of the UI. A screen stores only its selection state, so the back stack can hold cheap clones of it.

mod activity_chart;
mod connection_tree;
mod connections;
mod dissection;
mod finding;
mod follow_cursor;
mod frames;
mod heartbeats;
mod hex;
mod incident;
mod lifelines;
mod messages;
mod overview;
mod overview_rows;
mod queue_details;
mod queues;
mod rate_chart;
mod screen;
mod tag_chart;
mod tags;
mod trace;

pub use screen::Screen;

use super::page::Page;

/// The current page and the state of every screen.
#[derive(Clone, Default)]
pub struct Screens {
    pub page: Page,
    overview: overview::OverviewScreen,
    connections: connections::ConnectionsScreen,
    tags: tags::TagsScreen,
    heartbeats: heartbeats::HeartbeatsScreen,
    queues: queues::QueuesScreen,
    messages: messages::MessagesScreen,
    frames: frames::FramesScreen,
    finding: finding::FindingScreen,
}

impl Screens {
    pub fn get_current_screen(&mut self) -> &mut dyn Screen {
        match self.page {
            Page::Overview => &mut self.overview,
            Page::Connections => &mut self.connections,
            Page::Tags => &mut self.tags,
            Page::Heartbeats => &mut self.heartbeats,
            Page::Queues => &mut self.queues,
            Page::Messages => &mut self.messages,
            Page::Frames => &mut self.frames,
            Page::Finding => &mut self.finding,
        }
    }
}
