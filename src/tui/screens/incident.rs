//! The overview's preview of an incident, with a row for each client.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::Line;

use super::finding::MAX_PREVIEW_HEIGHT;
use crate::base::text::format_count;
use crate::render::incident::CLIENT_COLUMNS;
use crate::report::IncidentEntry;
use crate::tui::context::ScreenContext;
use crate::tui::theme::{BOLD, DIM, PLAIN, WARNING};
use crate::tui::widgets::paint::{self, build_line, wrap_text};
use crate::tui::widgets::{Column, Cursor, Table};

/// The indexes in [`CLIENT_COLUMNS`] of `connections` and `unacked`, which a narrow panel omits.
const OPTIONAL_COLUMN_INDEXES: [usize; 2] = [1, 5];
const WIDE_TABLE_MIN_WIDTH: u16 = 110;

fn format_heading(incident: &IncidentEntry, width: u16, context: &ScreenContext<'_>) -> Vec<Line<'static>> {
    let mut lines = wrap_text("".into(), &incident.message, BOLD, width);
    lines.extend(wrap_text("".into(), &incident.format_extent(context.view_model.start_time), DIM, width));
    lines
}

/// Returns the height at which [`draw_incident`] shows all of `incident` in a panel of `panel_width` columns.
pub fn get_incident_height(incident: &IncidentEntry, panel_width: u16, context: &ScreenContext<'_>) -> u16 {
    let heading = format_heading(incident, panel_width.saturating_sub(paint::PANEL_OVERHEAD_WIDTH), context);
    // The table has a header row.
    (heading.len() + 1 + incident.clients.len()).min(MAX_PREVIEW_HEIGHT) as u16 + paint::PANEL_BORDER_HEIGHT
}

/// Draws `incident` in `area`. `cursor` scrolls its clients.
pub fn draw_incident(
    buffer: &mut Buffer,
    area: Rect,
    incident: &IncidentEntry,
    cursor: &mut Cursor,
    is_focused: bool,
    context: &ScreenContext<'_>,
) {
    let title = format!("{} · {}", incident.format_label(), format_count(incident.clients.len(), "client"));
    let inner_area = paint::draw_panel(buffer, area, title, is_focused);
    let text_area = paint::add_padding(inner_area);
    let heading = format_heading(incident, text_area.width, context);
    paint::draw_lines(buffer, text_area, &heading);

    let format_row = |entry| -> Vec<_> {
        let cells = incident.format_client_cells(entry).into_iter();
        cells.map(|cell| build_line(cell, if entry.is_unrecovered() { WARNING } else { PLAIN })).collect()
    };
    let rows: Vec<_> = incident.clients.iter().map(format_row).collect();
    let max_column_width = usize::from(inner_area.width / 4);
    let cell_count = rows.first().map_or(0, Vec::len);
    let columns: Vec<_> = (CLIENT_COLUMNS.iter().take(cell_count).enumerate())
        .map(|(index, definition)| {
            let content_width = rows.iter().map(|cells| cells[index].width()).max().unwrap_or(0);
            let limit = if index == 0 && inner_area.width >= WIDE_TABLE_MIN_WIDTH {
                2 * max_column_width
            } else {
                max_column_width
            };
            let width = content_width.min(limit).max(definition.title.len()) as u16;
            let create = if definition.is_right_aligned { Column::new_right_aligned } else { Column::new };
            let min_table_width = if OPTIONAL_COLUMN_INDEXES.contains(&index) { WIDE_TABLE_MIN_WIDTH } else { 0 };
            create(definition.title, width).with_min_table_width(min_table_width)
        })
        .collect();
    let table = Table { columns: &columns, row_count: rows.len(), is_focused };
    table.draw(buffer, paint::skip_rows(inner_area, heading.len()), cursor, |range| rows[range].to_vec());
    paint::draw_caption(buffer, area, cursor.format_position());
}
