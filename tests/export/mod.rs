//! Generated files: extracts, the HTML report, the man page and shell completions.

mod extract;
mod harness;
mod html;
mod incomplete_capture;
mod man_page;
