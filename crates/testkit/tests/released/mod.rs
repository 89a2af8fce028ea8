//! Promises to the users of a release that its own tests do not cover. `cargo xtask released` runs those too.

mod device;
mod store;
