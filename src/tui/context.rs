//! The data that a screen can read, and the selection that a jump carries from one screen to another.

use std::cmp::Reverse;

use super::analysis_state::AnalysisState;
use super::connection_list::ChannelTagsKey;
use super::matches::RowSet;
use super::query::FilterQuery;
use super::view_model::{TopologyView, ViewModel};
use crate::base::{PacketRef, Side, Timestamp};
use crate::history::{ChannelTags, FrameRow, History, RowKind, TagKind};
use crate::model::Model;
use crate::render::format::format_time_offset;
use crate::render::wall_clock::format_date_time_and_offset;

/// The number of rows after a frame that are searched for the last frame of its message.
const MAX_LOOKAHEAD_FRAMES: u64 = 2000;
/// The number of pages of the frame log that are searched for a frame with a given time.
const MAX_SEARCHED_PAGES: usize = 8;

/// Everything that is known about the selected item. Each screen uses the part that it can show.
#[derive(Clone, Copy, Default)]
pub struct Selection {
    pub time: Option<Timestamp>,
    /// The sequential id of the connection.
    pub connection_id: Option<u64>,
    pub channel: Option<u16>,
    pub tag: Option<(TagKind, u64)>,
    /// The sequential id of the message.
    pub message_id: Option<u64>,
    pub finding_id: Option<u32>,
    pub frame_number: Option<u64>,
    /// The number of a requested packet that completes no frame. `frame_number` is then the last frame before it.
    pub unmatched_packet: Option<u64>,
}

/// The known attributes of a frame to find. A packet can complete hundreds of frames, so the best match is chosen.
#[derive(Clone, Copy, Default)]
pub struct FrameQuery<'a> {
    pub time: Timestamp,
    pub packet: Option<u64>,
    pub connection_id: Option<u64>,
    pub channel: Option<u16>,
    pub sender: Option<Side>,
    /// The method name or the frame type.
    pub name: Option<&'a str>,
    pub tag: Option<u64>,
    pub message_id: Option<u64>,
}

/// The quality of the match between a row and a [`FrameQuery`]. The greatest rank is the best match.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum MatchRank {
    /// The row is not in the requested packet. The last such row is the best.
    EarlierPacket { time: Timestamp, number: u64 },
    /// The row is in the requested packet. The first row with the best matches is the best.
    SamePacket {
        /// Whether the sender, channel, name, tag and message match, in that order of priority.
        attribute_matches: [bool; 5],
        number: Reverse<u64>,
    },
}

impl FrameQuery<'_> {
    /// Creates a query for any frame of the connection `connection_id` that `packet_ref` completes.
    pub fn from_packet(packet_ref: PacketRef, connection_id: u64) -> Self {
        Self {
            time: packet_ref.time,
            packet: Some(packet_ref.packet_id.get_number()),
            connection_id: Some(connection_id),
            ..Self::default()
        }
    }

    /// Ranks `row`, whose number is `number`. Returns `None` if it is too late or belongs to another connection.
    fn rank_row(&self, number: u64, row: &FrameRow<'_>) -> Option<MatchRank> {
        let header = &row.header;
        let PacketRef { time, packet_id } = header.packet_ref;
        if time > self.time || self.connection_id.is_some_and(|id| id != header.connection_id) {
            return None;
        }
        if time < self.time || self.packet.is_some_and(|packet| packet != packet_id.get_number()) {
            return Some(MatchRank::EarlierPacket { time, number });
        }
        let attribute_matches = [
            self.sender == Some(header.sender),
            self.channel == Some(header.channel),
            self.name == Some(header.name),
            self.tag.is_some() && self.tag == row.tag,
            self.message_id.is_some() && self.message_id == row.message_id,
        ];
        Some(MatchRank::SamePacket { attribute_matches, number: Reverse(number) })
    }
}

/// Read access to the analysis, the view model and the filter, for one call of a screen.
pub struct ScreenContext<'a> {
    pub state: &'a AnalysisState,
    pub view_model: &'a ViewModel,
    pub query: &'a FilterQuery,
}

impl ScreenContext<'_> {
    pub fn get_model(&self) -> &Model {
        self.state.analysis.get_model()
    }

    pub fn get_history(&self) -> &History {
        self.state.get_history()
    }

    pub fn get_topology(&self) -> &TopologyView {
        self.view_model.get_topology(self.get_model())
    }

    /// Formats `time` relative to the start of the capture.
    pub fn format_time_offset(&self, time: Timestamp) -> String {
        format_time_offset(time, self.view_model.start_time)
    }

    /// Formats `time` as a wall-clock time, followed by its offset from the start of the capture.
    pub fn format_full_time(&self, time: Timestamp) -> String {
        format_date_time_and_offset(time, self.view_model.start_time)
    }

    pub fn get_frame_rows(&self) -> RowSet<'_> {
        let matches = self.query.frames.as_ref().map(|search| &search.matches);
        RowSet { number_range: self.view_model.frame_range.clone(), matches }
    }

    pub fn get_message_rows(&self) -> RowSet<'_> {
        let matches = self.query.messages.as_ref().map(|search| &search.matches);
        RowSet { number_range: self.view_model.message_range.clone(), matches }
    }

    /// Returns the result of `inspect` on the frame row `number`, or `None` if that row is not retained.
    pub fn with_frame<R>(&self, number: u64, inspect: impl FnOnce(&FrameRow<'_>) -> R) -> Option<R> {
        self.get_history().frames.with_row(number, inspect)
    }

    pub fn get_channel_tags(&self, key: ChannelTagsKey) -> Option<&ChannelTags> {
        self.get_history().tags.get_channel_tags(key.channel_id, key.kind)
    }

    /// Returns when either side of the connection `connection_id` first sent data.
    pub fn get_first_activity_time(&self, connection_id: u64) -> Option<Timestamp> {
        let model_id = self.view_model.connections.get(connection_id)?.model_id;
        let burst_history = &self.get_history().bursts;
        let first_bursts =
            Side::BOTH.into_iter().filter_map(|sender| burst_history.get_bursts(model_id, sender).first());
        first_bursts.map(|burst| burst.first.time).min()
    }

    /// Finds the tag spans of the channel that had the selected number at the selected time. If no channel is selected,
    /// the newest channel of the selected connection is used. Deliveries are preferred unless a tag is selected.
    pub fn find_channel_tags_key(&self, selection: &Selection) -> Option<ChannelTagsKey> {
        let is_match = |key: &ChannelTagsKey| {
            let was_open = selection.time.is_none_or(|time| key.first_time <= time);
            selection.connection_id == Some(key.connection_id)
                && selection.channel.is_none_or(|channel| channel == key.channel_number && was_open)
                && selection.tag.is_none_or(|(kind, _)| kind == key.kind)
        };
        let keys = self.view_model.connections.tag_keys.iter().copied();
        keys.filter(is_match).max_by_key(|key| (key.first_time, key.kind == TagKind::Delivery))
    }

    /// Selects the frame that best matches `query`. The selection has no frame number if no such frame is retained.
    pub fn find_frame(&self, query: FrameQuery<'_>) -> Selection {
        let pages = self.get_history().frames.get_log().find_pages_near(query.time);
        let numbers = pages.into_iter().take(MAX_SEARCHED_PAGES).flatten();
        match numbers.filter_map(|number| self.with_frame(number, |row| query.rank_row(number, row))?).max() {
            Some(MatchRank::SamePacket { number: Reverse(number), .. }) => self.select_frame(number),
            Some(MatchRank::EarlierPacket { number, .. }) => {
                Selection { unmatched_packet: query.packet, ..self.select_frame(number) }
            }
            None => Selection {
                time: Some(query.time),
                connection_id: query.connection_id,
                channel: query.channel,
                ..Selection::default()
            },
        }
    }

    /// Returns the selection of the frame row `number`, which is empty if that row is not retained.
    pub fn select_frame(&self, number: u64) -> Selection {
        let selection = self.with_frame(number, |row| self.select_row(number, row)).unwrap_or_default();
        // A duplicate ack settles nothing, so only the span of its tag identifies its message.
        let find_message_by_tag = || {
            let (_, tag) = selection.tag?;
            self.get_channel_tags(self.find_channel_tags_key(&selection)?)?.find_span(tag)?.message_id
        };
        Selection { message_id: selection.message_id.or_else(find_message_by_tag), ..selection }
    }

    fn select_row(&self, number: u64, row: &FrameRow<'_>) -> Selection {
        let header = &row.header;
        let (tag, message_id) = match row.message_id {
            None if row.is_content => self.find_tag_and_message_id(number, row).unwrap_or((row.tag, None)),
            message_id => (row.tag, message_id),
        };
        // Delivery tags are in the broker's messages and in the client's settlements. Confirm numbers are the reverse.
        let is_from_broker = header.sender == Side::Broker;
        let tag_kind = if row.is_content == is_from_broker { TagKind::Delivery } else { TagKind::Confirm };
        // Channel 0 is the connection itself in AMQP 0-9-1, but an ordinary session in AMQP 1.0.
        let is_on_channel = header.channel > 0 || (row.is_v10 && header.kind != RowKind::Heartbeat);
        Selection {
            time: Some(header.packet_ref.time),
            connection_id: Some(header.connection_id),
            channel: is_on_channel.then_some(header.channel),
            tag: tag.map(|tag| (tag_kind, tag)),
            message_id,
            frame_number: Some(number),
            ..Selection::default()
        }
    }

    /// Searches forward from `row`, whose number is `number`, for the frame that completes its message. Returns the tag
    /// and the message id of that frame.
    fn find_tag_and_message_id(&self, number: u64, row: &FrameRow<'_>) -> Option<(Option<u64>, Option<u64>)> {
        let get_direction = |row: &FrameRow<'_>| (row.header.connection_id, row.header.channel, row.header.sender);
        let inspect = |later_row: &FrameRow<'_>| {
            let is_completing = get_direction(later_row) == get_direction(row) && later_row.message_id.is_some();
            is_completing.then_some((later_row.tag, later_row.message_id))
        };
        (number..number + MAX_LOOKAHEAD_FRAMES).map_while(|number| self.with_frame(number, inspect)).flatten().next()
    }
}
