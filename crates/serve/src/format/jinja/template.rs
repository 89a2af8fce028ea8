//! A Jinja chat template, run as `transformers` runs it.

use std::collections::HashSet;
use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use serde_json::{Map, Value};

use super::tojson::tojson;

const NAME: &str = "chat_template";

pub(super) struct Template {
    environment: Environment<'static>,
    variables: HashSet<String>,
}

impl Template {
    pub(super) fn new(source: &str, max_steps: u64) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_fuel(Some(max_steps));
        // Debug information would put the conversation into error messages.
        environment.set_debug(false);
        environment.add_filter("tojson", tojson);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", strftime_now);
        // Jinja2 reads every kind of line break as `\n`.
        environment.add_template_owned(NAME, without_generation_tags(&source.replace("\r\n", "\n")))?;
        let variables = environment.get_template(NAME)?.undeclared_variables(false);
        Ok(Self { environment, variables })
    }

    pub(super) fn reads(&self, variable: &str) -> bool {
        self.variables.contains(variable)
    }

    pub(super) fn render(&self, variables: &Map<String, Value>) -> Result<String, Error> {
        self.environment.get_template(NAME)?.render(Serde(variables))
    }
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut now = String::new();
    match write!(now, "{}", chrono::Local::now().format(format)) {
        Ok(()) => Ok(now),
        Err(_) => Err(Error::new(ErrorKind::InvalidOperation, format!("`{format}` is not a date format"))),
    }
}

/// `{% generation %}` marks the assistant's text for training. An `if` that is always true treats
/// whitespace the same way.
fn without_generation_tags(source: &str) -> String {
    let tags = source.split("{%").map(|piece| {
        let tag = piece.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(|c: char| c.is_whitespace() || c == '-' || c == '+') {
            "generation" => piece.replacen("generation", "if true", 1),
            "endgeneration" => piece.replacen("endgeneration", "endif", 1),
            _ => piece.into(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}
