//! Every guess of each kind of draft head, against the PyTorch reference in `testkit/models/draft_heads`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hilt_kernels::{Cpu, Device, DeviceError, Dtype, Isa, Picked, Reference};
use serde::Deserialize;

use super::{Computed, Draft, DraftInput, Guessing, HeadRunner, Load, Proposer};
use crate::model::{self, HeadStep};
use crate::{DraftHead, Engine, EngineConfig, Event, Executor, FinishReason, Metrics, Request, Sampling};

/// Each head's folder, and that of its model if it is an Eagle3 head.
const HEADS: [(&str, Option<&str>); 7] = [
    ("qwen3_5_text", None),
    ("qwen3_next", None),
    ("glm4_moe", None),
    ("deepseek_v3", None),
    ("eagle3_specforge", Some("llama")),
    ("eagle3_nvidia", Some("llama")),
    ("eagle3_speculators", Some("llama")),
];
const DRAFT_LEN: usize = 4;

#[derive(Deserialize)]
struct Expected {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    prompt: Vec<u32>,
    logit_bias: Vec<(u32, f32)>,
    output: Vec<u32>,
    /// The draft that follows each token of the output: each guess with its logprob.
    drafts: Vec<Vec<(u32, f32)>>,
}

/// A draft that was made.
struct Record {
    id: u64,
    tokens: Vec<u32>,
    draft: Draft,
    /// The results of the head's steps for it. The first has every sequence's first guess, and so on.
    steps: Vec<Vec<Option<Picked>>>,
}

/// Notes all that a proposer guesses.
struct Recorder {
    proposer: Box<dyn Proposer>,
    records: Arc<Mutex<Vec<Record>>>,
    /// Those whose last guess may not have been read.
    latest: Vec<Record>,
}

/// Notes the results of each step.
struct RecordingRunner<'a> {
    runner: &'a mut dyn HeadRunner,
    steps: Vec<Vec<Option<Picked>>>,
}

impl HeadRunner for RecordingRunner<'_> {
    fn submit_head(&mut self, step: HeadStep) {
        self.runner.submit_head(step);
    }

    fn wait_for_head(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
        Ok(self.steps.push_mut(self.runner.wait_for_head()?).clone())
    }
}

impl Proposer for Recorder {
    fn propose(
        &mut self,
        sequences: &[DraftInput<'_>],
        load: Load,
        runner: &mut dyn HeadRunner,
    ) -> Result<Vec<Draft>, DeviceError> {
        let mut runner = RecordingRunner { runner, steps: Vec::new() };
        let drafts = self.proposer.propose(sequences, load, &mut runner)?;
        for (input, draft) in sequences.iter().zip(drafts.clone()).filter(|(_, draft)| !draft.is_empty()) {
            self.latest.push(Record {
                id: input.id,
                tokens: input.tokens.to_vec(),
                draft,
                steps: runner.steps.clone(),
            });
        }
        Ok(drafts)
    }

    fn read_pending_guesses(&mut self, runner: &mut dyn HeadRunner) -> Result<Vec<Option<Picked>>, DeviceError> {
        let picks = self.proposer.read_pending_guesses(runner)?;
        for mut record in self.latest.drain(..) {
            record.draft.resolve(&picks);
            record.steps.push(picks.clone());
            self.records.lock().unwrap().push(record);
        }
        Ok(picks)
    }

    fn expected_gain(&self, input: &DraftInput<'_>, sequences: usize, load: Load) -> f64 {
        // Where steps may overlap, this makes half of them run ahead. Later drafts then depend on what the head wrote meanwhile.
        let is_pausing = input.tokens.len() % 16 < 8;
        if is_pausing { 0.0 } else { self.proposer.expected_gain(input, sequences, load) }
    }

    fn guessing(&self) -> Guessing {
        self.proposer.guessing()
    }

    fn lookahead(&self) -> usize {
        self.proposer.lookahead()
    }

    fn observe(&mut self, computed: &[Computed<'_>], runner: &mut dyn HeadRunner) {
        self.proposer.observe(computed, runner);
    }
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../testkit/models/draft_heads").join(name)
}

fn cpu() -> Cpu {
    Cpu::new(Isa::available()[0], NonZeroUsize::MIN).unwrap()
}

fn roomy() -> EngineConfig {
    EngineConfig { kv_dtype: Dtype::F32, step_time: None, streaming_step_time: None, ..EngineConfig::default() }
}

/// An engine whose drafts are as long as they can be, and the cases that the reference has for it.
struct Bench {
    name: &'static str,
    engine: Engine,
    cases: Vec<Case>,
    records: Arc<Mutex<Vec<Record>>>,
    /// The index of the case that each request so far was of.
    sent: Vec<usize>,
}

impl Bench {
    fn start(device: impl Device, (name, target): (&'static str, Option<&str>), config: EngineConfig) -> Self {
        let head =
            if target.is_some() { DraftHead::eagle3(fixture(name), DRAFT_LEN) } else { DraftHead::mtp(DRAFT_LEN) };
        let config = EngineConfig { draft_head: Some(DraftHead { adapts_length: false, ..head }), ..config };
        let (model, checkpoint) = model::open(&fixture(target.unwrap_or(name))).unwrap();
        let records = Arc::new(Mutex::new(Vec::new()));
        let record = |proposer| Box::new(Recorder { proposer, records: records.clone(), latest: Vec::new() }) as _;
        let engine = Engine::load_with(vec![device], None, &model, &checkpoint, &config, record).unwrap();
        let Expected { cases } = model::read_json(&fixture(name).join("expected.json")).unwrap();
        Self { name, engine, cases, records, sent: Vec::new() }
    }

    /// Runs these cases together, and checks their output and every draft. Also gives the number of drafts of full length.
    fn run(&mut self, cases: &[usize]) -> (Vec<Metrics>, usize) {
        self.sent.extend(cases);
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let metrics = runtime.block_on(self.generate(cases));
        let records = std::mem::take(&mut *self.records.lock().unwrap());
        for Record { id, tokens, draft, steps } in &records {
            let case = &self.cases[self.sent[*id as usize - 1]];
            let expected = &case.drafts[tokens.len() - case.prompt.len() - 1];
            for ((&guess, picks), &(token, logprob)) in draft.tokens.iter().zip(steps).zip(expected) {
                let is_close = |pick: &Picked| pick.token == token && (pick.logprob.unwrap() - logprob).abs() < 0.002;
                let is_right = guess == token && picks.iter().flatten().any(is_close);
                assert!(is_right, "{} at {}: {draft:?} from {picks:?} for {expected:?}", self.name, tokens.len());
            }
        }
        (metrics, records.iter().filter(|record| record.draft.len() == DRAFT_LEN).count())
    }

    async fn generate(&self, cases: &[usize]) -> Vec<Metrics> {
        let mut generations = Vec::new();
        for case in cases.iter().map(|&index| &self.cases[index]) {
            let sampling = Sampling { temperature: 0.0, logit_bias: case.logit_bias.clone(), ..Sampling::default() };
            let request = Request { max_tokens: case.output.len(), sampling, ..Request::new(&case.prompt[..]) };
            generations.push((case, self.engine.generate(request).await.unwrap()));
        }
        let mut all_metrics = Vec::new();
        for (case, mut generation) in generations {
            let mut output = Vec::new();
            while let Some(event) = generation.next().await {
                match event {
                    Event::Tokens(tokens) => output.extend(tokens.iter().map(|token| token.id)),
                    Event::Finished(reason, metrics) => {
                        assert_eq!(reason, FinishReason::Length, "{}", self.name);
                        all_metrics.push(metrics);
                    }
                    _ => {}
                }
            }
            assert_eq!(output, case.output, "{}", self.name);
        }
        all_metrics
    }
}

#[test]
fn guesses_match_the_reference_after_right_and_wrong_drafts_and_after_a_prefix_hit() {
    for head in HEADS {
        for mut bench in [Bench::start(cpu(), head, roomy()), Bench::start(Reference::default(), head, roomy())] {
            let (metrics, full_drafts) = bench.run(&[0]);
            // Every step but those at the end of the reply has a full draft, even where that reaches into a new block.
            let steps = bench.cases[0].output.len() - metrics[0].drafts.totals().1;
            assert!(full_drafts >= steps - 1 - DRAFT_LEN, "{}: {full_drafts} in {steps} steps", head.0);

            let (metrics, full_drafts) = bench.run(&[1]);
            let (drafted, accepted) = metrics[0].drafts.totals();
            assert!(full_drafts > 0 && (1..drafted).contains(&accepted), "{}: {accepted} of {drafted}", head.0);
            assert_eq!(metrics[0].cached_tokens, 64);
        }
    }
}

#[test]
fn guesses_match_the_reference_in_batches_with_chunks_and_preemptions() {
    for head in HEADS {
        let settings =
            [(true, 160, 23, false), (false, 200, 200, false), (true, 160, 23, true), (false, 200, 200, true)];
        for (enable_block_reuse, kv_max_tokens, max_num_tokens, overlap) in settings {
            let kv_max_tokens = Some(kv_max_tokens);
            let config = EngineConfig { enable_block_reuse, kv_max_tokens, max_num_tokens, overlap, ..roomy() };
            let mut bench = Bench::start(cpu(), head, config);
            let (_, full_drafts) = bench.run(&[0, 1, 0, 1, 1, 0]);
            let preemptions = bench.engine.status().preemptions;
            // The recorder withholds half the drafts under overlap.
            let least = if overlap { 15 } else { 30 };
            assert!(
                full_drafts > least && preemptions > 0,
                "{}: {full_drafts} drafts, {preemptions} preemptions",
                head.0
            );
        }
    }
}

#[test]
fn guesses_match_the_reference_after_steps_that_overlapped() {
    for head in HEADS {
        let mut full_drafts = Vec::new();
        for overlap in [false, true] {
            let config = EngineConfig { overlap, enable_block_reuse: false, max_num_tokens: 40, ..roomy() };
            full_drafts.push(Bench::start(cpu(), head, config).run(&[0, 0, 0]).1);
        }
        assert!((1..full_drafts[0]).contains(&full_drafts[1]), "{}: {full_drafts:?}", head.0);
    }
}
