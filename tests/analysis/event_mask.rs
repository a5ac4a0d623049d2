//! The event mask: which frames are copied into a batch for observers, and what that costs.

use amqpscope::model::EventMask;
use amqpscope::model::input::BatchWriter;
use amqpscope::tcp::Reassembler;
use amqpscope::wire::{Decoder, DecoderOptions};

use crate::support::script::{Message, Script};

/// Returns the number of batch entries that the packets of `script` produce when observers select `mask`.
fn count_entries(script: &Script, mask: EventMask) -> usize {
    let mut writer = BatchWriter::default();
    writer.observed_events = mask;
    let mut reassembler = Reassembler::new(Decoder::new(writer, DecoderOptions::default()));
    for packet in &script.packets {
        reassembler.process_segment(&packet.segment, &packet.payload, packet.get_packet_ref());
    }
    reassembler.handler.sink.get_entry_count()
}

#[test]
fn timeline_mask_keeps_the_compact_message_entry() {
    let idle = Script::start_consumer(60);
    let mut publishing = Script::start_consumer(60);
    publishing.publish(1, Message::with_id("a"));
    let count_publish_entries = |mask| count_entries(&publishing, mask) - count_entries(&idle, mask);

    let unobserved_count = count_publish_entries(EventMask::empty());
    let timeline_mask = EventMask::HEARTBEAT_FRAMES | EventMask::BYTE_COUNTS | EventMask::GAPS;
    assert_eq!(count_publish_entries(timeline_mask), unobserved_count + 1, "only the byte count may be added");
    assert_eq!(
        count_publish_entries(EventMask::ALL_FRAMES),
        unobserved_count + 5,
        "the header and the body need entries of their own, and each of the three frames a copy"
    );
}
