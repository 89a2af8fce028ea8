//! Analyses that need a schema's complete graph.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::graph::{Graph, NodeId, ObjectShape, OneOfOption, Shape, ShapeId};
use super::keywords::Types;
use super::text::TextMatcher;
use crate::grammar::work::WorkLimit;

/// How deep to search two objects for a property that distinguishes them.
const MAX_TAG_DEPTH: usize = 3;

/// Removes the shapes that no finite value can satisfy. A grammar could lead the model into such a shape and leave it
/// unable to finish.
pub(super) fn remove_impossible_shapes(graph: &mut Graph<'_>, work: &WorkLimit<'_>) -> Result<(), String> {
    let mut possible_shapes = vec![false; graph.shapes.len()];
    let mut possible_nodes = vec![false; graph.nodes.len()];
    let mut has_changed = true;
    while has_changed {
        has_changed = false;
        // Inner values mostly come later, so this order needs few passes.
        for (node, shapes) in graph.nodes.iter().enumerate().rev() {
            work.spend(1 + shapes.len())?;
            for &shape in shapes {
                if !possible_shapes[shape] {
                    possible_shapes[shape] = is_possible(&graph.shapes[shape], &possible_nodes, work)?;
                    has_changed |= possible_shapes[shape];
                }
                has_changed |= possible_shapes[shape] && !possible_nodes[node];
                possible_nodes[node] |= possible_shapes[shape];
            }
        }
    }
    let options = graph.one_of.iter_mut().flatten().map(|option| &mut option.shapes);
    for shapes in graph.nodes.iter_mut().chain(options) {
        shapes.retain(|&shape| possible_shapes[shape]);
    }
    Ok(())
}

fn is_possible(shape: &Shape<'_>, possible_nodes: &[bool], work: &WorkLimit<'_>) -> Result<bool, String> {
    Ok(match shape {
        Shape::Listed(_) | Shape::Number(_) | Shape::Text(_) => true,
        Shape::Array(array) => {
            work.spend(array.first_items.len())?;
            let mut needed = array.first_items.iter().chain([&array.other_items]).take(array.count.min);
            needed.all(|&item| possible_nodes[item])
        }
        Shape::Object(object) => {
            work.spend(object.properties.len() + object.others.len())?;
            object.properties.iter().all(|property| !property.is_required || possible_nodes[property.value])
                && (object.other_count.min == 0 || object.others.iter().any(|&(_, value)| possible_nodes[value]))
        }
    })
}

/// A grammar treats `oneOf` as `anyOf`, which is exact only if no value matches two options.
pub(super) fn check_one_of(graph: &Graph<'_>, work: &WorkLimit<'_>) -> Result<(), String> {
    let comparison = Comparison { graph, work };
    for options in &graph.one_of {
        if comparison.are_distinct_values(options)? {
            continue;
        }
        for (index, first) in options.iter().enumerate() {
            for second in &options[..index] {
                work.spend(first.taken.len() * second.taken.len())?;
                let took_another =
                    |&(one_of, taken)| second.taken.iter().any(|&other| other.0 == one_of && other.1 != taken);
                if first.taken.iter().any(took_another) && !comparison.are_disjoint(&first.shapes, &second.shapes, 0)? {
                    let cause = "a value could match two options of a `oneOf`; use `anyOf`, or do not ask for `strict`";
                    return Err(cause.into());
                }
            }
        }
    }
    Ok(())
}

struct Comparison<'a> {
    graph: &'a Graph<'a>,
    work: &'a WorkLimit<'a>,
}

impl Comparison<'_> {
    /// Whether the options only list values, each once. Long lists of titled constants are written so.
    fn are_distinct_values(&self, options: &[OneOfOption]) -> Result<bool, String> {
        let mut seen = HashSet::new();
        for &shape in options.iter().flat_map(|option| &option.shapes) {
            let Shape::Listed(values) = &self.graph.shapes[shape] else { return Ok(false) };
            self.work.spend(values.len())?;
            if !values.iter().all(|&value| seen.insert(value)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns true only if it can prove that no value matches a shape from both lists.
    fn are_disjoint(&self, first: &[ShapeId], second: &[ShapeId], depth: usize) -> Result<bool, String> {
        for &one in first {
            for &other in second {
                if !self.are_disjoint_shapes(&self.graph.shapes[one], &self.graph.shapes[other], depth)? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn are_disjoint_shapes(&self, one: &Shape<'_>, other: &Shape<'_>, depth: usize) -> Result<bool, String> {
        let listed_len = |shape: &Shape<'_>| if let Shape::Listed(values) = shape { values.len() } else { 1 };
        self.work.spend(listed_len(one) + listed_len(other))?;
        Ok(match (one, other) {
            _ if one.types() & other.types() == Types::NONE => true,
            (Shape::Listed(first), Shape::Listed(second)) => {
                let first: HashSet<&Value> = first.iter().copied().collect();
                !second.iter().any(|value| first.contains(value))
            }
            (Shape::Listed(values), Shape::Text(rule)) | (Shape::Text(rule), Shape::Listed(values)) => {
                let mut matcher = TextMatcher::new(rule, self.work)?;
                let matches = values.iter().filter_map(|value| value.as_str()).map(|text| matcher.matches(text));
                !matches.collect::<Result<Vec<_>, _>>()?.contains(&true)
            }
            (Shape::Text(first), Shape::Text(second)) => first.and(second).is_empty(self.work)?,
            (Shape::Object(first), Shape::Object(second)) if depth < MAX_TAG_DEPTH => {
                self.requires_a_difference(first, second, depth)? || self.requires_a_difference(second, first, depth)?
            }
            _ => false,
        })
    }

    /// Whether `object` requires a property that `other` cannot have with the same value.
    fn requires_a_difference(
        &self,
        object: &ObjectShape<'_>,
        other: &ObjectShape<'_>,
        depth: usize,
    ) -> Result<bool, String> {
        self.work.spend(object.properties.len() + other.properties.len())?;
        let listed: HashMap<&str, NodeId> =
            other.properties.iter().map(|property| (property.name, property.value)).collect();
        for property in object.properties.iter().filter(|property| property.is_required) {
            let values = match listed.get(property.name) {
                Some(&value) => vec![value],
                None => other.others.iter().map(|&(_, value)| value).collect(),
            };
            let shapes: Vec<ShapeId> = values.iter().flat_map(|&value| &self.graph.nodes[value]).copied().collect();
            self.work.spend(shapes.len())?;
            if self.are_disjoint(&self.graph.nodes[property.value], &shapes, depth + 1)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
