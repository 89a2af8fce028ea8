//! Scores the relevance of documents to queries, with a reranker or an embedding model.

use std::sync::Arc;

use hilt_executor::Task;
use hilt_executor::model::normalize;
use hilt_protocol::ApiError;

use super::job::{Pair, PoolingJob, Source, Vectors};
use super::pooling_text;
use crate::model::PairFormat;
use crate::pipeline::Pipeline;
use crate::pipeline::admission::at_most;

/// The score of each document, in order.
pub(crate) struct Scores {
    pub(crate) scores: Vec<f32>,
    pub(crate) prompt_tokens: usize,
}

impl Pipeline {
    /// There is one query for all the documents, or one for each.
    ///
    /// A reranker's score is the sigmoid of its logit, unless the caller `wants_logits`. An embedding model's is a cosine.
    pub(crate) async fn score(
        &self,
        queries: Vec<String>,
        documents: Vec<String>,
        wants_logits: bool,
        job: PoolingJob,
    ) -> Result<Scores, ApiError> {
        self.check_inputs(job.param, documents.len())?;
        let info = self.pooling_info()?;
        if info.task != Task::Rerank {
            return self.score_by_cosine(queries, documents, job).await;
        }
        if info.dimensions != 1 {
            let cause =
                format!("it has {} labels, and a reranker has one; /v1/embeddings gives its logits", info.dimensions);
            return Err(ApiError::invalid("model", cause));
        }
        self.check_repeated_text(&queries, documents.len(), &job)?;
        let queries: Vec<Arc<str>> = queries.into_iter().map(Arc::from).collect();
        let pairs =
            queries.into_iter().cycle().zip(documents).map(|(query, document)| Source::Pair(Pair { query, document }));
        let Vectors { vectors, prompt_tokens } = self.embed(pairs.collect(), job).await?;
        let score = |logit: f32| if wants_logits { logit } else { 1.0 / (1.0 + (-logit).exp()) };
        Ok(Scores { scores: vectors.into_iter().flatten().map(score).collect(), prompt_tokens })
    }

    /// Limits the text that a job repeats. The instruction is tokenized again for each query, and a template renders
    /// the instruction and any shared query again for each pair.
    fn check_repeated_text(&self, queries: &[String], pairs: usize, job: &PoolingJob) -> Result<(), ApiError> {
        let instruction_bytes = job.instruction.as_ref().map_or(0, String::len);
        let has_template = matches!(pooling_text(&self.text.pooling)?.pair_format, PairFormat::Template { .. });
        let bytes = match queries {
            [query] if has_template => (instruction_bytes + query.len()) * pairs,
            _ => instruction_bytes * queries.len(),
        };
        let what = "the bytes of the query and the instruction, times the pairs,";
        at_most(job.param, what, bytes, self.admission.limits.max_body_bytes, "max_body_mib")
    }

    async fn score_by_cosine(
        &self,
        queries: Vec<String>,
        documents: Vec<String>,
        mut job: PoolingJob,
    ) -> Result<Scores, ApiError> {
        if job.instruction.is_some() {
            return Err(ApiError::invalid("instruction", "only a reranker takes one, and this is an embedding model"));
        }
        let document_count = documents.len();
        job.leading_documents = document_count;
        let mut sources = Vec::new();
        // The documents come first, so that an error gives a document's own index.
        for (texts, prompt_name) in [(documents, "document"), (queries, "query")] {
            let prompt = self.pooling_prompt(Some(prompt_name))?;
            sources.extend(texts.into_iter().map(|text| Source::Text {
                prompt: Arc::clone(&prompt),
                text,
                add_special_tokens: true,
            }));
        }
        let Vectors { mut vectors, prompt_tokens } = self.embed(sources, job).await?;
        let compare = move || {
            vectors.iter_mut().for_each(|vector| normalize(vector));
            let (documents, queries) = vectors.split_at(document_count);
            let dot = |(document, query): (&Vec<f32>, &Vec<f32>)| document.iter().zip(query).map(|(a, b)| a * b).sum();
            documents.iter().zip(queries.iter().cycle()).map(dot).collect()
        };
        Ok(Scores { scores: self.offload_briefly(compare).await?, prompt_tokens })
    }
}
