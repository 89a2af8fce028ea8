//! A model's LoRA adapters.
//!
//! | Part | Job | Lasts as long as |
//! |---|---|---|
//! | `served` | The names that requests may give, and the folder of each | The model is served, loaded or not |
//! | `allowed` | The folders that a request's `lora_path` may name | The same |
//! | `cache` | The weights that have been read. Only the executor that read them can use them | The model is loaded |

mod allowed;
mod cache;
mod served;
mod source;

pub(crate) use self::cache::AdapterCache;
pub(crate) use self::served::ServedAdapters;
pub(crate) use self::source::AdapterSource;
