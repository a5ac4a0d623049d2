//! Analyzes packets together with a broker's state, in the test process.

use std::io::Cursor;
use std::sync::Arc;

use amqpscope::broker_state::{BrokerState, IndexedState};
use amqpscope::filter::Filter;
use amqpscope::model::{ExternalInput, Model};
use amqpscope::pipeline::{ExternalSource, Pipeline, PipelineOptions};
use amqpscope::report::{InputNames, Report};
use serde_json::Value as Json;

use crate::support::analysis::{analyze_batch, finish_analysis};
use crate::support::packet::{Packet, build_pcap, for_each_batch, open_reader};

/// Supplies one state.
struct StateSource(Option<BrokerState>);

impl ExternalSource for StateSource {
    fn poll_input(&mut self, _model: &Model) -> Option<ExternalInput> {
        self.0.take().map(|state| ExternalInput::BrokerState(Arc::new(IndexedState::new(state))))
    }
}

/// Returns the JSON report of `packets` with `state`, which is in the format of a `--broker` file.
pub fn analyze_with_state(packets: &[Packet], state: &Json) -> Json {
    analyze_with_refreshes(packets, &[(0, state)])
}

/// Returns the JSON report of `packets`. Each of `states` arrives after the given number of packets.
pub fn analyze_with_refreshes(packets: &[Packet], states: &[(usize, &Json)]) -> Json {
    let Pipeline { mut decode_stage, mut analysis_stage } = Pipeline::new(PipelineOptions::default());
    let mut packet_count = 0;
    for_each_batch(open_reader(Cursor::new(build_pcap(packets))), |batch| {
        let mut remaining = std::mem::take(&mut batch.packets);
        while !remaining.is_empty() {
            for (_, state) in states.iter().filter(|(position, _)| *position == packet_count) {
                let state = BrokerState::parse(state.to_string().as_bytes()).unwrap();
                analysis_stage.add_external_source(Box::new(StateSource(Some(state))));
            }
            let next_position = states.iter().map(|&(position, _)| position).find(|&position| position > packet_count);
            let length = next_position.map_or(remaining.len(), |position| remaining.len().min(position - packet_count));
            batch.packets = remaining.drain(..length).collect();
            packet_count += length;
            analyze_batch(&mut decode_stage, &mut analysis_stage, batch);
        }
    });
    finish_analysis(&mut decode_stage, &mut analysis_stage);
    serde_json::to_value(Report::new(&analysis_stage, &InputNames::default(), &Filter::default())).unwrap()
}
