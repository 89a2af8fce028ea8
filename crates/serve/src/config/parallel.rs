//! The tensor-parallel and expert-parallel sizes, under both trtllm-serve's and vLLM's option names.

use std::num::NonZeroU8;

use super::cli::ServeFlags;
use super::error::SettingError;

const EP_SIZE: &str = "moe_expert_parallel_size";
const MOE_TP_SIZE: &str = "moe_tensor_parallel_size";

/// Returns `tp_size` and `ep_size`. `ep_size` can be set by three options, which must agree.
pub(super) fn sizes(flags: &ServeFlags) -> Result<(usize, usize), SettingError> {
    let size = |given: Option<NonZeroU8>| given.map(|size| usize::from(size.get()));
    let tp_size = size(flags.tensor_parallel_size).unwrap_or(1);
    let ep_size = size(flags.moe_expert_parallel_size);
    let moe_tp_size = size(flags.moe_tensor_parallel_size);
    for (key, given) in [(EP_SIZE, ep_size), (MOE_TP_SIZE, moe_tp_size)] {
        let divides = given.is_none_or(|size| tp_size.is_multiple_of(size));
        SettingError::ensure(divides, key, format_args!("must divide tensor_parallel_size, which is {tp_size}"))?;
    }
    let by_width = moe_tp_size.map(|size| tp_size / size);
    let all_ranks = (flags.enable_expert_parallel == Some(true)).then_some(tp_size);
    let groups = ep_size.or(by_width).or(all_ranks).unwrap_or(1);
    let rule = format_args!("times {EP_SIZE} must be tensor_parallel_size, which is {tp_size}");
    SettingError::ensure(by_width.is_none_or(|size| size == groups), MOE_TP_SIZE, rule)?;
    let rule = format_args!(
        "gives each of the {tp_size} ranks experts of its own, but the other settings ask for {groups} groups"
    );
    SettingError::ensure(all_ranks.is_none_or(|size| size == groups), "enable_expert_parallel", rule)?;
    Ok((tp_size, groups))
}
