//! The `frames` command, which prints one line per frame.

use std::io;

use anyhow::Result;

use super::listing::{ListingArgs, RecordPrinter, print_records};
use crate::cli::run_config::RunConfig;
use crate::cli::session::Session;
use crate::cli::source::ChildProcess;
use crate::cli::terminal;
use crate::filter::Scope;
use crate::model::Model;
use crate::render::LineWriter;
use crate::render::frames::FramePrinter;

pub fn run_frames(args: &ListingArgs, child_process: &mut ChildProcess) -> Result<()> {
    let RunConfig { options, filter, .. } = args.build_run_config(Scope::Frames)?;
    let session = Session::start(&args.common, options, child_process)?;
    let writer = LineWriter::new(io::stdout(), args.json);
    let input_names = session.input_names.clone();
    let printer = FramePrinter::new(writer, input_names, terminal::get_stdout_style(), filter, args.bodies);
    print_records(session, printer)
}

impl RecordPrinter for FramePrinter {
    const RECORD_NAME: &str = "frame";

    fn get_writer(&mut self) -> &mut LineWriter {
        &mut self.writer
    }

    fn count_records(model: &Model) -> u64 {
        model.frame_counts.get_total()
    }
}
