//! The TLS stream transform for one connection.
//!
//! In a live capture, a record can arrive before its key appears in the key log. The session then buffers that record
//! and all later input of both directions, which preserves the order of its output.

use std::collections::VecDeque;
use std::time::Duration;

use tracing::debug;

use super::context::TlsContext;
use super::deframer::{DeframedRecord, RecordDeframer, TlsRecord, is_handshake_start};
use super::event::TlsEvent;
use super::session_state::{RecordOrigin, SessionState};
use crate::base::{PacketRef, PerSide, Side, Timestamp};
use crate::stream::{EmitOutput, StreamChunk, StreamTransform, TransformOutput};

/// The maximum wait for a key. A TLS library logs a key before it uses it, but the line must be flushed and read.
const KEY_TIMEOUT: Duration = Duration::from_secs(2);
/// The maximum memory in bytes that all waiting sessions buffer together. Beyond it, a wait ends early. A key that
/// arrives later is still used for the remaining records.
const MAX_BUFFERED_SIZE: usize = 32 << 20;

/// Decrypts both directions of one TLS connection.
#[derive(Default)]
pub struct TlsSession {
    deframers: PerSide<RecordDeframer>,
    state: SessionState,
    queue: InputQueue,
}

impl StreamTransform for TlsSession {
    type Context = TlsContext;
    type Event = TlsEvent;

    fn is_stream_start(bytes: &[u8]) -> bool {
        is_handshake_start(bytes)
    }

    fn can_decode(context: &TlsContext) -> bool {
        context.key_log.is_in_use()
    }

    fn push_bytes(
        &mut self,
        context: &mut TlsContext,
        sender: Side,
        chunk: StreamChunk<'_>,
        emit: &mut impl EmitOutput<TlsEvent>,
    ) {
        let Self { deframers, state, queue } = self;
        deframers[sender].push_bytes(chunk.bytes, |DeframedRecord { record, max_skipped_records, is_last }| {
            let origin = RecordOrigin { sender, packet_ref: chunk.packet_ref, ends_write: chunk.ends_write && is_last };
            if max_skipped_records > 0 {
                if queue.is_empty() {
                    state.skip_records(sender, max_skipped_records);
                } else {
                    queue.push(origin, QueuedInput::SkippedRecords(max_skipped_records), context);
                }
            }
            if !queue.is_empty() || state.process_record(record, origin, context, emit).is_err() {
                queue.push(origin, QueuedInput::Record(record.0.to_vec()), context);
            }
        });
    }

    fn skip_gap(&mut self, direction: Side, length: u32) {
        self.deframers[direction].skip_gap(length);
    }

    fn forward_output(
        &mut self,
        context: &mut TlsContext,
        sender: Side,
        packet_ref: PacketRef,
        output: TransformOutput<'static, TlsEvent>,
        emit: &mut impl EmitOutput<TlsEvent>,
    ) {
        self.retry_output(context, packet_ref.time, emit);
        if self.is_waiting() {
            self.queue.push(
                RecordOrigin { sender, packet_ref, ends_write: false },
                QueuedInput::Output(output),
                context,
            );
        } else {
            emit(sender, packet_ref, output);
        }
    }

    #[inline]
    fn is_waiting(&self) -> bool {
        !self.queue.is_empty()
    }

    fn retry_output(&mut self, context: &mut TlsContext, now: Timestamp, emit: &mut impl EmitOutput<TlsEvent>) {
        if self.is_waiting() {
            self.drain_queue(context, Some(now), emit);
        }
    }

    fn flush_output(mut self, context: &mut TlsContext, emit: &mut impl EmitOutput<TlsEvent>) {
        self.drain_queue(context, None, emit);
        self.state.report_pending_failures(emit);
    }
}

impl TlsSession {
    /// Processes queued input up to the first record that must still wait for its key at `now`. If `now` is `None`, the
    /// stream has ended, and no record waits.
    fn drain_queue(&mut self, context: &mut TlsContext, now: Option<Timestamp>, emit: &mut impl EmitOutput<TlsEvent>) {
        while let Some((origin, input)) = self.queue.entries.pop_front() {
            let size_bytes = input.get_size_bytes();
            match input {
                QueuedInput::Record(ref bytes) => {
                    self.check_key_timeout(origin.packet_ref, now, context);
                    if self.state.process_record(TlsRecord(bytes), origin, context, emit).is_err() {
                        self.queue.entries.push_front((origin, input));
                        return;
                    }
                }
                QueuedInput::SkippedRecords(record_count) => self.state.skip_records(origin.sender, record_count),
                QueuedInput::Output(output) => emit(origin.sender, origin.packet_ref, output),
            }
            context.buffered_size -= size_bytes;
        }
        self.queue.entries.shrink_to_fit();
    }

    /// Ends the wait for a key if the record in `packet_ref` cannot wait any longer at `now`.
    fn check_key_timeout(&mut self, packet_ref: PacketRef, now: Option<Timestamp>, context: &TlsContext) {
        if self.state.is_key_timeout_expired {
            return;
        }
        let reason = match now {
            None => "the stream ended",
            Some(now) if now.differs_by_more_than(packet_ref.time, KEY_TIMEOUT) => "the timeout expired",
            Some(_) if context.buffered_size > MAX_BUFFERED_SIZE => "the buffer limit was reached",
            Some(_) => return,
        };
        debug!(packet = packet_ref.packet_id.get_number(), reason, "TLS record stopped waiting for its key");
        self.state.is_key_timeout_expired = true;
    }
}

/// The input that a session has buffered. If it is not empty, its first entry is a record that waits for a key.
#[derive(Default)]
struct InputQueue {
    entries: VecDeque<(RecordOrigin, QueuedInput)>,
}

impl InputQueue {
    #[inline]
    fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Appends `input`, and adds its size to the total in `context`.
    fn push(&mut self, origin: RecordOrigin, input: QueuedInput, context: &mut TlsContext) {
        context.buffered_size += input.get_size_bytes();
        self.entries.push_back((origin, input));
    }
}

/// An entry of an [`InputQueue`].
enum QueuedInput {
    /// A complete record, including its header.
    Record(Vec<u8>),
    /// An upper bound on the number of records that were lost at this point.
    SkippedRecords(u64),
    /// An output that passes through the session unchanged.
    Output(TransformOutput<'static, TlsEvent>),
}

impl QueuedInput {
    fn get_size_bytes(&self) -> usize {
        let heap_size = if let Self::Record(bytes) = self { bytes.len() } else { 0 };
        size_of::<(RecordOrigin, Self)>() + heap_size
    }
}
