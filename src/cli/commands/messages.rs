//! The `messages` command, which prints one line per message trace.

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
use crate::render::messages::MessagePrinter;

pub fn run_messages(args: &ListingArgs, child_process: &mut ChildProcess) -> Result<()> {
    let RunConfig { mut options, filter, .. } = args.build_run_config(Scope::Messages)?;
    // Only the JSON output includes message properties.
    options.model.retains_properties |= args.json;
    let session = Session::start(&args.common, options, child_process)?;
    let printer = MessagePrinter {
        writer: LineWriter::new(io::stdout(), args.json),
        input_names: session.input_names.clone(),
        style: terminal::get_stdout_style(),
        filter,
        includes_bodies: args.bodies,
    };
    print_records(session, printer)
}

impl RecordPrinter for MessagePrinter {
    const RECORD_NAME: &str = "message";

    fn get_writer(&mut self) -> &mut LineWriter {
        &mut self.writer
    }

    fn count_records(model: &Model) -> u64 {
        model.traces.get_message_count()
    }
}
