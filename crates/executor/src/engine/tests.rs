//! A model whose layers differ in their heads, their rope and their window.

use std::num::NonZeroUsize;

use hilt_kernels::*;

use super::*;
use crate::{Event, FinishReason, Sampling};

fn start(device: impl Device, config: &EngineConfig) -> Result<Engine, StartError> {
    Engine::load_with(
        vec![device],
        None,
        &ModelSpec::with_mixed_layers(),
        &Checkpoint::random(1.0),
        config,
        |proposer| proposer,
    )
}

/// The logprobs of each request's prompt and output. The requests run together.
fn logprobs(engine: &Engine) -> Vec<f32> {
    let run = async {
        let mut generations = Vec::new();
        for seed in 0..3 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let prompt: Vec<u32> = (0..50).map(|_| rng.u32(..300)).collect();
            let sampling = Sampling { logit_bias: vec![(7, 100.0)], ..Sampling::default() };
            let scored = Request { logprobs: Some(0), prompt_logprobs: Some(0), ..Request::new(prompt) };
            generations.push(engine.generate(Request { max_tokens: 100, sampling, ..scored }).await.unwrap());
        }
        let mut scores = Vec::new();
        for mut generation in generations {
            while let Some(event) = generation.next().await {
                match event {
                    Event::PromptLogprobs(prompt) => scores.extend(prompt),
                    Event::Tokens(tokens) => scores.extend(tokens.into_iter().filter_map(|token| token.logprobs)),
                    Event::Finished(reason, _) => assert_eq!(reason, FinishReason::Length),
                    _ => {}
                }
            }
        }
        scores.into_iter().map(|score| score.logprob).collect()
    };
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(run)
}

#[test]
fn layers_with_their_own_heads_rope_and_window_match_the_reference_in_a_tight_pool() {
    let cpu = || Cpu::new(Isa::available()[0], NonZeroUsize::MIN).unwrap();
    let roomy = EngineConfig { kv_dtype: Dtype::F32, max_num_tokens: 200, ..EngineConfig::default() };
    let tight = EngineConfig { kv_max_tokens: Some(160), max_num_tokens: 17, ..roomy.clone() };

    let engine = start(cpu(), &tight).unwrap();
    let got = logprobs(&engine);
    assert!(engine.status().preemptions > 0);
    assert_eq!(got, logprobs(&start(cpu(), &roomy).unwrap()));
    let expected = logprobs(&start(Reference::default(), &roomy).unwrap());
    assert_eq!(got.len(), 3 * 149);
    for (got, expected) in got.iter().zip(expected) {
        assert!((got - expected).abs() < 0.001, "{got} for {expected}");
    }
}

/// A device with no optional operation, which must not be asked to do anything.
struct Basic;

macro_rules! never_called {
    ($(fn $name:ident($($parameters:tt)*) $(-> $output:ty)?;)*) => {
        $(fn $name($($parameters)*) $(-> $output)? { panic!("{} was called", stringify!($name)) })*
    };
}

impl Device for Basic {
    const KV_ORDER: &'static str = "basic";
    type Matrix = ();
    type Vector = ();
    type Experts = ();
    type Buffer = ();
    type KvCache = ();

    fn describe(&self) -> String {
        "basic".into()
    }

    never_called! {
        fn spare_memory(&self) -> Result<Option<usize>, DeviceError>;
        fn block_bytes(&self, _: KvLayout) -> usize;
        fn load_matrix(&mut self, _: &MatrixSource<'_>) -> Result<(), DeviceError>;
        fn load_vector(&mut self, _: &[f32]) -> Result<(), DeviceError>;
        fn group_experts(&mut self, _: Vec<Expert<()>>, _: Routing) -> Result<(), DeviceError>;
        fn alloc_buffer(&mut self, _: usize, _: usize) -> Result<(), DeviceError>;
        fn alloc_kv(&mut self, _: KvLayout) -> Result<(), DeviceError>;
        fn begin(&mut self, _: Batch);
        fn embed(&mut self, _: &(), _: &mut ());
        fn rope_angles(&mut self, _: &(), _: f32, _: &mut ());
        fn rms_norm(&mut self, _: &(), _: &(), _: f32, _: &mut ());
        fn linear(&mut self, _: &(), _: &(), _: Write, _: &mut ());
        fn mix_experts(&mut self, _: &(), _: &(), _: &(), _: &mut ());
        fn qk_norm(&mut self, _: &mut (), _: Heads, _: &[(); 2], _: f32);
        fn rope_and_store(&mut self, _: &mut (), _: &(), _: &mut (), _: usize);
        fn attention(&mut self, _: &(), _: &(), _: usize, _: &AttentionOptions<()>, _: &mut ());
        fn submit(&mut self, _: &(), _: &());
        fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError>;
        fn read(&mut self, _: &()) -> Result<Vec<f32>, DeviceError>;
        fn export_block(&mut self, _: &(), _: u32) -> Result<Vec<u8>, DeviceError>;
        fn import_block(&mut self, _: &mut (), _: u32, _: &[u8]) -> Result<(), DeviceError>;
    }
}

#[test]
fn a_model_that_needs_an_operation_which_its_device_lacks_is_refused_by_name_before_it_loads() {
    let Err(error) = start(Basic, &EngineConfig::default()) else { panic!("it started") };
    assert_eq!(
        error.to_string(),
        "this model needs `Device::alloc_kv_groups`, since its layers have attention heads of different shapes, and the \
         device `basic` lacks it"
    );
}
