//! Helpers shared by routes: reading request bodies, and each API's format for errors and streams.

mod error;
mod events;
pub mod openai;
mod reply;
mod request;

pub(crate) use self::error::{AnthropicError, TeiError, TritonError, blame, is_anthropic, refuse};
pub(crate) use self::events::{ServerSentEvent, event, is_event_stream, named_event, named_events};
pub(crate) use self::reply::json_reply;
pub use self::request::JsonRequest;
pub(crate) use self::request::{
    PathId, current_tenant, is_ascending, is_streamed, page_size, parse, parse_body, query,
};
