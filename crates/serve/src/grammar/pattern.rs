//! Makes llguidance hold to the `pattern`s of a JSON schema.
//!
//! Its regex library, derivre, lets `\"` and `\\` through any class that has all the control characters, such as
//! `[^"]`. Taking NUL out of each negated class keeps it off that path.

use std::convert::Infallible;
use std::ops::Range;

use regex_syntax::ast::{self, Ast};
use serde_json::Value;

pub(super) fn tighten(schema: &mut Value) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(tighten),
        Value::Object(keys) => {
            for (key, value) in keys {
                match (key.as_str(), value) {
                    ("pattern", Value::String(pattern)) => *pattern = without_nul(pattern),
                    // Their keys are names, and not keywords.
                    ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                        named.values_mut().for_each(tighten);
                    }
                    ("const" | "enum", _) => {}
                    (_, value) => tighten(value),
                }
            }
        }
        _ => {}
    }
}

/// A pattern that does not parse is left for llguidance to refuse.
fn without_nul(pattern: &str) -> String {
    let Ok(tree) = ast::parse::Parser::new().parse(pattern) else { return pattern.into() };
    let Ok(classes) = ast::visit(&tree, NegatedClasses(Vec::new()));
    let (mut rewritten, mut at) = (String::new(), 0);
    for class in classes {
        rewritten.extend([&pattern[at..class.start], "[", &pattern[class.clone()], r"--\x00]"]);
        at = class.end;
    }
    rewritten + &pattern[at..]
}

struct NegatedClasses(Vec<Range<usize>>);

impl ast::Visitor for NegatedClasses {
    type Output = Vec<Range<usize>>;
    type Err = Infallible;

    fn finish(self) -> Result<Self::Output, Infallible> {
        Ok(self.0)
    }

    fn visit_pre(&mut self, node: &Ast) -> Result<(), Infallible> {
        if let Ast::ClassBracketed(class) = node
            && class.negated
        {
            self.0.push(class.span.start.offset..class.span.end.offset);
        }
        Ok(())
    }
}
