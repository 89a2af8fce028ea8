//! A device as another crate would write it, with none of the optional operations.

use std::num::NonZeroUsize;

use hilt_executor::kernels::*;

/// The CPU, behind what the first release required. Never add a method: every later one must work by its default.
pub(crate) struct OutsideDevice {
    cpu: Cpu,
    before_wait: Box<dyn FnMut() + Send>,
}

pub(crate) fn cpu() -> Cpu {
    Cpu::new(Isa::available()[0], NonZeroUsize::MIN).unwrap()
}

impl OutsideDevice {
    /// `before_wait` is called once in every step.
    pub(crate) fn new(before_wait: impl FnMut() + Send + 'static) -> Self {
        Self { cpu: cpu(), before_wait: Box::new(before_wait) }
    }
}

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $(-> $output:ty)?;)*) => {
        $(fn $name(&mut self, $($argument: $kind),*) $(-> $output)? { self.cpu.$name($($argument),*) })*
    };
}

impl Device for OutsideDevice {
    const KV_ORDER: &'static str = Cpu::KV_ORDER;
    type Matrix = <Cpu as Device>::Matrix;
    type Vector = <Cpu as Device>::Vector;
    type Experts = <Cpu as Device>::Experts;
    type Buffer = <Cpu as Device>::Buffer;
    type KvCache = <Cpu as Device>::KvCache;

    fn describe(&self) -> String {
        self.cpu.describe()
    }

    fn spare_memory(&self) -> Result<Option<usize>, DeviceError> {
        self.cpu.spare_memory()
    }

    fn block_bytes(&self, layout: KvLayout) -> usize {
        self.cpu.block_bytes(layout)
    }

    fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
        (self.before_wait)();
        self.cpu.wait()
    }

    forward! {
        fn load_matrix(source: &MatrixSource<'_>) -> Result<Self::Matrix, DeviceError>;
        fn load_vector(values: &[f32]) -> Result<Self::Vector, DeviceError>;
        fn group_experts(experts: Vec<Expert<Self::Matrix>>, routing: Routing) -> Result<Self::Experts, DeviceError>;
        fn alloc_buffer(rows: usize, width: usize) -> Result<Self::Buffer, DeviceError>;
        fn alloc_kv(layout: KvLayout) -> Result<Self::KvCache, DeviceError>;
        fn begin(batch: Batch);
        fn embed(table: &Self::Matrix, out: &mut Self::Buffer);
        fn rope_angles(frequencies: &Self::Vector, scale: f32, out: &mut Self::Buffer);
        fn rms_norm(x: &Self::Buffer, weight: &Self::Vector, eps: f32, out: &mut Self::Buffer);
        fn linear(x: &Self::Buffer, matrix: &Self::Matrix, write: Write, out: &mut Self::Buffer);
        fn mix_experts(x: &Self::Buffer, scores: &Self::Buffer, experts: &Self::Experts, out: &mut Self::Buffer);
        fn qk_norm(qkv: &mut Self::Buffer, heads: Heads, weights: &[Self::Vector; 2], eps: f32);
        fn rope_and_store(qkv: &mut Self::Buffer, angles: &Self::Buffer, kv: &mut Self::KvCache, layer: usize);
        fn attention(
            qkv: &Self::Buffer, kv: &Self::KvCache, layer: usize, options: &AttentionOptions<Self::Vector>,
            out: &mut Self::Buffer
        );
        fn submit(hidden: &Self::Buffer, head: &Self::Matrix);
        fn read(buffer: &Self::Buffer) -> Result<Vec<f32>, DeviceError>;
        fn export_block(kv: &Self::KvCache, block: u32) -> Result<Vec<u8>, DeviceError>;
        fn import_block(kv: &mut Self::KvCache, block: u32, bytes: &[u8]) -> Result<(), DeviceError>;
    }
}
