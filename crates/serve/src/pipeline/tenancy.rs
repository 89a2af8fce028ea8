//! Applies a tenant's access rules and limits to a job. This is in the pipeline so that it also covers plugin routes.

use hilt_executor::Class;
use hilt_protocol::{ApiError, ErrorKind};

use super::Pipeline;
use crate::lora::AdapterSource;
use crate::telemetry::Caller;

impl Pipeline {
    /// Refuses a caller whose tenant may not use this model, or this adapter of it.
    pub(super) fn check_access(&self, caller: &Caller, adapter: Option<&AdapterSource>) -> Result<(), ApiError> {
        let tenant = caller.tenant();
        let name = adapter.map_or(&self.telemetry.model_name, |adapter| &adapter.name);
        // A request that supplies an adapter's path also controls its name, so that name cannot grant access.
        let is_named_by_operator = !adapter.is_some_and(AdapterSource::is_requested);
        if tenant.may_use_any_model() || (is_named_by_operator && tenant.may_use(name)) {
            return Ok(());
        }
        let cause = format!("`{name}` is not among the models of the tenant `{}`", tenant.name());
        Err(ApiError { param: Some("model".into()), ..ApiError::new(ErrorKind::NotFound, cause) })
    }
}

/// Charges a job's prompt tokens to its tenant's rate limit. Health probes and background work are exempt: the first
/// are the server's own, and the second uses only spare capacity.
pub(super) fn take_prompt_tokens(caller: &Caller, class: Class, tokens: usize) -> Result<(), ApiError> {
    if class != Class::Interactive {
        return Ok(());
    }
    caller.tenant().take_tokens(tokens).map_err(|limited| caller.refuse(limited))
}
