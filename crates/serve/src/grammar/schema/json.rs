//! Writes the rules for a graph's values as JSON.

use serde_json::Value;

use super::bare_keys::BareKeys;
use super::graph::{ArrayShape, NodeId, Shape, ShapeId};
use super::keywords::Count;
use super::members::{self, MemberSyntax};
use super::number::NumberRule;
use super::pattern::Spelling;
use super::text::TextRule;
use super::writer::{Writer, repeated};
use super::{Strictness, Style, python};
use crate::grammar::argument_syntax::ArgumentSyntax;
use crate::grammar::literal;

/// The terminals that all schemas share.
///
/// Whitespace belongs to the punctuation, so that JSON can stand among other text in one grammar. It is a space, or a
/// line break and its indent: any more would let a model stall for ever.
pub(in crate::grammar) const TERMINALS: &str = r#"
TEXT: /(?s:.*)/
ANY_BYTES: ~("" & "a")
SPACE: /\x20|\n{1,2}[\x20\t]{0,32}/
OPEN_OBJECT: "{" SPACE?
CLOSE_OBJECT: SPACE? "}"
OPEN_ARRAY: "[" SPACE?
CLOSE_ARRAY: SPACE? "]"
COMMA: SPACE? "," SPACE?
COLON: SPACE? ":" SPACE?
QUOTE: "\""
INTEGER: /-?(?:0|[1-9][0-9]*)/
EXPONENTIAL: INTEGER /(?:\.[0-9]+)?[eE][+-]?[0-9]+/
SMALL_FRACTION: /[1-9](?:\.[0-9]{1,14})?[eE]-(?:0?[1-9]|[1-9][0-9])/
NUMBER: INTEGER /(?:\.[0-9]+)?/ | EXPONENTIAL
"#;

impl Writer<'_> {
    /// Defines the rules for the arrays and objects that have been named but not yet written, including nested ones.
    pub(super) fn define_pending(&mut self) -> Result<(), String> {
        let graph = self.graph;
        while let Some((name, shape)) = self.pending.pop() {
            let body = match &graph.shapes[shape] {
                Shape::Array(array) => self.array(array)?,
                Shape::Object(object) => members::members(self, object, &JsonMembers)?,
                _ => unreachable!("only arrays and objects are put off"),
            };
            self.define(&name, &body)?;
        }
        Ok(())
    }

    /// The expression for a node's values. The node must be satisfiable.
    pub(super) fn value(&mut self, node: NodeId) -> Result<String, String> {
        if let Some(expression) = self.nodes.get(&node) {
            return Ok(expression.clone());
        }
        let graph = self.graph;
        let mut options = Vec::new();
        // One terminal for all listed scalars is far cheaper to follow than one for each.
        let mut scalars = Vec::new();
        // Strings between markers are kept apart, since a marker may be a control token.
        let bare_keys = self.bare_keys();
        let mut marked_strings = Vec::new();
        for &shape in &graph.nodes[node] {
            let Shape::Listed(values) = &graph.shapes[shape] else {
                options.push(self.shape(shape)?);
                continue;
            };
            for value in values {
                if let Some(text) = value.as_str().filter(|_| bare_keys.is_some()) {
                    marked_strings.push(text);
                    continue;
                }
                let list = if value.is_array() || value.is_object() { &mut options } else { &mut scalars };
                list.push(self.exact_value(value)?);
                if value.is_null() && bare_keys.is_some() {
                    // Gemma 4's first templates render null as Python's `None`, and the model imitates them.
                    scalars.push(literal("None"));
                }
                scalars.extend(other_spelling(value, self.strictness).as_deref().map(literal));
            }
        }
        if !scalars.is_empty() {
            options.push(self.terminal(&scalars.join(" | "))?);
        }
        if let Some(bare_keys) = bare_keys.filter(|_| !marked_strings.is_empty()) {
            options.push(bare_keys.listed_strings(self, &marked_strings)?);
        }
        let expression = match options.as_slice() {
            [name] if !name.contains(' ') => name.clone(),
            _ => self.rule("", &options.join(" | "))?,
        };
        self.nodes.insert(node, expression.clone());
        Ok(expression)
    }

    /// The expression for a shape, which must not be a list of values.
    pub(super) fn shape(&mut self, shape: ShapeId) -> Result<String, String> {
        if let Some(name) = self.shapes.get(&shape) {
            return Ok(name.clone());
        }
        let graph = self.graph;
        let name = match &graph.shapes[shape] {
            Shape::Number(number) => self.number(number)?,
            Shape::Text(rule) => self.string(rule)?,
            _ => {
                let name = self.new_name();
                self.pending.push((name.clone(), shape));
                name
            }
        };
        self.shapes.insert(shape, name.clone());
        Ok(name)
    }

    fn number(&mut self, number: &NumberRule) -> Result<String, String> {
        let Some(bounds) = &number.bounds else {
            return Ok(if number.is_integer { "INTEGER" } else { "NUMBER" }.into());
        };
        let mut schema = bounds.clone();
        schema["x-guidance"] = serde_json::json!({"whitespace_flexible": false});
        let range = self.rule("", &format!("%json {schema}"))?;
        // A range's regex has no exponents. Stopping a model halfway through `1e-5` would change a tool's argument.
        let allows_exponents = self.strictness == Strictness::Advisory && !number.is_integer;
        if allows_exponents {
            self.choice(&[range, "EXPONENTIAL".into()])
        } else if number.has_all_small_fractions {
            self.choice(&[range, "SMALL_FRACTION".into()])
        } else {
            Ok(range)
        }
    }

    fn string(&mut self, rule: &TextRule) -> Result<String, String> {
        match self.bare_keys() {
            Some(bare_keys) => bare_keys.string(self, rule),
            None if self.is_python() => self.terminal(&python::string(rule)),
            None => self.terminal(&format!("QUOTE {} QUOTE", rule.terminal(Spelling::Json))),
        }
    }

    /// A key and its colon.
    fn key(&mut self, name: &str) -> Result<String, String> {
        match self.bare_keys() {
            Some(bare_keys) => bare_keys.listed_key(self, name),
            None if self.is_python() => Ok(format!("{} COLON", self.terminal(&python::scalar(&name.into()))?)),
            None => Ok(format!("{} COLON", literal(&Value::from(name).to_string()))),
        }
    }

    /// Whether strings and constants may have Python's spellings too.
    fn is_python(&self) -> bool {
        matches!(self.style, Style::Arguments { syntax: ArgumentSyntax::Python, .. })
    }

    /// How keys and strings are written, if not as in JSON.
    pub(super) fn bare_keys(&self) -> Option<BareKeys> {
        match *self.style {
            Style::Arguments { syntax: ArgumentSyntax::BareKeys { quote }, .. } => Some(BareKeys { quote }),
            _ => None,
        }
    }

    fn array(&mut self, array: &ArrayShape) -> Result<String, String> {
        let Count { min, max } = array.count;
        let possible_first = array.first_items.iter().take_while(|&&item| self.is_possible(item));
        let first: Vec<NodeId> = possible_first.take(max.unwrap_or(usize::MAX)).copied().collect();
        let other_count = array.count.after(first.len());
        let has_others =
            first.len() == array.first_items.len() && self.is_possible(array.other_items) && other_count.max != Some(0);

        // Built from the last item backwards. `items` matches one or more items from the current index on.
        let mut items = None;
        if has_others {
            let item = self.value(array.other_items)?;
            items = Some(format!("{item} {}", repeated(&format!("COMMA {item}"), other_count.after(1))));
        }
        for (index, &item) in first.iter().enumerate().rev() {
            let item = self.value(item)?;
            items = Some(match items {
                None => item,
                Some(later) if index + 1 < min => self.rule("", &format!("{item} COMMA {later}"))?,
                Some(later) => self.rule("", &format!("{item} | {item} COMMA {later}"))?,
            });
        }
        Ok(match items {
            None => "OPEN_ARRAY CLOSE_ARRAY".into(),
            Some(items) if min > 0 => format!("OPEN_ARRAY {items} CLOSE_ARRAY"),
            Some(items) => format!("OPEN_ARRAY CLOSE_ARRAY | OPEN_ARRAY {items} CLOSE_ARRAY"),
        })
    }

    /// An expression that matches exactly this value.
    pub(super) fn exact_value(&mut self, value: &Value) -> Result<String, String> {
        Ok(match (value, self.bare_keys()) {
            (Value::Array(items), _) => {
                let items = items.iter().map(|item| self.exact_value(item)).collect::<Result<Vec<_>, _>>()?;
                format!("OPEN_ARRAY {} CLOSE_ARRAY", items.join(" COMMA "))
            }
            (Value::Object(entries), _) => {
                let mut members = Vec::new();
                for (name, value) in entries {
                    members.push(format!("{} {}", self.key(name)?, self.exact_value(value)?));
                }
                format!("OPEN_OBJECT {} CLOSE_OBJECT", members.join(" COMMA "))
            }
            (Value::String(text), Some(bare_keys)) => bare_keys.listed_strings(self, &[text])?,
            (scalar, _) if self.is_python() => python::scalar(scalar),
            (scalar, _) => literal(&scalar.to_string()),
        })
    }
}

/// An alternative spelling of a listed value. If the grammar blocked it halfway, the model could be steered into a
/// different listed value.
fn other_spelling(value: &Value, strictness: Strictness) -> Option<String> {
    let usual = value.to_string();
    match value {
        Value::String(text) if !text.is_ascii() => {
            let escape = |unit: u16| match u8::try_from(unit) {
                Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
                _ => format!("\\u{unit:04x}"),
            };
            (strictness == Strictness::Advisory).then(|| usual.encode_utf16().map(escape).collect())
        }
        Value::Number(number) if strictness == Strictness::Advisory => match usual.strip_suffix(".0") {
            Some(whole) => Some(whole.into()),
            None => (!number.is_f64()).then(|| format!("{usual}.0")),
        },
        _ => None,
    }
}

struct JsonMembers;

impl MemberSyntax for JsonMembers {
    fn punctuation(&self, _: &Writer<'_>) -> [String; 3] {
        ["OPEN_OBJECT", "COMMA", "CLOSE_OBJECT"].map(String::from)
    }

    fn listed(&self, writer: &mut Writer<'_>, name: &str, value: NodeId) -> Result<String, String> {
        Ok(format!("{} {}", writer.key(name)?, writer.value(value)?))
    }

    fn unlisted(&self, writer: &mut Writer<'_>, names: &TextRule, value: NodeId) -> Result<String, String> {
        let key = match writer.bare_keys() {
            Some(bare_keys) => bare_keys.unlisted_key(writer, names)?,
            None => format!("{} COLON", writer.string(names)?),
        };
        Ok(format!("{key} {}", writer.value(value)?))
    }
}
