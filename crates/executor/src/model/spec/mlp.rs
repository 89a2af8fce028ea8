//! The half of a layer that works on each token alone.

use hilt_kernels::{Activation, Routing};

/// The part of a layer that works on each token alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MlpSpec {
    /// The layer is only its mixer.
    None,
    Dense(DenseSpec),
    Experts(ExpertsSpec),
    /// A dense MLP and experts in parallel, as in Gemma 4. Each has its own norms before and after it, and the router
    /// has its own norm too.
    DenseAndExperts(DenseSpec, ExpertsSpec),
}

/// A feed-forward network.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DenseSpec {
    /// The width between its two projections.
    pub(crate) intermediate: usize,
    pub(crate) activation: MlpActivation,
    pub(crate) has_bias: bool,
}

/// What comes between the projections of a feed-forward network.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MlpActivation {
    /// This function of `gate_proj` and `up_proj`.
    Gated(Activation),
    /// `max(up_proj, 0)²`. There is no `gate_proj`.
    ReluSquared,
}

/// A mixture of experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ExpertsSpec {
    pub(crate) count: usize,
    /// The shape of each expert.
    pub(crate) expert: DenseSpec,
    pub(crate) routing: Routing,
    pub(crate) router: RouterSpec,
    /// Whether the router's linear layer has a bias.
    pub(crate) router_bias: bool,
    /// An MLP that every token goes through as well.
    pub(crate) shared_expert: Option<DenseSpec>,
    /// Whether the shared expert's output is weighted by a per-token sigmoid gate. Otherwise its weight is 1.
    pub(crate) gates_shared_expert: bool,
    /// If set, the routed experts work on a narrower projection of the residual stream.
    pub(crate) latent: Option<LatentExpertsSpec>,
    pub(crate) storage: ExpertStorage,
}

/// The projections into the width that experts work in, and back out of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LatentExpertsSpec {
    pub(crate) width: usize,
    pub(crate) has_bias: bool,
}

/// How a router's scores become the experts' weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RouterSpec {
    Softmax,
    /// A softmax, and then a learned scale for each expert.
    ScaledSoftmax,
    /// Sigmoids, which are multiplied by `scale` at the end. Experts are chosen from the best `top_groups` of their
    /// `groups`, with a learned bias if it `has_bias`.
    Sigmoid {
        groups: usize,
        top_groups: usize,
        scale: f32,
        has_bias: bool,
    },
}

/// How a checkpoint lays out the experts of one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExpertStorage {
    /// Each expert is a module of its own. A checkpoint also presents tensors of `[expert][row][input]` that way.
    Modules,
    /// Like `Modules`, or else tensors of `[expert][input][row]`. Their shapes show which.
    MaybeTransposed,
    /// Tensors of `[expert][input][row]`, in which the rows of the gate alternate with those that they scale.
    Interleaved,
    /// The row order of `Interleaved`, but stored as `[expert][row][input]` in MXFP4.
    InterleavedMxfp4,
}

impl MlpSpec {
    /// Its dense MLP, if it has one that is not a shared expert.
    pub(crate) fn dense(self) -> Option<DenseSpec> {
        match self {
            Self::Dense(dense) | Self::DenseAndExperts(dense, _) => Some(dense),
            Self::None | Self::Experts(_) => None,
        }
    }

    pub(crate) fn experts(self) -> Option<ExpertsSpec> {
        match self {
            Self::Experts(experts) | Self::DenseAndExperts(_, experts) => Some(experts),
            Self::None | Self::Dense(_) => None,
        }
    }
}

impl MlpActivation {
    /// The gate that is fused into the first projection, if there is one.
    pub(crate) fn gate(self) -> Option<Activation> {
        match self {
            Self::Gated(activation) => Some(activation),
            Self::ReluSquared => None,
        }
    }
}

impl DenseSpec {
    /// How many weights it has, if its input and its output have this width.
    pub(crate) fn weights(self, width: usize) -> usize {
        let projections = if self.activation.gate().is_some() { 3 } else { 2 };
        projections * width * self.intermediate
    }
}

impl ExpertsSpec {
    /// The width of a routed expert's input and output.
    pub(crate) fn width(self, hidden: usize) -> usize {
        self.latent.map_or(hidden, |latent| latent.width)
    }

    /// Experts with a softmax router and nothing else.
    pub(crate) fn new(count: usize, expert: DenseSpec, routing: Routing) -> Self {
        Self {
            count,
            expert,
            routing,
            router: RouterSpec::Softmax,
            router_bias: false,
            shared_expert: None,
            gates_shared_expert: false,
            latent: None,
            storage: ExpertStorage::Modules,
        }
    }
}
