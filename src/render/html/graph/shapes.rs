//! Draws the nodes and edges of the topology graph as SVG elements.

use maud::{Markup, html};

use super::layout::{NODE_HEIGHT, NODE_WIDTH, NodePosition};
use super::routing::{Edge, Node, NodeKey, NodeKind};
use crate::base::text::{HumanCount, join_items};
use crate::render::html::axis::Coordinate;
use crate::render::html::labels::truncate_to_width;
use crate::render::html::markup::{MAX_NAME_CHARS, truncate_text};
use crate::rules::Severity;

const ARROW_LENGTH: f64 = 6.0;
const ARROW_HEIGHT: f64 = 8.0;
/// The vertical distance between a node's center and an edge that does not lead to a later column. Upward and downward
/// edges use different distances, so that they overlap neither forward edges nor each other.
const DOWNWARD_EDGE_OFFSET: f64 = 7.0;
const UPWARD_EDGE_OFFSET: f64 = 15.0;
/// The horizontal distance between a column and the control points of an edge between two nodes of that column.
const DOWNWARD_LOOP_WIDTH: f64 = 52.0;
const UPWARD_LOOP_WIDTH: f64 = 28.0;
/// The increase in an edge's stroke width for each tenfold increase in its message count.
const STROKE_WIDTH_PER_DECADE: f64 = 0.4;
/// The distance between an edge and the baseline of its label.
const EDGE_LABEL_OFFSET: f64 = 5.0;
const MAX_LABEL_BINDING_KEYS: usize = 8;

/// The maximum display widths of the texts in the drawing, in units of one narrow character.
const MAX_EDGE_LABEL_WIDTH: usize = 14;
pub const MAX_NODE_NAME_WIDTH: usize = 19;
const MAX_NODE_DETAILS_WIDTH: usize = 25;

/// The baselines of the texts in a node, measured from its top.
const SINGLE_LINE_BASELINE: f64 = 25.0;
const FIRST_LINE_BASELINE: f64 = 18.0;
const SECOND_LINE_BASELINE: f64 = 33.0;

/// A cubic Bézier curve with horizontal tangents at both ends, followed by an arrowhead.
struct EdgeCurve {
    start_x: f64,
    start_y: f64,
    /// The x coordinate of both control points.
    control_x: f64,
    /// The end of the curve, which is the base of the arrowhead.
    end_x: f64,
    end_y: f64,
    /// The distance from the base of the arrowhead to its tip. It is negative if the arrow points left.
    arrow_dx: f64,
}

impl EdgeCurve {
    /// Connects the facing sides of two nodes, or their right sides if they are in the same column.
    fn new(source: NodePosition, target: NodePosition) -> Self {
        let is_forward = target.left > source.left;
        let is_backward = target.left < source.left;
        let is_downward = target.center_y > source.center_y;

        let start_x = if is_backward { source.left } else { source.left + NODE_WIDTH };
        let tip_x = if is_forward { target.left } else { target.left + NODE_WIDTH };
        let arrow_dx = if is_forward { ARROW_LENGTH } else { -ARROW_LENGTH };
        let end_x = tip_x - arrow_dx;
        let control_x = if is_forward || is_backward {
            start_x.midpoint(end_x)
        } else if is_downward {
            start_x + DOWNWARD_LOOP_WIDTH
        } else {
            start_x + UPWARD_LOOP_WIDTH
        };
        let y_offset = if is_forward {
            0.0
        } else if is_downward {
            DOWNWARD_EDGE_OFFSET
        } else {
            -UPWARD_EDGE_OFFSET
        };
        Self {
            start_x,
            start_y: source.center_y + y_offset,
            control_x,
            end_x,
            end_y: target.center_y - y_offset,
            arrow_dx,
        }
    }

    fn format_curve_path(&self) -> String {
        let [start_x, start_y, control_x, end_x, end_y] =
            [self.start_x, self.start_y, self.control_x, self.end_x, self.end_y].map(Coordinate);
        format!("M{start_x} {start_y}C{control_x} {start_y} {control_x} {end_y} {end_x} {end_y}")
    }

    fn format_arrow_path(&self) -> String {
        let half_height = ARROW_HEIGHT / 2.0;
        let base_x = Coordinate(self.end_x);
        let top = Coordinate(self.end_y - half_height);
        format!("M{base_x} {top}v{ARROW_HEIGHT}l{} -{half_height}z", self.arrow_dx)
    }
}

/// Renders `edge` as an arrow. Its label is its message count, or its binding keys if it carried no message.
pub fn render_edge(edge: &Edge, source: NodePosition, target: NodePosition, shows_label: bool) -> Markup {
    let curve = EdgeCurve::new(source, target);
    let label = if edge.message_count > 0 {
        HumanCount(edge.message_count).to_string()
    } else {
        join_items(edge.binding_keys.iter().take(MAX_LABEL_BINDING_KEYS), ", ")
    };
    let label_y = curve.start_y.midpoint(curve.end_y) - EDGE_LABEL_OFFSET;
    let stroke_width = 1.0 + (edge.message_count as f64 + 1.0).log10() * STROKE_WIDTH_PER_DECADE;
    html! {
        g.edge.dead[edge.is_dead_letter_route].dashed[edge.is_inferred] {
            @if !label.is_empty() { title { (truncate_text(&label, MAX_NAME_CHARS)) } }
            path.line stroke-width=(Coordinate(stroke_width)) d=(curve.format_curve_path()) {}
            path d=(curve.format_arrow_path()) {}
            @if shows_label && !label.is_empty() {
                text.halo.tick x=(Coordinate(curve.control_x)) y=(Coordinate(label_y)) text-anchor="middle" {
                    (truncate_to_width(&label, MAX_EDGE_LABEL_WIDTH))
                }
            }
        }
    }
}

/// Renders `node` as a box whose corner radius indicates its kind, and whose color indicates its most severe finding.
pub fn render_node(key: &NodeKey, node: &Node, label: &str, position: NodePosition, shows_vhost: bool) -> Markup {
    let details = format_node_details(key, node, shows_vhost);
    let corner_radius = match key.kind {
        NodeKind::Exchange => NODE_HEIGHT / 2.0,
        NodeKind::Queue => 2.0,
        NodeKind::Publisher | NodeKind::Consumer => 8.0,
    };
    let name_baseline = if details.is_empty() { SINGLE_LINE_BASELINE } else { FIRST_LINE_BASELINE };
    let severity_class = node.finding_severity.map_or("", Severity::get_name);
    let top = position.center_y - NODE_HEIGHT / 2.0;
    html! {
        g.node.(severity_class) transform={ "translate(" (Coordinate(position.left)) " " (Coordinate(top)) ")" } {
            title { (truncate_text(&key.name, MAX_NAME_CHARS)) "\n" (truncate_text(&details, 2 * MAX_NAME_CHARS)) }
            rect width=(NODE_WIDTH) height=(NODE_HEIGHT) rx=(corner_radius) {}
            text.strong x=(NODE_WIDTH / 2.0) y=(name_baseline) text-anchor="middle" {
                (label)
            }
            text.tick x=(NODE_WIDTH / 2.0) y=(SECOND_LINE_BASELINE) text-anchor="middle" {
                (truncate_to_width(&details, MAX_NODE_DETAILS_WIDTH))
            }
        }
    }
}

/// Formats the virtual host, the message count and the declaration of `node`.
fn format_node_details(key: &NodeKey, node: &Node, shows_vhost: bool) -> String {
    let vhost = key.vhost.as_ref().filter(|_| shows_vhost).map(|vhost| format!("in {vhost}"));
    let traffic = match key.kind {
        _ if node.message_count == 0 => None,
        NodeKind::Exchange => None,
        NodeKind::Publisher => Some(format!("{} published", HumanCount(node.message_count))),
        NodeKind::Queue | NodeKind::Consumer => Some(format!("{} delivered", HumanCount(node.message_count))),
    };
    join_items([vhost, traffic, node.declaration.clone()].into_iter().flatten(), ", ")
}
