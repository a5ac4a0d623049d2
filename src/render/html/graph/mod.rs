//! Renders the topology section: a graph of publishers, exchanges, queues and consumers, from left to right.
//!
//! `routing` builds the graph from the report, `layout` positions its nodes, and `shapes` draws nodes and edges.

mod layout;
mod routing;
mod shapes;

use layout::{GraphLayout, MAX_NODES_PER_COLUMN, NODE_WIDTH};
use maud::{Markup, html};
use routing::{NodeKind, RoutingGraph};
use shapes::{MAX_NODE_NAME_WIDTH, render_edge, render_node};
use strum::VariantArray;

use super::axis::{Coordinate, VIEW_WIDTH};
use super::labels::shorten_distinctly;
use super::markup::render_omissions;
use crate::model::Model;
use crate::report::Report;

/// With more edges than this, labels would obscure the edges and are shown only as tooltips.
const MAX_LABELED_EDGES: usize = 24;

/// Returns `None` if the graph has no nodes.
pub fn render_section(report: &Report, model: &Model) -> Option<Markup> {
    let graph = RoutingGraph::new(report, model);
    let layout = GraphLayout::new(&graph)?;
    // An edge is drawn only if the layout includes both of its nodes.
    let edges: Vec<_> = (graph.edges.iter())
        .filter_map(|((source, target), edge)| {
            Some((edge, *layout.positions.get(source)?, *layout.positions.get(target)?))
        })
        .collect();
    let shows_labels = edges.len() <= MAX_LABELED_EDGES;
    let labels = shorten_distinctly(layout.positions.keys().map(|key| key.name.as_str()), MAX_NODE_NAME_WIDTH);
    let shows_vhosts = graph.has_multiple_vhosts();
    let omissions: Vec<_> = (NodeKind::VARIANTS.iter())
        .map(|&kind| (graph.iter_nodes(kind).count().saturating_sub(MAX_NODES_PER_COLUMN), kind.get_name()))
        .collect();
    Some(html! {
        figure.panel {
            div.scroll {
                svg.graph viewBox={ "0 0 " (VIEW_WIDTH) " " (layout.height) } role="img" aria-label="Topology" {
                    @for column in &layout.columns {
                        text.tick x=(Coordinate(column.left + NODE_WIDTH / 2.0)) y="14" text-anchor="middle" {
                            (column.kind.get_name()) "s"
                        }
                    }
                    @for &(edge, source, target) in &edges { (render_edge(edge, source, target, shows_labels)) }
                    @for (&key, &position) in &layout.positions {
                        (render_node(key, &graph.nodes[key], &labels[key.name.as_str()], position, shows_vhosts))
                    }
                }
            }
            @if edges.iter().any(|(edge, ..)| edge.is_inferred) {
                p.aside { "A dashed line is a way that messages took, though its binding is not in the capture." }
            }
            @if edges.iter().any(|(edge, ..)| edge.is_dead_letter_route) {
                p.aside { "A purple line leads to where a queue sends its dead letters." }
            }
        }
        (render_omissions(&omissions))
    })
}
