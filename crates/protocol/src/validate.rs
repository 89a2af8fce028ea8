//! Checks of a request's fields, each of which fails with the field's name.

use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::ApiError;

pub(crate) fn require(param: &str, holds: bool, rule: impl Display) -> Result<(), ApiError> {
    if holds { Ok(()) } else { Err(ApiError::invalid(param, rule)) }
}

pub(crate) fn within<T: PartialOrd + Display>(
    param: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<(), ApiError> {
    let Some(value) = value else { return Ok(()) };
    require(
        param,
        range.contains(&value),
        format_args!("must be from {} to {}, not {value}", range.start(), range.end()),
    )
}

pub(crate) fn require_field(param: &str, is_there: bool) -> Result<(), ApiError> {
    if is_there { Ok(()) } else { Err(ApiError::missing(param)) }
}
