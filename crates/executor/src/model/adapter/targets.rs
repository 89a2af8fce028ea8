//! The linear layers of a model that an adapter may change, and the modules that each was made from.

use hilt_kernels::{Activation, AdaptedLayer, AdapterLimits};

use crate::model::selection::Selection;

/// The module prefixes that may wrap the decoder in a checkpoint or an adapter. They depend on the class that saved it.
const WRAPPERS: [&str; 4] = ["model.", "language_model.", "text_model.", "backbone."];

/// A layer's number is its place in this list.
#[derive(Default)]
pub(crate) struct AdapterTargets(pub(super) Vec<TargetLayer>);

/// One matrix on the device.
pub(super) struct TargetLayer {
    pub(super) shape: AdaptedLayer,
    /// The modules that were fused into this matrix, in the order of its outputs.
    pub(super) modules: Vec<TargetModule>,
}

/// A linear module, or some of its outputs.
#[derive(Clone)]
pub(crate) struct TargetModule {
    /// What the model's own checkpoint calls it.
    pub(crate) stored_name: String,
    /// The module's name in its family's `transformers` class. A GGUF file uses different names.
    pub(crate) class_name: String,
    /// The shape of the whole module, as `[outputs, inputs]`.
    pub(crate) shape: [usize; 2],
    /// The outputs that the layer has, in its order. `None` stands for all, in their own order.
    pub(crate) selection: Option<Vec<usize>>,
    /// The inputs that the layer has, in its order. `None` stands for all of them.
    pub(crate) inputs: Option<Selection>,
    /// One for each output of the whole module. It is empty if the module has no bias.
    pub(crate) bias: Vec<f32>,
}

impl TargetModule {
    /// A target that covers the whole module.
    pub(crate) fn new(stored_name: String, class_name: String, shape: [usize; 2], bias: Vec<f32>) -> Self {
        Self { stored_name, class_name, shape, selection: None, inputs: None, bias }
    }

    /// The indices of the module's outputs that the layer has.
    pub(crate) fn outputs(&self) -> Vec<usize> {
        self.selection.clone().unwrap_or_else(|| (0..self.shape[0]).collect())
    }

    pub(super) fn width(&self) -> usize {
        self.selection.as_ref().map_or(self.shape[0], Vec::len)
    }
}

impl AdapterTargets {
    /// Adds the layer that these modules were fused into, and gives its number.
    pub(crate) fn add(&mut self, modules: Vec<TargetModule>, gate: Option<Activation>) -> usize {
        let inputs = modules[0].inputs.as_ref().map_or(modules[0].shape[1], Selection::count);
        let outputs = modules.iter().map(TargetModule::width).sum();
        self.0.push(TargetLayer { shape: AdaptedLayer { inputs, outputs, gate, terms: modules.len() }, modules });
        self.0.len() - 1
    }

    /// What a device must prepare for, to hold `slots` adapters in steps of up to `rows` tokens.
    pub(crate) fn limits(&self, rows: usize, slots: usize, max_rank: usize) -> AdapterLimits {
        let layers = self.0.iter().map(|layer| layer.shape).collect();
        AdapterLimits { rows, slots, max_rank, layers }
    }

    /// The module that an adapter has this name for.
    pub(super) fn find(&self, name: &str) -> Option<&TargetModule> {
        let wanted = within_decoder(name);
        let mut modules = self.0.iter().flat_map(|layer| &layer.modules);
        modules.find(|module| {
            within_decoder(&module.class_name) == wanted || within_decoder(&module.stored_name) == wanted
        })
    }
}

/// A module's name from the decoder down, such as `layers.0.mlp.up_proj`.
fn within_decoder(mut name: &str) -> &str {
    while let Some(inner) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
        name = inner;
    }
    name
}
