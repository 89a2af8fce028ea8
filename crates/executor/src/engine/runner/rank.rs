//! One device, with its share of a model and of the KV pool.

use std::sync::Arc;

use hilt_kernels::{Device, DeviceError, Draw, Picked, Select};

use crate::Adapter;
use crate::model::{AdapterTargets, AdapterWeights, Decoder, HeadStep, Step, Workspace};

/// A device with its weights and its activations, but no KV pool yet.
pub(super) struct LoadedRank<D: Device> {
    pub(super) device: D,
    pub(super) decoder: Decoder<D>,
    pub(super) workspace: Workspace<D>,
    /// Set if LoRA is enabled.
    pub(super) adapter_targets: Option<Arc<AdapterTargets>>,
}

pub(super) struct RankRunner<D: Device> {
    pub(super) model: LoadedRank<D>,
    pub(super) kv: D::KvCache,
}

impl<D: Device> RankRunner<D> {
    pub(super) fn submit(&mut self, step: Step) {
        let LoadedRank { device, decoder, workspace, .. } = &mut self.model;
        decoder.forward(device, step, &mut self.kv, workspace);
    }

    pub(super) fn submit_forward(&mut self, step: Step) {
        let LoadedRank { device, decoder, workspace, .. } = &mut self.model;
        decoder.compute_hidden_states(device, step, &mut self.kv, workspace);
        device.launch_forward();
    }

    pub(super) fn submit_picks(&mut self, draws: Vec<(usize, Draw)>) {
        let LoadedRank { device, decoder, workspace, .. } = &mut self.model;
        for (pick, draw) in draws {
            device.replace_select(pick, Select::Draw(draw));
        }
        decoder.submit(device, workspace);
    }

    pub(super) fn submit_head(&mut self, step: HeadStep) {
        let LoadedRank { device, decoder, workspace, .. } = &mut self.model;
        decoder.forward_head(device, step, &mut self.kv, workspace);
    }

    /// Waits for `unwanted` steps and discards their results, then waits for the next step and returns its results.
    pub(super) fn wait(&mut self, unwanted: usize) -> Result<Vec<Option<Picked>>, DeviceError> {
        for _ in 0..unwanted {
            self.model.device.wait()?;
        }
        self.model.device.wait()
    }

    pub(super) fn load_adapter(&mut self, slot: usize, adapter: &Adapter) -> Result<(), DeviceError> {
        let own = adapter.weights::<AdapterWeights>().zip(self.model.adapter_targets.as_ref());
        let (weights, targets) = own.expect("the engine refuses the adapters of others");
        self.model.device.load_adapter(slot, &|layer| weights.update_of(targets, layer))
    }
}
