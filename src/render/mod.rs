//! Renders reports, findings, frames and messages as text, JSON and HTML.
//!
//! No function here opens a file or queries the terminal: callers pass the writer and the [`TextStyle`].

pub mod body;
pub mod client_name;
pub mod explain;
pub mod finding;
pub mod follow;
pub mod format;
pub mod frames;
pub mod html;
pub mod incident;
pub mod json;
mod line_writer;
pub mod messages;
mod report_text;
mod rows;
pub mod schema;
pub mod selection;
mod table;
mod text_style;
pub mod wall_clock;

pub use line_writer::LineWriter;
pub use text_style::TextStyle;
