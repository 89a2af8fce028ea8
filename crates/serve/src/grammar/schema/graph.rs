//! The values that a schema allows, with all its references and combinations worked out.

use serde_json::Value;

use super::keywords::{Count, Types};
use super::number::NumberRule;
use super::resolve::Address;
use super::text::TextRule;

pub(super) type NodeId = usize;
pub(super) type ShapeId = usize;

pub(super) const ROOT: NodeId = 0;

/// A schema as a graph of nodes and shapes. It may have cycles.
#[derive(Default)]
pub(super) struct Graph<'a> {
    /// A node is a place for a value, which must have one of the node's shapes.
    pub(super) nodes: Vec<Vec<ShapeId>>,
    pub(super) shapes: Vec<Shape<'a>>,
    /// For each node with a `oneOf`, its alternatives.
    pub(super) one_of: Vec<Vec<OneOfOption>>,
}

pub(super) struct OneOfOption {
    /// Each `oneOf` on the path to this option, with the index of the option that was taken.
    pub(super) taken: Vec<(Address, usize)>,
    pub(super) shapes: Vec<ShapeId>,
}

pub(super) enum Shape<'a> {
    /// Exactly one of these values, of which there is at least one. Null and the booleans are always listed.
    Listed(Vec<&'a Value>),
    Number(NumberRule),
    Text(TextRule),
    Array(ArrayShape),
    Object(ObjectShape<'a>),
}

pub(super) struct ArrayShape {
    pub(super) first_items: Vec<NodeId>,
    pub(super) other_items: NodeId,
    pub(super) count: Count,
}

#[derive(Clone)]
pub(super) struct ObjectShape<'a> {
    pub(super) properties: Vec<Property<'a>>,
    /// The name patterns allowed for unlisted properties, each with its value's node. No name matches two patterns or
    /// equals a listed property.
    pub(super) others: Vec<(TextRule, NodeId)>,
    pub(super) other_count: Count,
    /// Whether `properties` gives them an order. A map whose keys are an enum has none.
    pub(super) is_ordered: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Property<'a> {
    pub(super) name: &'a str,
    pub(super) value: NodeId,
    pub(super) is_required: bool,
}

impl Shape<'_> {
    pub(super) fn types(&self) -> Types {
        match self {
            Self::Listed(values) => values.iter().fold(Types::NONE, |types, value| types | Types::of(value)),
            Self::Number(_) => Types::NUMBER,
            Self::Text(_) => Types::STRING,
            Self::Array(_) => Types::ARRAY,
            Self::Object(_) => Types::OBJECT,
        }
    }
}
