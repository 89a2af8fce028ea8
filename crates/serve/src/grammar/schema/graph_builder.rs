//! Builds the graph of a schema.
//!
//! A node stands for a list of schemas that must all hold. Equal lists share a node, so recursion makes a cycle, and a
//! definition is worked out once however often it is used.

use std::collections::HashMap;

use serde_json::Value;

use super::graph::{ArrayShape, Graph, NodeId, OneOfOption, Shape, ShapeId};
use super::keywords::Types;
use super::number::NumberRule;
use super::resolve::{Address, Document, address};
use super::text::{TextMatcher, TextRule};

static NULL: Value = Value::Null;
static BOOLEANS: [Value; 2] = [Value::Bool(true), Value::Bool(false)];

pub(super) struct GraphBuilder<'a> {
    pub(super) document: &'a Document<'a>,
    graph: Graph<'a>,
    nodes: HashMap<Vec<Address>, NodeId>,
    shapes: HashMap<Vec<Address>, Vec<ShapeId>>,
    /// The nodes whose shapes are not known yet. A chain of references may be too long to follow by recursion.
    pending: Vec<(NodeId, Vec<&'a Value>)>,
}

/// The graph whose root is a value that matches all of `roots`.
pub(super) fn build<'a>(document: &'a Document<'a>, roots: Vec<&'a Value>) -> Result<Graph<'a>, String> {
    let mut builder = GraphBuilder {
        document,
        graph: Graph::default(),
        nodes: HashMap::new(),
        shapes: HashMap::new(),
        pending: Vec::new(),
    };
    builder.node(roots)?;
    while let Some((node, schemas)) = builder.pending.pop() {
        let mut one_of = Vec::new();
        let mut shapes = Vec::new();
        for alternative in document.alternatives(&schemas)? {
            let own = builder.shapes(&alternative.parts)?;
            shapes.extend(&own);
            if !alternative.one_of.is_empty() {
                one_of.push(OneOfOption { taken: alternative.one_of, shapes: own });
            }
        }
        shapes.sort_unstable();
        shapes.dedup();
        builder.graph.nodes[node] = shapes;
        if !one_of.is_empty() {
            builder.graph.one_of.push(one_of);
        }
    }
    Ok(builder.graph)
}

fn addresses(schemas: &[&Value]) -> Vec<Address> {
    schemas.iter().map(|schema| address(schema)).collect()
}

impl<'a> GraphBuilder<'a> {
    /// The node for a value that matches all of `schemas`.
    pub(super) fn node(&mut self, schemas: Vec<&'a Value>) -> Result<NodeId, String> {
        self.document.work.spend(1 + schemas.len())?;
        Ok(*self.nodes.entry(addresses(&schemas)).or_insert_with(|| {
            let node = self.graph.nodes.len();
            self.graph.nodes.push(Vec::new());
            self.pending.push((node, schemas));
            node
        }))
    }

    /// The shapes that the plain keywords of all `parts` allow.
    fn shapes(&mut self, parts: &[&'a Value]) -> Result<Vec<ShapeId>, String> {
        let key = addresses(parts);
        if !self.shapes.contains_key(&key) {
            let shapes = self.new_shapes(parts)?;
            let first = self.graph.shapes.len();
            self.graph.shapes.extend(shapes);
            self.shapes.insert(key.clone(), (first..self.graph.shapes.len()).collect());
        }
        self.document.work.spend(self.shapes[&key].len())?;
        Ok(self.shapes[&key].clone())
    }

    fn new_shapes(&mut self, parts: &[&'a Value]) -> Result<Vec<Shape<'a>>, String> {
        let document = self.document;
        // Charge for looking up every keyword in each part.
        document.work.spend(8 * parts.len())?;
        let types = document.types(parts)?;
        if let Some(values) = document.listed_values(parts)? {
            let values = self.matching_values(values, parts, types)?;
            return Ok(if values.is_empty() { Vec::new() } else { vec![Shape::Listed(values)] });
        }

        document.check_enforceable(parts, types)?;
        let mut shapes = Vec::new();
        if types.intersects(Types::NULL) {
            shapes.push(Shape::Listed(vec![&NULL]));
        }
        if types.intersects(Types::BOOLEAN) {
            shapes.push(Shape::Listed(BOOLEANS.iter().collect()));
        }
        if types.intersects(Types::NUMBER) {
            shapes.extend(NumberRule::read(document, parts, !types.intersects(Types::FRACTION))?.map(Shape::Number));
        }
        if types.intersects(Types::STRING) {
            shapes.extend(TextRule::read(document, parts)?.map(Shape::Text));
        }
        if types.intersects(Types::ARRAY) {
            shapes.extend(self.array(parts)?.map(Shape::Array));
        }
        if types.intersects(Types::OBJECT) {
            shapes.extend(self.objects(parts)?.into_iter().map(Shape::Object));
        }
        Ok(shapes)
    }

    /// Those of the listed `values` that the other keywords allow.
    fn matching_values(
        &self,
        mut values: Vec<&'a Value>,
        parts: &[&'a Value],
        types: Types,
    ) -> Result<Vec<&'a Value>, String> {
        let document = self.document;
        values.retain(|value| types.intersects(Types::of(value)));
        let listed_types = Shape::Listed(values.clone()).types();
        document.check_enforceable(parts, listed_types)?;
        if listed_types.intersects(Types::ARRAY | Types::OBJECT) {
            let describes_contents = ["items", "prefixItems", "properties", "required", "additionalProperties"];
            let lists = |part: &Value| part.get("const").or(part.get("enum")).is_some();
            // Assume that a schema's listed values satisfy its own keywords. Otherwise the schema itself is wrong.
            for part in parts.iter().filter(|part| !lists(part)) {
                if describes_contents.iter().any(|keyword| part.get(keyword).is_some()) {
                    document.cannot_enforce(part, "arrays or objects are both described and listed in `enum`")?;
                }
            }
        }

        let text = if listed_types.intersects(Types::STRING) { TextRule::read(document, parts)? } else { None };
        let mut text = text.map(|rule| TextMatcher::new(&rule, document.work)).transpose()?;
        let mut matching = Vec::new();
        for value in values {
            let matches = match (value, &mut text) {
                (Value::String(string), Some(text)) => text.matches(string)?,
                (Value::String(_), None) => false,
                (Value::Number(number), _) => NumberRule::allows(document, parts, number.as_f64().unwrap_or_default())?,
                _ => true,
            };
            if matches {
                matching.push(value);
            }
        }
        Ok(matching)
    }

    fn array(&mut self, parts: &[&'a Value]) -> Result<Option<ArrayShape>, String> {
        let count = self.document.count(parts, "minItems", "maxItems")?;
        if count.is_empty() {
            return Ok(None);
        }
        // For each part, the schemas of its first items and the schema of the rest.
        let mut described = Vec::new();
        for &part in parts {
            let given = |keyword| part.get(keyword).filter(|schema| !schema.is_null());
            described.push(match given("items") {
                // Drafts before 2020 write a tuple as a list under `items`.
                Some(Value::Array(first)) => (first.as_slice(), given("additionalItems")),
                rest => (self.document.list(part, "prefixItems")?.unwrap_or_default(), rest),
            });
        }
        let first_len = described.iter().map(|(first, _)| first.len()).max().unwrap_or(0);
        let mut item = |index: usize| {
            self.document.work.spend(described.len())?;
            self.node(described.iter().filter_map(|(first, rest)| first.get(index).or(*rest)).collect())
        };
        let first_items = (0..first_len).map(&mut item).collect::<Result<_, _>>()?;
        Ok(Some(ArrayShape { first_items, other_items: item(first_len)?, count }))
    }
}
