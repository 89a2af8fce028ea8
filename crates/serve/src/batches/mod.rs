//! Runs batches in the background, for Anthropic's API, for OpenAI's and for `hilt run-batch`.
//!
//! | Part | Job |
//! |---|---|
//! | `input` | Reads and checks the lines of an input file |
//! | `dispatch` | Sends one item to its route, as background work |
//! | `results` | How an item's result is stored, and how it becomes a line |
//! | `worker` | Takes items from the store, and records their results |
//! | `finalize` | Writes the results of OpenAI's batches to files |

mod dispatch;
mod finalize;
mod input;
mod results;
mod worker;

pub(crate) use self::dispatch::Dispatcher;
pub(crate) use self::input::{InputFault, InputLine, InputReader, describe};
pub(crate) use self::results::{BYTES_PER_TOKEN, answer_line};
pub(crate) use self::worker::run;

/// Bounds the cores that parsing new batches can take.
pub(crate) static PARSERS: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(2);
