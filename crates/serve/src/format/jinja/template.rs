//! A Jinja chat template, run as `transformers` runs it.

use std::collections::HashSet;
use std::fmt::Write;

use hilt_protocol::ApiError;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use serde_json::{Map, Value};

use super::python;
use crate::text::TextLimits;

const NAME: &str = "chat_template";

pub(super) struct Template {
    environment: Environment<'static>,
    variables: HashSet<String>,
}

impl Template {
    pub(super) fn new(source: &str, max_steps: u64) -> Result<Self, Error> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        // Jinja2 reads every kind of line break as `\n`.
        let source = without_generation_tags(&source.replace("\r\n", "\n").replace('\r', "\n"));
        let source = python::rewrite(&source, NAME, &syntax)?;
        environment.set_syntax(syntax);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(max_steps));
        // Debug information would put the conversation into error messages.
        environment.set_debug(false);
        python::install(&mut environment);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", strftime_now);
        environment.add_template_owned(NAME, source)?;
        let variables = environment.get_template(NAME)?.undeclared_variables(false);
        Ok(Self { environment, variables })
    }

    pub(super) fn reads(&self, variable: &str) -> bool {
        self.variables.contains(variable)
    }

    /// Stops once the text has more than `max_bytes`, or the client has left.
    pub(super) fn render(
        &self,
        variables: &Map<String, Value>,
        max_bytes: usize,
        limits: &TextLimits<'_>,
    ) -> Result<String, ApiError> {
        let mut output = Output { bytes: Vec::new(), max_bytes, limits, stopped_by: None };
        let template = self.environment.get_template(NAME).map_err(explain)?;
        let rendered = template.render_captured_to(Serde(variables), &mut output).map(drop);
        if let Some(error) = output.stopped_by {
            return Err(error);
        }
        rendered.map_err(explain)?;
        String::from_utf8(output.bytes).map_err(|cause| ApiError::internal(cause.to_string()))
    }
}

struct Output<'a> {
    bytes: Vec<u8>,
    max_bytes: usize,
    limits: &'a TextLimits<'a>,
    stopped_by: Option<ApiError>,
}

impl std::io::Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.stopped_by = match self.bytes.len() + bytes.len() > self.max_bytes {
            true => Some(self.limits.too_many_bytes()),
            false => self.limits.check_cancelled().err(),
        };
        if self.stopped_by.is_some() {
            return Err(std::io::ErrorKind::Other.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn explain(error: Error) -> ApiError {
    if error.kind() == ErrorKind::OutOfFuel {
        let cause = "the model's chat template takes too long over the messages; send fewer";
        return ApiError::too_long("messages", cause).past("max_template_steps");
    }
    let cause = error.detail().map_or_else(|| error.to_string(), str::to_owned);
    ApiError::invalid("messages", format!("the model's chat template refused them: {cause}"))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut now = String::new();
    match write!(now, "{}", chrono::Local::now().format(format)) {
        Ok(()) => Ok(now),
        Err(_) => Err(Error::new(ErrorKind::InvalidOperation, format!("`{format}` is not a date format"))),
    }
}

/// Replaces `{% generation %}` tags, which mark the assistant's text for training, with an always-true `if`, which
/// treats whitespace the same way.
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
