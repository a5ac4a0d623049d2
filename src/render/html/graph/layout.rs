//! Selects the nodes of a [`RoutingGraph`] that are drawn and assigns their coordinates, in SVG user units.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use strum::VariantArray;

use super::routing::{NodeKey, NodeKind, RoutingGraph};
use crate::render::html::axis::VIEW_WIDTH;

pub const MAX_NODES_PER_COLUMN: usize = 16;
pub const NODE_WIDTH: f64 = 168.0;
pub const NODE_HEIGHT: f64 = 42.0;

const ROW_HEIGHT: f64 = 56.0;
/// The height of the row of column titles.
const HEADER_HEIGHT: f64 = 28.0;
const HORIZONTAL_MARGIN: f64 = 4.0;
const MAX_COLUMNS: usize = NodeKind::VARIANTS.len();
/// The distance between the left edges of adjacent columns.
const COLUMN_PITCH: f64 = (VIEW_WIDTH - 2.0 * HORIZONTAL_MARGIN - NODE_WIDTH) / (MAX_COLUMNS - 1) as f64;
/// The fixed-point scale of a barycenter, which makes it an integer sort key.
const BARYCENTER_SCALE: usize = 100;

/// The position of a node.
#[derive(Clone, Copy)]
pub struct NodePosition {
    pub left: f64,
    pub center_y: f64,
}

/// A column that contains at least one node.
pub struct ColumnPosition {
    pub kind: NodeKind,
    pub left: f64,
}

/// The coordinates of the columns and of the nodes that are drawn.
pub struct GraphLayout<'a> {
    pub columns: Vec<ColumnPosition>,
    pub positions: BTreeMap<&'a NodeKey, NodePosition>,
    pub height: f64,
}

impl<'a> GraphLayout<'a> {
    /// Centers the columns horizontally, and the nodes of each column vertically. Returns `None` for an empty `graph`.
    pub fn new(graph: &'a RoutingGraph) -> Option<Self> {
        let columns = order_nodes(graph);
        let row_count = columns.iter().map(|(_, keys)| keys.len()).max()?;
        let first_slot = (MAX_COLUMNS - columns.len()) as f64 / 2.0;
        let height = HEADER_HEIGHT + row_count as f64 * ROW_HEIGHT;
        let mut layout = Self { columns: Vec::new(), positions: BTreeMap::new(), height };
        for (column_index, (kind, keys)) in columns.into_iter().enumerate() {
            let left = HORIZONTAL_MARGIN + COLUMN_PITCH * (column_index as f64 + first_slot);
            let first_center_y = HEADER_HEIGHT + (row_count - keys.len() + 1) as f64 * ROW_HEIGHT / 2.0;
            layout.columns.push(ColumnPosition { kind, left });
            for (row_index, key) in keys.into_iter().enumerate() {
                let center_y = first_center_y + row_index as f64 * ROW_HEIGHT;
                layout.positions.insert(key, NodePosition { left, center_y });
            }
        }
        Some(layout)
    }
}

/// Returns the nodes of each nonempty column, from top to bottom.
///
/// A column keeps the nodes with a finding first, then those with the most messages, and then those with an incoming
/// edge. They are ordered by the barycenter heuristic, which reduces edge crossings.
fn order_nodes(graph: &RoutingGraph) -> Vec<(NodeKind, Vec<&NodeKey>)> {
    let mut row_indices = BTreeMap::new();
    let mut columns = Vec::new();
    for &kind in NodeKind::VARIANTS {
        let barycenters = compute_barycenters(graph, &row_indices);
        let mut nodes: Vec<_> = graph.iter_nodes(kind).collect();
        nodes.sort_by_key(|(key, node)| {
            Reverse((node.finding_severity.is_some(), node.message_count, barycenters.contains_key(key)))
        });
        let mut keys: Vec<_> = nodes.into_iter().take(MAX_NODES_PER_COLUMN).map(|(key, _)| key).collect();
        // Nodes without a predecessor are placed last.
        keys.sort_by_key(|&key| (barycenters.get(key).copied().unwrap_or(usize::MAX), key));
        row_indices.extend(keys.iter().copied().zip(0..));
        if !keys.is_empty() {
            columns.push((kind, keys));
        }
    }
    columns
}

/// Returns the scaled mean row index of each node's predecessors, counting only those that are in `row_indices`.
fn compute_barycenters<'a>(
    graph: &'a RoutingGraph,
    row_indices: &BTreeMap<&NodeKey, usize>,
) -> BTreeMap<&'a NodeKey, usize> {
    let mut predecessor_rows = BTreeMap::<_, Vec<usize>>::new();
    for (source, target) in graph.edges.keys() {
        if let Some(&row_index) = row_indices.get(source) {
            predecessor_rows.entry(target).or_default().push(row_index);
        }
    }
    predecessor_rows
        .into_iter()
        .map(|(key, rows)| (key, BARYCENTER_SCALE * rows.iter().sum::<usize>() / rows.len()))
        .collect()
}
