//! Drawing primitives for the screens. Every function clips to its area, so any terminal size is safe.

pub mod chart;
mod cursor;
pub mod paint;
mod table;

pub use cursor::Cursor;
pub use table::{Column, Table};
