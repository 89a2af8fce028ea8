//! The Jinja2 filters and tests that MiniJinja lacks or implements differently.

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, State, Value};

use super::{call_method, printing, strings, tojson};

pub(super) fn install(environment: &mut Environment<'_>) {
    minijinja_contrib::add_to_environment(environment);
    environment.add_filter("tojson", tojson::tojson);
    environment.add_filter("string", printing::string);
    environment.add_filter("trim", |value: &Value, characters: Option<&str>| {
        printing::to_str(value).trim_matches(strings::stripped(characters)).to_owned()
    });
    environment.add_filter("center", |state: &mut State, value: &Value, width: Option<i64>| {
        call_method(state, &printing::string(value), "center", &[width.unwrap_or(80).into()])
    });
    environment.add_filter("wordcount", |text: &str| {
        let words = text.split(|character: char| !character.is_alphanumeric() && character != '_');
        words.filter(|word| !word.is_empty()).count()
    });
    environment.add_filter("join", join);
    environment.add_filter("int", |state: &mut State, value: Value, default: Option<Value>| {
        Value::from_function(minijinja::filters::int).call(state, &[value]).unwrap_or(default.unwrap_or(0.into()))
    });
    environment.add_filter("float", |state: &mut State, value: Value, default: Option<Value>| {
        Value::from_function(minijinja::filters::float).call(state, &[value]).unwrap_or(default.unwrap_or(0.0.into()))
    });

    let by_name: [(&str, Value, &[&str]); 3] = [
        ("sort", Value::from_function(minijinja::filters::sort), &["reverse", "case_sensitive", "attribute"]),
        ("dictsort", Value::from_function(minijinja::filters::dictsort), &["case_sensitive", "by", "reverse"]),
        (
            "truncate",
            Value::from_function(minijinja_contrib::filters::truncate),
            &["length", "killwords", "end", "leeway"],
        ),
    ];
    for (name, filter, parameters) in by_name {
        environment.add_filter(name, move |state: &mut State, value: Value, args: Rest<ValueOrKwargs>| {
            filter.call(state, &[value, name_arguments(parameters, &args.into_values())?])
        });
    }

    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    // Anything with a length and an index. MiniJinja's slices and sums of lists are lazy iterables.
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Seq | Iterable | String | Map | Undefined)
    });
    environment.add_test("callable", |value: &Value| value.kind() == ValueKind::Plain);
}

/// Converts positional arguments to keyword arguments, for a filter whose `parameters` MiniJinja accepts only by name.
fn name_arguments(parameters: &[&str], args: &[Value]) -> Result<Value, Error> {
    let (positional, named): (&[Value], Kwargs) = from_args(args)?;
    let mut all: Vec<(&str, Value)> = parameters.iter().copied().zip(positional.iter().cloned()).collect();
    for name in named.args() {
        all.push((name, named.get(name)?));
    }
    Ok(Kwargs::from_iter(all).into())
}

fn join(state: &mut State, items: &Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    // A dict is left as it is, since the `attribute` argument may pick from it.
    let printed = |item: Value| if item.kind() == ValueKind::Number { printing::string(&item) } else { item };
    let mut all = vec![items.try_iter()?.map(printed).collect::<Value>()];
    all.extend(args.into_values());
    Value::from_function(minijinja::filters::join).call(state, &all)
}
