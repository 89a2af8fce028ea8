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

/// Merges the value from the field `param` into a setting that has several aliases. Fails if two aliases give different
/// values.
pub(crate) fn agree<T: PartialEq>(setting: &mut Option<T>, given: Option<T>, param: &str) -> Result<(), ApiError> {
    let Some(given) = given else { return Ok(()) };
    let is_consistent = setting.as_ref().is_none_or(|earlier| *earlier == given);
    require(param, is_consistent, "another field gives this setting a different value; send one")?;
    *setting = Some(given);
    Ok(())
}

pub(crate) fn require_field(param: &str, is_there: bool) -> Result<(), ApiError> {
    if is_there { Ok(()) } else { Err(ApiError::missing(param)) }
}
