//! The template of a reranker that is a decoder, as sentence-transformers runs it: a query and a document are two messages.

use hilt_protocol::ApiError;
use serde_json::{Map, Value, json};

use super::template::Template;
use crate::text::TextLimits;

pub(crate) struct PairTemplate {
    template: Template,
    /// Named special tokens, such as `bos_token` and `eos_token`.
    named_tokens: Map<String, Value>,
}

impl PairTemplate {
    /// `None` if the template leaves out the query or the document, as one for chat does.
    pub(crate) fn new(
        source: &str,
        named_tokens: Map<String, Value>,
        max_steps: u64,
    ) -> Result<Option<Self>, minijinja::Error> {
        const PROBES: [&str; 2] = ["The probe's query", "The probe's document"];
        let template = Self { template: Template::new(source, max_steps)?, named_tokens };
        let rendered = template.render("", PROBES, &TextLimits::NONE);
        // Some chat templates render any role, but their models were not trained on the `query` and `document` roles.
        let knows_roles = ["query", "document"].iter().all(|role| source.contains(role));
        Ok((knows_roles && rendered.is_ok_and(|text| PROBES.iter().all(|probe| text.contains(probe))))
            .then_some(template))
    }

    /// The `instruction` is a system message, unless it is empty.
    pub(crate) fn render(
        &self,
        instruction: &str,
        [query, document]: [&str; 2],
        limits: &TextLimits<'_>,
    ) -> Result<String, ApiError> {
        let system = (!instruction.is_empty()).then_some(("system", instruction));
        let messages = system.into_iter().chain([("query", query), ("document", document)]);
        let mut variables = self.named_tokens.clone();
        variables.insert(
            "messages".into(),
            messages.map(|(role, content)| json!({"role": role, "content": content})).collect(),
        );
        variables.insert("add_generation_prompt".into(), false.into());
        self.template
            .render(&variables, limits.max_bytes, limits)
            .map_err(|error| error.renamed("messages", limits.param))
    }
}
