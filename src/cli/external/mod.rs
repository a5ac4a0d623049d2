//! Opens the sources of the facts that do not come from packets: the broker's state and the local processes.

mod broker;
#[cfg(target_os = "linux")]
mod process_table;
#[cfg(target_os = "linux")]
mod processes;

use anyhow::Result;

use super::common_args::CommonArgs;
use crate::pipeline::{ExternalSource, PipelineOptions};

/// Opens the sources that `args` select. It must be called before privileges are dropped, and starts no thread.
pub fn open_external_sources(args: &CommonArgs, options: &mut PipelineOptions) -> Result<Vec<Box<dyn ExternalSource>>> {
    #[cfg_attr(not(target_os = "linux"), expect(unused_mut))]
    let mut sources = Vec::from_iter(broker::open_broker_source(args, options)?);
    #[cfg(target_os = "linux")]
    if args.is_live() {
        sources.push(Box::new(processes::ProcessSource::new(!args.has_child_command())));
    }
    Ok(sources)
}
