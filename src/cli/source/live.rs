//! Opens a network interface and the `-w` file, and then drops privileges.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, anyhow, ensure};

use super::input::{Input, SourceKind};
use crate::capture::live::{ANY_INTERFACE, LiveCapture, list_interfaces};
use crate::capture::{CaptureError, CaptureStorage, PcapFileWriter};
use crate::cli::common_args::CommonArgs;
use crate::cli::destination::{Destination, FileMode};
use crate::cli::output_file::resolve_destination;
use crate::cli::paths::{format_path, is_stdio};
use crate::cli::removal_guard::RemovalGuard;
use crate::cli::{privileges, terminal};
use crate::pipeline::PcapRecorder;
use crate::report::InputNames;

const KERNEL_BUFFER_SIZE: i32 = 64 << 20;
/// The UI's history allocates about 100 MB during the first burst. On a virtual machine, faulting those pages in can be
/// slower than the packet rate, and only the kernel buffer is allocated in advance.
const UI_KERNEL_BUFFER_SIZE: i32 = 128 << 20;
const MIN_RING_SIZE: u64 = 64 << 10;

/// Prints the output of `amqpscope -D`.
pub fn print_interfaces() -> Result<()> {
    let mut text = String::new();
    for interface in list_interfaces()? {
        text += format!("{:<16} {}", interface.name, interface.description).trim_end();
        text.push('\n');
    }
    terminal::print_text(&text)
}

/// Starts a capture that runs until `stop_requested` is set. When this returns, the process is no longer privileged.
pub fn open_interface(args: &CommonArgs, stop_requested: &Arc<AtomicBool>) -> Result<Input> {
    let name = args.interface.as_deref().unwrap_or(ANY_INTERFACE);
    let buffer_size = if args.is_ui { UI_KERNEL_BUFFER_SIZE } else { KERNEL_BUFFER_SIZE };
    let capture =
        LiveCapture::open(name, args.capture_filter.as_deref(), &args.ports, buffer_size, stop_requested.clone())
            .map_err(|error| add_permission_advice(error, args))?;
    let link_type = capture.get_link_type();
    let pcap_writer = args
        .write
        .as_deref()
        .map(|path| {
            create_pcap_writer(args, path, link_type).with_context(|| format!("cannot save to {}", format_path(path)))
        })
        .transpose()?;
    privileges::drop_privileges().context("cannot drop privileges")?;
    Ok(Input {
        source: Box::new(capture),
        names: InputNames { names: vec![format!("interface {name}")] },
        kind: SourceKind::Live,
        pcap_recorder: pcap_writer.map(PcapRecorder::new),
    })
}

/// Adds the ways of obtaining the permission to capture to `error`, if that is what it reports.
fn add_permission_advice(error: CaptureError, args: &CommonArgs) -> anyhow::Error {
    let CaptureError::PermissionDenied { name } = &error else { return error.into() };
    let executable = std::env::current_exe().map_or("amqpscope".into(), |path| format_path(&path));
    // `sudo` would reset the environment that the command needs, and a pipe cannot run a command.
    let alternatives = if args.has_child_command() {
        format!(
            "keep the environment:    sudo -E env \"PATH=$PATH\" {executable}, with the same arguments; the command \
             still runs as you"
        )
    } else {
        format!(
            "run as root:             sudo {executable}, with the same arguments\n  \
             capture with tcpdump:    sudo tcpdump -i {name} -U -w - | amqpscope -"
        )
    };
    let outcome = if args.has_child_command() { "The command was not run. " } else { "" };
    anyhow!(
        "{error}. {outcome}Use one of these:\n  \
         grant the capability:    sudo setcap cap_net_raw+ep {executable}\n  \
         {alternatives}\n  \
         in a container:          add NET_RAW to its capabilities, as with `docker run --cap-add NET_RAW`"
    )
}

/// Prepares the `-w` file. A file at `path` keeps its contents until the writer is published.
fn create_pcap_writer(args: &CommonArgs, path: &Path, link_type: u16) -> Result<PcapFileWriter> {
    const NOT_REGULAR: &str = "`-w` requires a regular file";
    ensure!(!is_stdio(path), NOT_REGULAR);
    let mut destination =
        resolve_destination(path, FileMode::Private, &args.list_input_paths())?.context(NOT_REGULAR)?;
    let max_size = args.ring.map(|size| size.as_u64());
    if let Some(max_size) = max_size {
        ensure!(
            max_size >= MIN_RING_SIZE,
            "`--ring` must be at least 64KiB, but is {max_size} bytes; specify a unit, as in 100MB"
        );
        ensure!(
            destination.is_replaceable()?,
            "`--ring` replaces the file repeatedly, without privileges; choose a directory that you can write to \
             without `sudo`"
        );
    } else {
        destination.allow_overwriting()?;
    }
    let storage = CaptureDestination { destination, is_ring: max_size.is_some(), removal_guard: None };
    Ok(PcapFileWriter::new(Box::new(storage), link_type, max_size)?)
}

struct CaptureDestination {
    destination: Destination,
    is_ring: bool,
    /// A busy ring is replaced so often that SIGKILL can arrive while its successor has the temporary name.
    removal_guard: Option<RemovalGuard>,
}

impl CaptureStorage for CaptureDestination {
    fn create_file(&self) -> io::Result<File> {
        self.destination.create_file()
    }

    fn publish_file(&mut self, file: File) -> io::Result<File> {
        if self.is_ring && self.removal_guard.is_none() {
            self.removal_guard = RemovalGuard::spawn(self.destination.get_temporary_path());
        }
        self.destination.publish_file(file)
    }
}
