//! The errors of starting an engine, and of running one.

use std::any::Any;

use hilt_kernels::DeviceError;

use crate::files::LoadError;

/// Why an engine could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The model's files are at fault.
    #[error(transparent)]
    Load(#[from] LoadError),
    /// The device is at fault.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// The settings are at fault.
    #[error("{0}")]
    Config(String),
}

/// The text of a panic that was caught.
pub(crate) fn panic_message(panic: &(dyn Any + Send)) -> &str {
    match panic.downcast_ref::<String>() {
        Some(message) => message,
        None => panic.downcast_ref::<&str>().copied().unwrap_or("no message"),
    }
}
