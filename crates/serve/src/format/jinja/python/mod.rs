//! Templates are written for Jinja2, in which values are Python's. This adds what MiniJinja lacks or does otherwise.

mod filters;
mod operators;
mod printing;
mod strings;
mod tojson;

use minijinja::value::{ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};

pub(super) use self::operators::rewrite;
pub(super) use self::tojson::dumps;

/// Methods that mutate a value. The sandbox that `transformers` runs templates in rejects them too.
const MUTATING_METHODS: [&str; 11] =
    ["append", "clear", "extend", "insert", "pop", "popitem", "remove", "reverse", "setdefault", "sort", "update"];

pub(super) fn install(environment: &mut Environment<'_>) {
    filters::install(environment);
    operators::install(environment);
    environment.set_unknown_method_callback(call_method);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&printing::to_str(value))?));
}

fn call_method(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    let is_list = matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable);
    let is_container = is_list || value.kind() == ValueKind::Map;
    if let Some(text) = value.as_str()
        && let Some(result) = strings::call(state, text, method, args)?
    {
        return Ok(result);
    }
    match method {
        "copy" if is_container => Ok(value.clone()),
        "index" if is_list => {
            let (wanted, start, end): (&Value, Option<i64>, Option<i64>) = from_args(args)?;
            let items: Vec<Value> = value.try_iter()?.collect();
            state.consume_fuel(items.len() as u64)?;
            let index = slice_bounds(items.len(), start, end).find(|&index| items[index] == *wanted);
            index.map(Value::from).ok_or_else(|| invalid("the value is not in the list"))
        }
        "count" if is_list => {
            let (wanted,): (&Value,) = from_args(args)?;
            state.consume_fuel(value.len().unwrap_or(0) as u64)?;
            Ok(value.try_iter()?.filter(|item| item == wanted).count().into())
        }
        _ if is_container && MUTATING_METHODS.contains(&method) => {
            Err(invalid(format!("a template may not change a list or a dict with `{method}`")))
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args),
    }
}

/// The indices of `[start:end]`, in which negative ones count from the end. The start may lie past the end.
fn slice_bounds(len: usize, start: Option<i64>, end: Option<i64>) -> std::ops::Range<usize> {
    let resolve = |index: i64| usize::try_from(index).unwrap_or(len.saturating_sub(index.unsigned_abs() as usize));
    start.map_or(0, resolve)..end.map_or(len, resolve).min(len)
}

fn invalid(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.into())
}
