//! The fields of the OpenAI, Anthropic, trtllm-serve, vLLM, SGLang, llama.cpp and Triton APIs that a route rejects.
//!
//! A field that would change the reply is never ignored: either a route reads it, or it is listed here. Unknown fields,
//! and hints that do not affect a reply's meaning, are ignored.

use crate::ApiError;
use crate::json::Body;

/// An API that generates.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Api {
    Chat,
    Completions,
    Responses,
    Messages,
    Triton,
}

/// The values of a field that have no effect, in addition to null and empty values. False is written as 0, and true as
/// 1.
type Neutral = &'static [&'static str];
const NONE: Neutral = &[];
const ZERO: Neutral = &["0"];
const ONE: Neutral = &["1"];

/// Names separated by spaces, their neutral values, and why any other value is refused.
type Refusal = (&'static str, Neutral, &'static str);

const BEAM_SEARCH: &str = "beam search is not supported";
const LORA: &str = "name the LoRA adapter in `model`, or in `lora_request`";
const SAMPLER: &str = "this sampler is not supported; use `temperature`, `top_k`, `top_p`, `min_p` or a penalty";
const OUTPUT: &str = "this output is not supported";

/// Ways to generate that Hilt lacks. Every reader of `GenerationOptions` refuses them, a plugin's route too.
const UNSUPPORTED_SAMPLING: &[Refusal] = &[
    ("lora_path lora lora_task_id lora_weights lora_config", NONE, LORA),
    ("use_beam_search early_stopping beam_search_diversity_rate", ZERO, BEAM_SEARCH),
    ("beam_width num_beams", ONE, BEAM_SEARCH),
    ("length_penalty len_penalty", &["0", "1"], "it ranks beams, and beam search is not supported"),
    ("watermarking watermark", ZERO, "watermarking is not supported"),
    ("top_p_min top_p_reset_ids", ZERO, "a decaying top_p is not supported"),
    ("top_p_decay", &["0", "1"], "a decaying top_p is not supported"),
    ("prompt_ignore_length", ZERO, "penalties cannot skip part of the prompt"),
    ("no_repeat_ngram_size mirostat dry_multiplier xtc_probability dynatemp_range top_a", ZERO, SAMPLER),
    ("typical_p typ_p tfs_z", ONE, SAMPLER),
    ("top_n_sigma", &["0", "-1"], SAMPLER),
    ("samplers", NONE, "the order of the samplers cannot be chosen"),
    ("repeat_last_n", &["-1"], "a penalty always counts the whole context"),
    ("stop_words_list bad_words_list", NONE, "use `stop_words` and `bad_words`, which take text"),
    ("repetition_detection", NONE, "repetition is not detected; use a penalty or `max_tokens`"),
    ("logits_processors custom_logit_processor custom_params vllm_xargs", NONE, "there are no custom extensions"),
    ("bad_token_ids embedding_bias embedding_bias_words embedding_bias_weights", NONE, "use `logit_bias` instead"),
    ("stop_regex", NONE, "use `stop`, which takes plain strings"),
    ("truncation_side", &["left"], "`truncate_prompt_tokens` always keeps the end of the prompt"),
    ("guided_whitespace_pattern", NONE, "the whitespace of JSON cannot be chosen"),
    ("grammar_lazy", ZERO, "a grammar always applies to the whole text"),
];

/// Other things that no built-in route does.
const UNSUPPORTED: &[Refusal] = &[
    ("functions", NONE, "use `tools` instead"),
    ("function_call", &["none", "auto"], "use `tool_choice` instead"),
    ("chat_template", NONE, "a request cannot bring its own template"),
    ("prompt_token_ids_b64 input_ids", NONE, "use `prompt_token_ids` on chat, or `prompt` on completions"),
    ("prompt_embeds prompt_embedding_table", NONE, "a prompt must be text or token ids"),
    ("prompt_table_extra_id prompt_vocab_size", ZERO, "prompt tuning is not supported"),
    ("decoder_text_input", NONE, "encoder-decoder models are not supported"),
    (
        "image_input image_url_input image_bytes_input video_bytes_input",
        NONE,
        "images go in the messages of chat, Responses or Messages",
    ),
    ("audio", NONE, "only text can be generated"),
    ("suffix", NONE, "filling in the middle is not supported"),
    ("web_search_options mcp_servers container", NONE, "there are no hosted tools"),
    ("moderation", NONE, "there is no moderation model"),
    ("previous_input_messages", NONE, "use `previous_response_id` or `conversation` on Responses instead"),
    ("thread session_params", NONE, "send the whole conversation, or use `previous_response_id` on Responses"),
    ("compaction", NONE, "the server does not summarize conversations"),
    ("task", NONE, "pass the template's variables in `chat_template_kwargs`"),
    ("format", NONE, "use `response_format` instead"),
    ("nvext sampling_params", NONE, "put its fields at the top of the request"),
    ("ec_transfer_params", NONE, "the outputs of the vision encoder are not handed between workers"),
    ("separate_reasoning", ONE, "reasoning is always given apart from the text"),
    ("prompt_logprobs", NONE, "use `echo` with `logprobs` on completions"),
    ("return_context_logits", ZERO, "use `echo` with `logprobs` on completions"),
    ("logprob_token_ids n_probs return_log_probs return_generation_logits", ZERO, "use `logprobs` on completions"),
    ("return_token_ids return_tokens_as_token_ids", ZERO, "use `detokenize: false` on completions"),
    ("return_prompt_token_ids return_prompt_text", ZERO, "use /tokenize and /detokenize"),
    ("return_hidden_states return_routed_experts return_sampling_mask return_meta_info", ZERO, OUTPUT),
    ("return_kv_cache_reuse_stats enable_response_messages", ZERO, OUTPUT),
];

const CONVERSATIONS: &[Api] = &[Api::Chat, Api::Responses, Api::Messages];

/// Fields that only some APIs read. The others refuse them.
const READ_ONLY_BY: &[(&[Api], Refusal)] = &[
    (CONVERSATIONS, ("tools documents chat_template_kwargs", NONE, "a raw prompt has no template; use chat")),
    (CONVERSATIONS, ("tool_choice", &["none", "auto"], "a raw prompt has no tools; use chat")),
    (CONVERSATIONS, ("reasoning reasoning_effort thinking enable_thinking", NONE, RAW_REASONING)),
    (CONVERSATIONS, ("thinking_token_budget", &["-1"], RAW_REASONING)),
    (CONVERSATIONS, ("include_reasoning", ONE, RAW_REASONING)),
    (&[Api::Chat, Api::Messages], ("messages", NONE, "only chat and Messages take it")),
    (&[Api::Chat, Api::Completions], ("logprobs echo", ZERO, "only chat and completions take it")),
    (&[Api::Chat, Api::Responses], ("top_logprobs", ZERO, "only chat and Responses take it")),
    (&[Api::Chat, Api::Completions, Api::Triton], ("add_special_tokens", ZERO, "the chat template decides it here")),
    (&[Api::Chat], ("prompt_token_ids", NONE, "only chat takes it; on completions, `prompt` may be token ids")),
    (&[Api::Completions], ("prompt", NONE, "only completions take it, and there are no stored prompts")),
    (&[Api::Completions], ("detokenize", ONE, "only completions take it")),
    (&[Api::Responses], ("input instructions previous_response_id conversation text", NONE, "only Responses takes it")),
    (&[Api::Responses], ("background truncation", &["0", "disabled"], "only Responses takes it")),
    (&[Api::Messages], ("system output_config output_format", NONE, "only Messages takes it")),
    (&[Api::Messages], ("context_management", NONE, "history is not compacted; Responses has `truncation`")),
    (&[Api::Triton], ("text_input", NONE, "only Triton's generate takes it")),
    (&[Api::Triton], ("streaming", ZERO, "use `stream` instead")),
    (&[Api::Triton], ("do_sample", ONE, "use `temperature: 0` instead")),
];
const RAW_REASONING: &str = "a raw prompt's reasoning cannot be told from its answer; use chat";

pub(crate) fn refuse_unsupported_sampling(body: &Body<'_>) -> Result<(), ApiError> {
    UNSUPPORTED_SAMPLING.iter().try_for_each(|refusal| check(body, refusal))
}

/// Refuses the known fields that this API does not read.
pub(crate) fn refuse_unread(body: &Body<'_>, api: Api) -> Result<(), ApiError> {
    let foreign = READ_ONLY_BY.iter().filter(|(readers, _)| !readers.contains(&api)).map(|(_, refusal)| refusal);
    UNSUPPORTED.iter().chain(foreign).try_for_each(|refusal| check(body, refusal))
}

fn check(body: &Body<'_>, (names, neutral, reason): &Refusal) -> Result<(), ApiError> {
    match names.split(' ').find(|name| body.asks_for_more_than(name, neutral)) {
        Some(name) => Err(ApiError::invalid(name, reason)),
        None => Ok(()),
    }
}
