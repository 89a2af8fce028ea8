//! Collects the rules of one schema, and gives each a name of its own.

use std::collections::HashMap;
use std::fmt::Write;

use super::graph::{Graph, NodeId, ShapeId};
use super::keywords::Count;
use super::{Strictness, Style};
use crate::grammar::control_tokens::ControlTokens;
use crate::grammar::literal;
use crate::grammar::translation::Translation;
use crate::grammar::work::WorkLimit;

/// Methods give Lark expressions, and define the rules that those use.
pub(super) struct Writer<'a> {
    pub(super) graph: &'a Graph<'a>,
    pub(super) strictness: Strictness,
    pub(super) style: &'a Style,
    pub(super) control_tokens: ControlTokens,
    pub(super) work: &'a WorkLimit<'a>,
    /// The name of the schema's own rule, which is the prefix of every other rule's name.
    rule: &'a str,
    output: Translation,
    names: usize,
    /// The names of the rules and terminals defined so far, keyed by their definitions.
    defined: HashMap<String, String>,
    /// The JSON expressions that have been written so far, by node and by shape.
    pub(super) nodes: HashMap<NodeId, String>,
    pub(super) shapes: HashMap<ShapeId, String>,
    /// The arrays and objects that have a name but no rule yet. They may be nested too deeply for recursion.
    pub(super) pending: Vec<(String, ShapeId)>,
}

impl<'a> Writer<'a> {
    pub(super) fn new(
        graph: &'a Graph<'a>,
        rule: &'a str,
        strictness: Strictness,
        style: &'a Style,
        work: &'a WorkLimit<'a>,
    ) -> Self {
        Self {
            graph,
            strictness,
            style,
            control_tokens: match style {
                Style::Answer => ControlTokens::default(),
                Style::Arguments { control_tokens, .. } => control_tokens.clone(),
            },
            work,
            rule,
            output: Translation::default(),
            names: 0,
            defined: HashMap::new(),
            nodes: HashMap::new(),
            shapes: HashMap::new(),
            pending: Vec::new(),
        }
    }

    pub(super) fn finish(self) -> Translation {
        self.output
    }

    pub(super) fn new_name(&mut self) -> String {
        self.names += 1;
        format!("{}-{}", self.rule, self.names)
    }

    /// `head` is a rule's name, with any parameter or option.
    pub(super) fn define(&mut self, head: &str, body: &str) -> Result<(), String> {
        self.work.spend_bytes(head.len() + body.len())?;
        self.output.rules += 1;
        let _ = writeln!(self.output.text, "{head}: {body}");
        Ok(())
    }

    /// The name of a rule with these options and this body.
    pub(super) fn rule(&mut self, options: &str, body: &str) -> Result<String, String> {
        self.named(format!("rule{options}: {body}"), |writer| {
            let name = writer.new_name();
            writer.define(&format!("{name}{options}"), body).map(|()| name)
        })
    }

    pub(super) fn terminal(&mut self, body: &str) -> Result<String, String> {
        self.named(format!("TERMINAL: {body}"), |writer| {
            let name = writer.new_name().to_uppercase();
            writer.define(&name, body).map(|()| name)
        })
    }

    /// The texts of `terminal`, between two pieces of markup. As much of the whole as can be is one terminal.
    pub(super) fn enclosed(&mut self, before: &str, terminal: &str, after: &str) -> Result<String, String> {
        let (head, text_before) = self.control_tokens.split_after_last(before);
        let (text_after, tail) = self.control_tokens.split_before_first(after);
        let mut pieces =
            vec![self.terminal(&format!("{} {terminal} {}", literal(text_before), literal(text_after)))?];
        if !head.is_empty() {
            pieces.insert(0, self.control_tokens.spell(head));
        }
        if !tail.is_empty() {
            pieces.push(self.control_tokens.spell(tail));
        }
        Ok(pieces.join(" "))
    }

    fn named(
        &mut self,
        key: String,
        define: impl FnOnce(&mut Self) -> Result<String, String>,
    ) -> Result<String, String> {
        self.work.spend_bytes(key.len())?;
        if let Some(name) = self.defined.get(&key) {
            return Ok(name.clone());
        }
        let name = define(self)?;
        self.defined.insert(key, name.clone());
        Ok(name)
    }

    /// Any one of `options`, of which there is at least one.
    pub(super) fn choice(&mut self, options: &[String]) -> Result<String, String> {
        if let [only] = options { Ok(only.clone()) } else { self.rule("", &options.join(" | ")) }
    }

    pub(super) fn is_possible(&self, node: NodeId) -> bool {
        !self.graph.nodes[node].is_empty()
    }
}

pub(super) fn repeated(expression: &str, count: Count) -> String {
    if count.max == Some(0) { String::new() } else { format!("({expression}){}", count.quantifier()) }
}
