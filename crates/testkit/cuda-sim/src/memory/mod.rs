//! Global and shared memory, with their checks.

mod global;
mod mbarrier;
mod shared;

pub use self::global::Global;
pub(crate) use self::global::User;
pub(crate) use self::shared::{Access, Shared};
