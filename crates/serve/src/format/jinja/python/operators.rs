//! `%` formats a string in Python, and `~` prints its operands as Python does. MiniJinja's operators cannot be
//! replaced, so a template's source is rewritten to call functions in their place.

use std::ops::Range;

use minijinja::machinery::{self, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, State, Value};
use serde_json::Value as Json;

use super::{invalid, printing};

const PERCENT: &str = "__python_percent";
const STR: &str = "__python_str";

pub(super) fn install(environment: &mut Environment<'_>) {
    environment.add_function(PERCENT, percent);
    environment.add_function(STR, printing::string);
}

/// Turns `a % b` into `PERCENT(a, b)`, and `a ~ b` into `STR(a) ~ STR(b)`. Lines keep their numbers.
pub(crate) fn rewrite(source: &str, name: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    let tree = machinery::parse(source, name, syntax.clone())?;
    // As JSON, the tree can be walked without naming each of its thirty kinds of node.
    let tree = serde_json::to_value(&tree).map_err(|cause| invalid(cause.to_string()))?;
    let operators = machinery::tokenize(source, false, syntax.clone()).flatten();
    let operators = operators.filter(|(token, _)| matches!(token, Token::Mod | Token::Tilde));
    let operators: Vec<usize> = operators.map(|(_, span)| span.start_offset as usize).collect();

    let mut edits = Vec::new();
    collect_edits(&tree, &operators, &mut edits);
    // The sort is stable, so an outer call opens before an inner one at the same place.
    edits.sort_by_key(|(range, _)| (range.start, range.end));
    let mut rewritten = String::new();
    let mut copied = 0;
    for (range, replacement) in edits {
        rewritten += &source[copied..range.start];
        rewritten += &replacement;
        copied = range.end;
    }
    Ok(rewritten + &source[copied..])
}

/// `operators` has the offsets of every `%` and `~`, in order.
fn collect_edits(node: &Json, operators: &[usize], edits: &mut Vec<(Range<usize>, String)>) {
    if let Some(operation @ ("Rem" | "Concat")) = binary_operation(node) {
        let Range { start, end } = span(node);
        let left = &node["inner"][0]["left"];
        let operator = operators[operators.partition_point(|&offset| offset < span(left).end)];
        let (opening, middle) = match operation {
            "Rem" => (format!(" {PERCENT}("), ",".into()),
            // Wrapping a chain's left side again would nest it deeper than the parser allows.
            _ if binary_operation(left) == Some("Concat") => (String::new(), format!("~ {STR}(")),
            _ => (format!(" {STR}("), format!(") ~ {STR}(")),
        };
        edits.extend([(start..start, opening), (operator..operator + 1, middle), (end..end, ")".into())]);
    }
    let children =
        node.as_array().into_iter().flatten().chain(node.as_object().into_iter().flat_map(|map| map.values()));
    for child in children {
        collect_edits(child, operators, edits);
    }
}

fn binary_operation(node: &Json) -> Option<&str> {
    node["inner"][0]["op"].as_str().filter(|_| node["expr"] == "BinOp")
}

fn span(node: &Json) -> Range<usize> {
    let offset = |key: &str| node["inner"][1][key].as_u64().unwrap_or_default() as usize;
    offset("start_offset")..offset("end_offset")
}

fn percent(state: &mut State, left: &Value, right: &Value) -> Result<Value, Error> {
    let Some(format) = left.as_str() else { return remainder(left, right) };
    if format.contains("%(") {
        return state.apply_filter("format", &[left.clone(), right.clone()]);
    }
    let mut operands: Vec<Value> = if right.is_tuple() { right.try_iter()?.collect() } else { vec![right.clone()] };
    // The operands of `%s` and `%r` are printed here, and MiniJinja does the rest.
    let mut format = format.to_owned();
    for (conversion, operand) in conversions(&format).into_iter().zip(&mut operands) {
        match &format[conversion..=conversion] {
            "s" => *operand = printing::string(operand),
            "r" => {
                *operand = printing::repr(operand).into();
                format.replace_range(conversion..=conversion, "s");
            }
            _ => {}
        }
    }
    operands.insert(0, format.into());
    state.apply_filter("format", &operands)
}

/// The offset of the letter that ends each field of a format.
fn conversions(format: &str) -> Vec<usize> {
    let mut offsets = Vec::new();
    let mut in_field = false;
    for (offset, character) in format.char_indices() {
        if character == '%' {
            in_field = !in_field;
        } else if in_field && character.is_ascii_alphabetic() {
            offsets.push(offset);
            in_field = false;
        }
    }
    offsets
}

/// Python's `%` on numbers: the result has the sign of the divisor.
fn remainder(left: &Value, right: &Value) -> Result<Value, Error> {
    if !right.is_true() {
        return Err(invalid("modulo by zero"));
    }
    if let (true, true) = (left.is_integer(), right.is_integer()) {
        let dividend = i128::try_from(left.clone())?;
        let divisor = i128::try_from(right.clone())?;
        let rest = dividend.wrapping_rem_euclid(divisor);
        let rest = if divisor < 0 && rest != 0 { rest + divisor } else { rest };
        return Ok(i64::try_from(rest).map_or(Value::from(rest), Value::from));
    }
    let dividend = f64::try_from(left.clone())?;
    let divisor = f64::try_from(right.clone())?;
    let rest = dividend.rem_euclid(divisor);
    Ok(if divisor < 0.0 && rest != 0.0 { rest + divisor } else { rest }.into())
}
