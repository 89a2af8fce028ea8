//! Which model a request goes to.

use std::sync::Arc;

use hilt_executor::Task;
use hilt_protocol::{ApiError, ErrorKind};

use super::entry::Entry;

/// What a route needs of a model.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Generation,
    Embedding,
    Scoring,
    /// Only the model's tokenizer.
    Tokens,
}

impl Purpose {
    /// The model tasks that can serve this purpose, in order of preference.
    fn tasks(self) -> &'static [Task] {
        match self {
            Self::Generation => &[Task::Generate],
            // A classifier gives its logits, as in trtllm-serve.
            Self::Embedding => &[Task::Embed, Task::Rerank],
            // An embedding model gives cosines, as in vLLM.
            Self::Scoring => &[Task::Rerank, Task::Embed],
            Self::Tokens => &[Task::Generate, Task::Embed, Task::Rerank],
        }
    }
}

/// Picks the model with this name. If no name is given, or it is unknown and names are not strict, picks the first
/// model that can serve the purpose. `entries` are the models that the tenant may use, and `served_names` supplies the
/// names to list in an error.
pub(super) fn choose<'a>(
    entries: &'a [Arc<Entry>],
    served_names: impl Fn() -> Vec<String>,
    name: Option<&str>,
    purpose: Purpose,
    is_strict: bool,
) -> Result<&'a Arc<Entry>, ApiError> {
    let name = name.filter(|name| !name.is_empty());
    let wanted = kind(purpose.tasks()[0]);
    if let Some(entry) = entries.iter().find(|entry| Some(entry.name.as_str()) == name) {
        let refusal = || {
            ApiError::invalid(
                "model",
                format!("`{}` is {}, and this route needs {wanted}", entry.name, kind(entry.task)),
            )
        };
        return if purpose.tasks().contains(&entry.task) { Ok(entry) } else { Err(refusal()) };
    }
    if let Some(name) = name.filter(|_| is_strict) {
        return Err(unknown_model(name, &served_names()));
    }
    // A reranker's logits are useless as search embeddings, so a client gets them only by naming that model, or if it
    // is the only model.
    let is_surprising = |task: Task| purpose == Purpose::Embedding && task == Task::Rerank && entries.len() > 1;
    let mut tasks = purpose.tasks().iter().filter(|&&task| !is_surprising(task));
    tasks.find_map(|&task| entries.iter().find(|entry| entry.task == task)).ok_or_else(|| {
        let cause = format!("this route needs {wanted}, and this server has {}", listed(&served_names()));
        ApiError { param: Some("model".into()), ..ApiError::new(ErrorKind::NotFound, cause) }
    })
}

pub(super) fn unknown_model(name: &str, served_names: &[String]) -> ApiError {
    let cause = format!("there is no model `{name}`; this server has {}", listed(served_names));
    ApiError { param: Some("model".into()), ..ApiError::new(ErrorKind::NotFound, cause) }
}

fn listed(served_names: &[String]) -> String {
    let names: Vec<_> = served_names.iter().map(|name| format!("`{name}`")).collect();
    if names.is_empty() { "no model".into() } else { names.join(", ") }
}

fn kind(task: Task) -> &'static str {
    match task {
        Task::Generate => "a model that generates",
        Task::Rerank => "a reranker",
        _ => "an embedding model",
    }
}
