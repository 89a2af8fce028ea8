//! Other APIs' names for the fields of [`GenerationOptions`]. Every route takes all of them.

use serde::Deserialize;

use super::{GenerationOptions, Stop};
use crate::ApiError;
use crate::json::Body;
use crate::validate::{agree, require};

/// OpenRouter's `reasoning`, whose other keys are read with the conversation.
#[derive(Deserialize)]
struct Reasoning {
    exclude: Option<bool>,
}

impl GenerationOptions {
    /// Moves each such field's value to the field that it stands for.
    pub(super) fn read_other_spellings(&mut self, body: &Body<'_>) -> Result<(), ApiError> {
        macro_rules! also {
            ($field:ident: $($name:literal),+) => {$(
                if body.has($name) {
                    agree(&mut self.$field, body.field($name)?, $name)?;
                    self.spellings.push((stringify!($field), $name));
                }
            )+};
        }
        also!(max_tokens: "max_new_tokens", "request_output_len");
        also!(min_tokens: "min_new_tokens", "min_length");
        also!(n: "num_return_sequences");
        also!(seed: "random_seed");
        also!(top_k: "runtime_top_k");
        also!(top_p: "runtime_top_p");
        also!(repetition_penalty: "repeat_penalty");
        also!(include_stop_str_in_output: "no_stop_trim");

        // llama.cpp takes a negative number for no limit.
        let n_predict = body.field::<i64>("n_predict")?.and_then(|tokens| tokens.try_into().ok());
        agree(&mut self.max_tokens, n_predict, "n_predict")?;
        // Clients that support old and new servers send both names, and OpenAI lets the newer one win.
        for name in ["max_completion_tokens", "max_output_tokens"] {
            self.max_tokens = body.field(name)?.or(self.max_tokens);
        }
        // SGLang keeps cached prefixes apart by this and the salt together.
        if let Some(key) = body.field::<String>("extra_key")?.filter(|key| !key.is_empty()) {
            self.cache_salt = Some(format!("{}\n{key}", self.cache_salt.as_deref().unwrap_or_default()));
        }
        let excludes_reasoning = body.field::<Reasoning>("reasoning")?.and_then(|reasoning| reasoning.exclude);
        agree(&mut self.include_reasoning, excludes_reasoning.map(|excludes| !excludes), "reasoning.exclude")?;
        self.read_stop_strings(body)?;
        self.read_end_id(body)
    }

    /// Each of the lists can end the output.
    fn read_stop_strings(&mut self, body: &Body<'_>) -> Result<(), ApiError> {
        for name in ["stop_sequences", "stop_words"] {
            let Some(more) = body.field::<Stop>(name)? else { continue };
            if self.stop.is_none() {
                self.spellings.push(("stop", name));
            }
            self.stop = Some(Stop::Many(self.stop_strings().chain(more.strings()).cloned().collect()));
        }
        Ok(())
    }

    /// Triton's `end_id` is a token that ends the output, or -1 for none.
    fn read_end_id(&mut self, body: &Body<'_>) -> Result<(), ApiError> {
        let Some(end_id) = body.field::<i32>("end_id")? else { return Ok(()) };
        require("end_id", end_id >= -1, "must be a token id, or -1 for none")?;
        let Ok(token) = u32::try_from(end_id) else {
            self.ignore_eos = Some(true);
            return Ok(());
        };
        if self.stop_token_ids.is_none() {
            self.spellings.push(("stop_token_ids", "end_id"));
        }
        self.stop_token_ids.get_or_insert_default().push(token);
        Ok(())
    }
}
