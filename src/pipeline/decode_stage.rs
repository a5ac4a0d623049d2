//! The first pipeline stage, which turns packet batches into the model's input.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::FairMutex;
use smallvec::SmallVec;

use super::batch_source::BatchSource;
use super::options::PipelineOptions;
use super::packet_stats::PacketStats;
use super::recorder::Recorder;
use super::skip_log::SkipLog;
use crate::base::{PacketRef, Timestamp};
use crate::capture::{Packet, PacketBatch, PacketContent, SourceEvent, WindowStart};
use crate::model::EventMask;
use crate::model::input::{BatchWriter, ControlEvent, InputBatch};
use crate::storage::{POOL_SIZE, run_buffer_pipeline};
use crate::stream::DetectionState;
use crate::tcp::Reassembler;
use crate::wire::{Decoder, DecoderOptions};

/// The model takes about 0.5 ms for this many entries, which amortizes a thread wake-up. A larger batch would not fit
/// in the CPU cache.
const TARGET_ENTRY_COUNT: usize = 6_000;
/// The maximum number of packet batches per decoded batch. It bounds the memory for large message bodies, which produce
/// few entries.
const MAX_PACKET_BATCHES: usize = 32;
/// The limits on the packet bytes and the entries that are decoded for a blocked analysis stage, if the source
/// [must keep decoding](BatchSource::must_keep_decoding).
const MAX_BACKLOG_BYTES: u64 = 64 << 20;
const MAX_BACKLOG_ENTRY_COUNT: usize = 500_000;

/// The amount of input that has been decoded.
#[derive(Clone, Copy, Default)]
pub struct InputProgress {
    /// The number of input bytes, before decompression.
    pub bytes_read: u64,
    /// Every packet with an earlier timestamp has been decoded. Only a live capture sets this.
    pub watermark: Option<Timestamp>,
    /// The number of key log lines that held a usable TLS secret.
    pub tls_secret_count: usize,
    /// Whether the input has ended. This is set only in the last batch.
    pub is_finished: bool,
}

/// The output of the decode stage for one or more packet batches.
#[derive(Default)]
pub struct DecodedBatch {
    pub(super) model_input: InputBatch,
    /// This covers only the packets since the previous decoded batch.
    pub(super) packet_stats: PacketStats,
    pub(super) progress: InputProgress,
    /// This is set if the window of `--since` starts directly after this batch.
    pub(super) window_start: Option<WindowStart>,
}

/// Owns TCP reassembly, TLS decryption and frame decoding, and the recorders.
pub struct DecodeStage {
    reassembler: Reassembler<Decoder<BatchWriter>>,
    /// See [`PipelineOptions::ports`].
    ports: Vec<u16>,
    /// This covers the packets since the last call of [`Self::take_output`].
    packet_stats: PacketStats,
    progress: InputProgress,
    /// While this is set, the output must be sent before another batch is decoded.
    window_start: Option<WindowStart>,
    recorders: Vec<Arc<FairMutex<dyn Recorder>>>,
    skip_log: SkipLog,
}

impl DecodeStage {
    pub(super) fn new(options: &PipelineOptions) -> Self {
        let decoder_options = DecoderOptions {
            ports: options.ports.clone(),
            excluded_ports: options.excluded_ports.clone(),
            body_prefix_length: options.model.body_limit,
            only_new_connections: options.only_new_connections,
        };
        Self {
            reassembler: Reassembler::new(Decoder::new(BatchWriter::new(options.model.clone()), decoder_options)),
            ports: options.ports.clone(),
            packet_stats: PacketStats::default(),
            progress: InputProgress::default(),
            window_start: None,
            recorders: Vec::new(),
            skip_log: SkipLog::default(),
        }
    }

    /// Includes the frames and decoder events in `mask` in the output, for observers.
    pub(super) fn enable_events(&mut self, mask: EventMask) {
        self.get_batch_writer().observed_events |= mask;
    }

    pub(super) fn add_recorder(&mut self, recorder: Arc<FairMutex<dyn Recorder>>) {
        self.recorders.push(recorder);
    }

    /// Decodes `source` to its end on a second thread, and passes each decoded batch to `consume` on this thread.
    ///
    /// After `consume` returns [`ControlFlow::Break`], it still receives the few batches that are in flight. In either
    /// case, the last batch that it receives has [`InputProgress::is_finished`] set.
    pub fn run(&mut self, source: &mut impl BatchSource, mut consume: impl FnMut(&DecodedBatch) -> ControlFlow<()>) {
        let queued_count = AtomicUsize::new(0);
        run_buffer_pipeline(
            |output| self.decode_batches(source, output, &queued_count),
            |output| {
                let result = consume(output);
                queued_count.fetch_sub(1, Relaxed);
                result
            },
        );
        self.finish();
        let mut last_batch = DecodedBatch::default();
        self.take_output(&mut last_batch);
        _ = consume(&last_batch);
    }

    /// Decodes packet batches into `output` until it is large enough to send. Breaks if `source` had no batch left.
    /// `queued_count` is the number of outputs that have been sent but not consumed.
    fn decode_batches(
        &mut self,
        source: &mut impl BatchSource,
        output: &mut DecodedBatch,
        queued_count: &AtomicUsize,
    ) -> ControlFlow<()> {
        let max_batch_count = if source.can_block() { 1 } else { MAX_PACKET_BATCHES };
        let mut batch_count = 0;
        while batch_count < max_batch_count
            && self.window_start.is_none()
            && self.get_batch_writer().get_entry_count() < TARGET_ENTRY_COUNT
            && let Some(batch) = source.next_batch()
        {
            self.decode_batch(batch);
            batch_count += 1;
        }
        if batch_count == 0 {
            return ControlFlow::Break(());
        }
        // Sending the last buffer of the pool would block this stage until the analysis stage releases one.
        while source.must_keep_decoding()
            && self.window_start.is_none()
            && queued_count.load(Relaxed) + 1 == POOL_SIZE
            && self.packet_stats.byte_count < MAX_BACKLOG_BYTES
            && self.get_batch_writer().get_entry_count() < MAX_BACKLOG_ENTRY_COUNT
            && let Some(batch) = source.next_batch()
        {
            self.decode_batch(batch);
        }
        self.take_output(output);
        queued_count.fetch_add(1, Relaxed);
        ControlFlow::Continue(())
    }

    /// Decodes the packets and events of `batch`, and buffers the result for [`Self::take_output`].
    pub fn decode_batch(&mut self, batch: &PacketBatch) {
        // Secrets are loaded first, because they may belong to the packets of the same batch.
        for event in &batch.source_events {
            if let SourceEvent::KeyLog(text) = event {
                self.progress.tls_secret_count += self.reassembler.handler.append_key_log(text);
            }
        }
        self.decode_packets(batch);
        for event in batch.source_events.iter().filter(|event| !matches!(event, SourceEvent::KeyLog(_))) {
            match *event {
                SourceEvent::WindowStarted(start) => self.window_start = Some(start),
                _ => self.get_batch_writer().write_control_event(ControlEvent::Source(event.clone())),
            }
        }
        if let Some(watermark) = batch.watermark {
            self.reassembler.advance_clock(watermark);
            self.get_batch_writer().write_control_event(ControlEvent::Clock(watermark));
        }
        // The empty batch of an idle source has neither value.
        self.progress.bytes_read = self.progress.bytes_read.max(batch.input_bytes_read);
        self.progress.watermark = self.progress.watermark.max(batch.watermark);
    }

    /// Ends the input: closes all flows, and buffers the resulting events for [`Self::take_output`].
    pub fn finish(&mut self) {
        self.reassembler.close_all_flows();
        self.get_batch_writer().write_control_event(ControlEvent::Finished);
        self.progress.is_finished = true;
        self.skip_log.log_totals();
    }

    /// Replaces the contents of `output` with everything that was decoded since the previous call.
    pub fn take_output(&mut self, output: &mut DecodedBatch) {
        self.get_batch_writer().flush_into(&mut output.model_input);
        output.packet_stats = std::mem::take(&mut self.packet_stats);
        output.progress = self.progress;
        output.window_start = self.window_start.take();
    }

    fn get_batch_writer(&mut self) -> &mut BatchWriter {
        &mut self.reassembler.handler.sink
    }

    fn decode_packets(&mut self, batch: &PacketBatch) {
        // The guards borrow a clone of the list, which leaves `self` free for `decode_packet`.
        let recorders = self.recorders.clone();
        let mut guards: SmallVec<[_; 2]> = recorders.iter().map(|recorder| recorder.lock()).collect();
        let guards = guards.as_mut_slice();
        for packet in &batch.packets {
            let mut packet_ref = packet.packet_ref;
            for recorder in guards.iter_mut() {
                packet_ref = recorder.assign_packet_ref(&Packet { packet_ref, ..packet.clone() });
            }
            let detection_state = self.decode_packet(batch, packet, packet_ref);
            self.packet_stats.count_packet(packet, detection_state);
            for recorder in guards.iter_mut() {
                recorder.record_packet(batch, packet, detection_state);
            }
        }
        for recorder in guards {
            recorder.finish_batch();
        }
    }

    /// Decodes `packet` under `packet_ref`, which a recorder may have renumbered. Returns the state of its flow.
    #[inline(always)]
    fn decode_packet(&mut self, batch: &PacketBatch, packet: &Packet, packet_ref: PacketRef) -> DetectionState {
        self.get_batch_writer().write_packet(packet_ref);
        match &packet.content {
            PacketContent::Tcp(segment) => {
                let is_selected = |port| self.ports.is_empty() || self.ports.contains(&port);
                if is_selected(segment.source.port) || is_selected(segment.destination.port) {
                    let payload = batch.get_bytes(&segment.payload_range);
                    return self.reassembler.process_segment(segment, payload, packet_ref);
                }
                self.packet_stats.port_filtered_count += 1;
                self.skip_log.record_excluded_segment(packet_ref, segment);
            }
            &PacketContent::Undissected(error) => {
                self.get_batch_writer().write_control_event(ControlEvent::PacketSkipped(error));
                self.skip_log.record_undissected_packet(packet_ref, error);
            }
            PacketContent::Udp | PacketContent::Fragment | PacketContent::Other => {}
        }
        DetectionState::Ignored
    }
}
