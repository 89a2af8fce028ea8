//! How the output of one of a layer's branches joins the residual stream.

use hilt_kernels::{Device, Write};

use super::loader::Loader;
use super::norm::RmsNorm;
use super::scratch::{BufferId, Context};
use crate::error::StartError;

pub(super) enum ResidualConnection<D: Device> {
    /// `residual += branch`.
    Plain,
    /// `residual = (residual + norm(branch)) * scale`.
    Normed {
        norm: RmsNorm<D>,
        scale: f32,
        /// `[tokens, hidden]`.
        branch_output: BufferId,
    },
}

impl<D: Device> ResidualConnection<D> {
    /// Loads a residual connection that goes through the norm in `module`.
    pub(super) fn normed(loader: &mut Loader<'_, D>, module: &str, scale: f32) -> Result<Self, StartError> {
        let branch_output = loader.scratch.buffer("branch output", loader.model.hidden);
        Ok(Self::Normed { norm: RmsNorm::load(loader, module)?, scale, branch_output })
    }

    /// Runs a branch, which is told how to write its output and where.
    pub(super) fn add(
        &self,
        context: &mut Context<'_, D>,
        residual: &mut D::Buffer,
        branch: impl FnOnce(&mut Context<'_, D>, Write, &mut D::Buffer),
    ) {
        match self {
            Self::Plain => branch(context, Write::Add, residual),
            Self::Normed { norm, scale, branch_output } => context.with_buffer(*branch_output, |context, output| {
                branch(context, Write::Replace, output);
                norm.add_to(context.device, output, *scale, residual);
            }),
        }
    }
}
