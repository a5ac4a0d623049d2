//! Captures packets from a network interface through libpcap.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use pcap::{Active, Capture, Device};

use super::batch::{PacketBatch, PacketSource, SourceEvent};
use super::dissect::{self, IpDefragmenter};
use super::error::CaptureError;
use super::file_format::MAX_SNAP_LENGTH;
use super::link;
use super::live_clock::{ClockReading, LiveClock};
use crate::base::text::{SanitizedText, join_items};
use crate::base::{PacketId, PacketRef, Timestamp};

/// The pseudo-interface that captures on all interfaces.
pub const ANY_INTERFACE: &str = "any";
/// The kernel delivers a partly filled ring buffer block after this time. Immediate mode has a lower latency, but a
/// much lower throughput.
const BLOCK_TIMEOUT: Duration = Duration::from_millis(20);
/// An upper bound on the time from a packet's timestamp until the kernel makes it readable.
const MAX_DELIVERY_DELAY: Duration = Duration::from_millis(100);
const DROP_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// One line of `amqpscope -D`.
pub struct InterfaceInfo {
    pub name: String,
    /// libpcap's description, the addresses, and `down` if the interface is not up.
    pub description: String,
}

pub fn list_interfaces() -> Result<Vec<InterfaceInfo>, CaptureError> {
    let devices = Device::list()
        .map_err(|error| CaptureError::Interface { name: ANY_INTERFACE.into(), cause: error.to_string() })?;
    let describe_device = |device: Device| {
        let addresses = device.addresses.iter().map(|address| address.addr.to_string());
        let state = (!device.flags.is_up()).then(|| "down".to_string());
        let description = join_items(device.desc.into_iter().chain(addresses).chain(state), ", ");
        InterfaceInfo { name: device.name, description }
    };
    Ok(devices.into_iter().map(describe_device).collect())
}

/// A [`PacketSource`] for one network interface.
pub struct LiveCapture {
    interface_name: String,
    capture: Capture<Active>,
    link_type: u16,
    defragmenter: IpDefragmenter,
    clock: LiveClock,
    stop_requested: Arc<AtomicBool>,
    /// The time at which `stop_requested` was first observed. All earlier packets are still delivered.
    stop_time: Option<Timestamp>,
    last_packet: Option<PacketRef>,
    /// The value of libpcap's wrapping drop counter at `last_drop_check`.
    drop_count: u32,
    last_drop_check: Instant,
}

impl LiveCapture {
    /// Starts capturing on `interface_name`, with a kernel buffer of `buffer_size` bytes, until `stop_requested` is
    /// set.
    ///
    /// The kernel applies `bpf_filter`. If there is none, it filters by `ports`, unless that list is empty.
    pub fn open(
        interface_name: &str,
        bpf_filter: Option<&str>,
        ports: &[u16],
        buffer_size: i32,
        stop_requested: Arc<AtomicBool>,
    ) -> Result<Self, CaptureError> {
        let mut capture = activate_capture(interface_name, buffer_size)
            .map_err(|error| classify_open_error(interface_name, &error))?;
        // A child process must not inherit the capture socket.
        #[cfg(unix)]
        nix::fcntl::fcntl(&capture, nix::fcntl::FcntlArg::F_SETFD(nix::fcntl::FdFlag::FD_CLOEXEC))
            .map_err(|error| CaptureError::Interface { name: interface_name.into(), cause: error.to_string() })?;
        let filter = bpf_filter.map(String::from).or_else(|| build_port_filter(ports));
        if let Some(filter) = &filter {
            capture.filter(filter, true).map_err(|error| CaptureError::InvalidFilter {
                filter: SanitizedText(filter.as_bytes()).to_string(),
                cause: format_pcap_error(&error),
            })?;
        }
        let mut link_type = capture.get_datalink().0 as u16;
        if link::DLT_RAW_VALUES.contains(&link_type) {
            link_type = link::LINKTYPE_RAW;
        }
        tracing::info!(interface = interface_name, link_type, buffer_size, filter, "started a live capture");
        Ok(Self {
            interface_name: SanitizedText(interface_name.as_bytes()).to_string(),
            capture,
            link_type,
            defragmenter: IpDefragmenter::default(),
            clock: LiveClock::new(ClockReading::read_clocks()),
            stop_requested,
            stop_time: None,
            last_packet: None,
            drop_count: 0,
            last_drop_check: Instant::now(),
        })
    }

    pub fn get_link_type(&self) -> u16 {
        self.link_type
    }

    /// Copies packets from the kernel buffer to `batch` without blocking.
    fn read_packets(&mut self, batch: &mut PacketBatch) -> Result<ReadStatus, pcap::Error> {
        // The loop stops before the next packet is likely to outgrow the buffer. Growing would double the buffer, and
        // page faults on fresh memory are the main cost during a burst.
        batch.ensure_buffer_size(PacketBatch::TARGET_SIZE);
        let mut max_packet_length = 0;
        while batch.used_length + max_packet_length < PacketBatch::TARGET_SIZE {
            let packet = match self.capture.next_packet() {
                Ok(packet) => packet,
                Err(pcap::Error::TimeoutExpired) => return Ok(ReadStatus::Drained),
                Err(error) => return Err(error),
            };
            let timeval = packet.header.ts;
            let packet_number = self.last_packet.map_or(1, |last_packet| last_packet.packet_id.get_number() + 1);
            let packet_ref = PacketRef {
                time: Timestamp::from_nanos(timeval.tv_sec as u64 * 1_000_000_000 + timeval.tv_usec as u64 * 1000),
                packet_id: PacketId::new(0, packet_number),
            };
            self.last_packet = Some(packet_ref);
            max_packet_length = max_packet_length.max(packet.data.len());
            let raw_range = batch.append_bytes(packet.data);
            let PacketBatch { packets, bytes, .. } = batch;
            dissect::push_packet(packets, bytes, packet_ref, self.link_type, raw_range, packet.header.len);
        }
        Ok(ReadStatus::BatchFull)
    }

    /// Blocks for at most [`MAX_DELIVERY_DELAY`]. libpcap's own timeout may never expire on an idle interface.
    #[cfg(unix)]
    fn wait_until_readable(&self) {
        use std::os::fd::AsFd;

        use nix::poll::{PollFd, PollFlags, poll};
        // `EINTR` only shortens the wait, and the next read reports any other error.
        _ = poll(&mut [PollFd::new(self.capture.as_fd(), PollFlags::POLLIN)], MAX_DELIVERY_DELAY.as_millis() as u16);
    }

    #[cfg(not(unix))]
    fn wait_until_readable(&self) {
        std::thread::sleep(BLOCK_TIMEOUT);
    }

    /// Adds an event to `batch` if the kernel has dropped packets since the previous call.
    fn report_drops(&mut self, batch: &mut PacketBatch) {
        self.last_drop_check = Instant::now();
        if let Ok(statistics) = self.capture.stats()
            && statistics.dropped != self.drop_count
        {
            let new_drop_count = statistics.dropped.wrapping_sub(self.drop_count);
            batch.source_events.push(SourceEvent::PacketsDropped(new_drop_count.into()));
            self.drop_count = statistics.dropped;
        }
    }
}

/// The reason why [`LiveCapture::read_packets`] stopped.
enum ReadStatus {
    /// The kernel buffer is empty.
    Drained,
    BatchFull,
}

impl PacketSource for LiveCapture {
    fn fill_batch(&mut self, batch: &mut PacketBatch) -> bool {
        batch.clear();
        self.wait_until_readable();
        let is_stop_requested = self.stop_requested.load(Relaxed);
        // This reading precedes the packets' delivery, so an empty kernel buffer proves that none is older.
        self.clock.apply_reading(ClockReading::read_clocks(), batch);
        let start_time = self.clock.get_current_time();
        if is_stop_requested {
            self.stop_time.get_or_insert(start_time);
        }
        let result = self.read_packets(batch);
        self.clock.apply_reading(ClockReading::read_clocks(), batch);
        if matches!(result, Ok(ReadStatus::Drained)) {
            let watermark_nanos = start_time.as_nanos().saturating_sub(MAX_DELIVERY_DELAY.as_nanos() as u64);
            batch.watermark = Some(Timestamp::from_nanos(watermark_nanos));
        }
        self.clock.correct_batch(batch);
        self.last_packet = batch.packets.last().map(|packet| packet.packet_ref).or(self.last_packet);
        let has_more = match result {
            Ok(_) => self.stop_time.is_none_or(|stop_time| self.clock.get_delivered_until() < stop_time),
            Err(error) => {
                batch.source_events.push(SourceEvent::InterfaceFailed {
                    interface_name: self.interface_name.clone(),
                    last_packet: self.last_packet,
                    reason: format_pcap_error(&error),
                });
                false
            }
        };
        if !has_more || self.last_drop_check.elapsed() > DROP_CHECK_INTERVAL {
            self.report_drops(batch);
        }
        self.defragmenter.defragment_batch(batch);
        has_more
    }
}

fn activate_capture(interface_name: &str, buffer_size: i32) -> Result<Capture<Active>, pcap::Error> {
    Capture::from_device(interface_name)?
        .snaplen(MAX_SNAP_LENGTH as i32)
        .buffer_size(buffer_size)
        .timeout(BLOCK_TIMEOUT.as_millis() as i32)
        // The `any` pseudo-interface does not support promiscuous mode.
        .promisc(interface_name != ANY_INTERFACE)
        .open()?
        .setnonblock()
}

/// Returns a BPF expression that discards TCP on ports other than `ports`, or `None` if `ports` is empty.
fn build_port_filter(ports: &[u16]) -> Option<String> {
    if ports.is_empty() {
        return None;
    }
    let port_terms = join_items(ports.iter().map(|port| format!("port {port}")), " or ");
    // The kernel cannot see the TCP ports of a tunneled packet or of a fragment with a nonzero offset. Those pass, and
    // are filtered after dissection.
    Some(format!("not tcp or {port_terms} or ip[6:2] & 0x1fff != 0"))
}

/// Returns libpcap's message without the prefix that the `pcap` crate adds.
fn format_pcap_error(error: &pcap::Error) -> String {
    match error {
        pcap::Error::PcapError(message) => message.clone(),
        _ => error.to_string(),
    }
}

fn classify_open_error(interface_name: &str, error: &pcap::Error) -> CaptureError {
    let interfaces = list_interfaces().unwrap_or_default();
    let name = SanitizedText(interface_name.as_bytes()).to_string();
    // The name is checked first, because libpcap reports missing privileges before it looks the name up.
    if !interfaces.is_empty() && interfaces.iter().all(|interface| interface.name != interface_name) {
        let available = join_items(interfaces.iter().map(|interface| &interface.name), ", ");
        CaptureError::UnknownInterface { name, available }
    } else if is_capture_denied() {
        CaptureError::PermissionDenied { name }
    } else {
        CaptureError::Interface { name, cause: format_pcap_error(error) }
    }
}

/// Returns whether the kernel refuses this process a packet socket, which is libpcap's first privileged operation.
///
/// The `pcap` crate discards libpcap's `PCAP_ERROR_PERM_DENIED` status, and the error text varies between versions.
#[cfg(target_os = "linux")]
fn is_capture_denied() -> bool {
    use nix::errno::Errno;
    use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
    // A packet socket without a protocol receives nothing.
    let result = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None);
    matches!(result, Err(Errno::EPERM | Errno::EACCES))
}

/// Returns whether this process may not open the BPF device through which libpcap captures on macOS and the BSDs.
#[cfg(not(target_os = "linux"))]
fn is_capture_denied() -> bool {
    std::fs::File::open("/dev/bpf0").is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
}
