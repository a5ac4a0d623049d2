//! The settings of both pipeline stages.

use crate::model::ModelOptions;
use crate::rules::RuleSettings;

/// Selects the traffic to analyze, and configures the model and the rules.
#[derive(Clone, Debug, Default)]
pub struct PipelineOptions {
    /// If this is not empty, a TCP segment is analyzed only if its source or destination port is listed.
    pub ports: Vec<u16>,
    /// Connections to these server ports are not analyzed.
    pub excluded_ports: Vec<u16>,
    /// Whether to ignore connections whose SYN is not in the capture.
    pub only_new_connections: bool,
    pub model: ModelOptions,
    pub rules: RuleSettings,
}
