//! Counts the tasks of one sequence's decoding step on 64 threads, with the shapes of real models.
//!
//! A job takes as long as the numbers that it reads, divided among the threads that get a task. A job with fewer tasks than
//! threads counts as serial, and must be a small one. Planning a job is not counted. `--nocapture` prints the counts.

use super::*;
use crate::{
    AttentionOptions, Device, Draw, Dtype, Expert, Format, Gate, Heads, Input, KvGroups, KvLayout, MatrixSource, Pick,
    Quantization, Routing, Select, Sequence,
};

const THREADS: usize = 64;
const CONTEXT: usize = 1000;
/// The most numbers that a job may read without having a task for every thread. A router is just below it.
const SMALL_JOB: usize = 100_000;
const BF16: Format = Format::Float(Dtype::Bf16);

#[derive(Clone, Copy)]
struct Model {
    layers: usize,
    hidden: usize,
    intermediate: usize,
    vocab: usize,
    heads: Heads,
    /// The attention window of every other layer.
    window: Option<usize>,
    /// How many experts there are, and how many a token uses.
    experts: Option<(usize, usize)>,
}

struct Census {
    cpu: Cpu,
    serial: f64,
    parallel: f64,
}

impl Census {
    fn matrix(&mut self, format: Format, [rows, inputs]: [usize; 2], gate: Option<Gate>) -> Linear {
        let read = |_, _: &mut [u8]| Ok(());
        let source =
            MatrixSource { format, rows, inputs, read: &read, bias: None, gate, quantization: Quantization::None };
        self.cpu.load_matrix(&source).unwrap()
    }

    fn row(&mut self, width: usize) -> Buffer {
        self.cpu.alloc_buffer(1, width).unwrap()
    }

    /// Runs an operation that a step has `times` times, whose jobs read these `numbers`.
    fn count(&mut self, name: &str, times: usize, numbers: &[usize], operation: impl FnOnce(&mut Cpu)) {
        self.cpu.workspace.pool.tasks_of_jobs.take();
        operation(&mut self.cpu);
        let tasks = self.cpu.workspace.pool.tasks_of_jobs.take();
        println!("{name:20} tasks {tasks:?}, numbers {numbers:?}");
        assert!(tasks.len() <= numbers.len(), "{name} has a job whose numbers are not given");
        for (&tasks, &numbers) in tasks.iter().zip(numbers) {
            assert!(tasks >= THREADS || numbers <= SMALL_JOB, "{name} has {tasks} tasks for {numbers} numbers");
            let time = (times * numbers) as f64 / tasks.min(THREADS) as f64;
            *(if tasks < THREADS { &mut self.serial } else { &mut self.parallel }) += time;
        }
    }

    fn linear(&mut self, name: &str, times: usize, [rows, inputs]: [usize; 2], gate: Option<Gate>) {
        let matrix = self.matrix(BF16, [rows, inputs], gate);
        let (x, mut y) = (self.row(inputs), self.row(matrix.outputs()));
        // Only a narrow layer has the third job, which adds up its slices.
        let numbers = [inputs, rows * inputs, rows * inputs / 32];
        self.count(name, times, &numbers, |cpu| cpu.linear(&x, &matrix, Write::Replace, &mut y));
    }

    fn attention(&mut self, Model { layers, heads, window, .. }: Model) {
        let layout = KvLayout { layers: 1, heads, blocks: 32, tokens_per_block: 32, dtype: Dtype::F16 };
        let groups = KvGroups::new(vec![layout]).unwrap().with_integers(self.cpu.isa().fastest_kv());
        let mut kv = self.cpu.alloc_kv_groups(&groups).unwrap();
        let (mut qkv, mut angles) = (self.row(heads.qkv_width()), self.row(heads.dim));
        let mut out = self.row(heads.query * heads.dim);
        self.count("rope_angles", 1, &[heads.dim], |cpu| cpu.rope_angles(&vec![1.0; heads.dim / 2], 1.0, &mut angles));
        self.count("rope_and_store", layers, &[heads.qkv_width()], |cpu| {
            cpu.rope_and_store(&mut qkv, &angles, &mut kv, 0)
        });
        for window in [None, window] {
            let positions = window.unwrap_or(CONTEXT);
            let numbers = [2 * positions * heads.kv * heads.dim, (positions / 256 + 2) * heads.query * heads.dim];
            let options = AttentionOptions { window, sinks: None };
            self.count("attention", layers / 2, &numbers, |cpu| cpu.attention(&qkv, &kv, 0, &options, &mut out));
        }
    }

    fn experts(&mut self, Model { layers, hidden, intermediate, .. }: Model, top_k: usize) {
        let expert = |_| Expert {
            gate_up: self.matrix(Format::Mxfp4, [2 * intermediate, hidden], Some(Gate::SwiGlu)),
            down: self.matrix(Format::Mxfp4, [hidden, intermediate], None),
        };
        let experts = (0..top_k).map(expert).collect();
        let experts = self.cpu.group_experts(experts, Routing { top_k, normalize: true }).unwrap();
        let (x, scores, mut y) = (self.row(hidden), self.row(top_k), self.row(hidden));
        let weights = hidden * intermediate;
        let numbers = [8, hidden, 2 * weights, intermediate, weights, hidden].map(|numbers| top_k * numbers);
        self.count("mix_experts", layers, &numbers, |cpu| cpu.mix_experts(&x, &scores, &experts, &mut y));
    }
}

/// Asserts that every large job has a task for each thread, and gives the step's serial share.
fn serial_share(model: Model) -> f64 {
    let Model { layers, hidden, intermediate, vocab, heads, .. } = model;
    let cpu = Cpu::new(Isa::all()[0], THREADS.try_into().unwrap()).unwrap();
    let census = &mut Census { cpu, serial: 0.0, parallel: 0.0 };
    census.cpu.begin(Batch {
        tokens: vec![Input::Token(0)],
        sequences: vec![Sequence { start: CONTEXT - 1, len: 1, blocks: (0..32).collect() }],
        picks: vec![Pick { row: 0, select: Select::Draw(Draw { temperature: 1.0, ..Draw::GREEDY }), logprobs: None }],
    });
    let head = census.matrix(BF16, [vocab, hidden], None);
    let (mut x, mut normed) = (census.row(hidden), census.row(hidden));
    census.count("embed", 1, &[hidden], |cpu| cpu.embed(&head, &mut x));
    let weight = vec![1.0; hidden];
    census.count("rms_norm", 2 * layers + 1, &[2 * hidden], |cpu| cpu.rms_norm(&x, &weight, 1e-5, &mut normed));

    census.attention(model);
    census.linear("qkv_proj", layers, [heads.qkv_width(), hidden], None);
    census.linear("o_proj", layers, [hidden, heads.query * heads.dim], None);
    if let Some((count, top_k)) = model.experts {
        census.linear("router", layers, [count, hidden], None);
        census.experts(model, top_k);
    } else {
        census.linear("gate_up_proj", layers, [2 * intermediate, hidden], Some(Gate::SwiGlu));
        census.linear("down_proj", layers, [hidden, intermediate], None);
    }
    census.count("submit", 1, &[hidden, vocab * hidden, vocab, vocab], |cpu| cpu.submit(&x, &head));

    let share = census.serial / (census.serial + census.parallel);
    println!("serial: {:.2}%", 100.0 * share);
    share
}

#[test]
fn llama_8b() {
    let heads = Heads { query: 32, kv: 8, dim: 128 };
    let model =
        Model { layers: 32, hidden: 4096, intermediate: 14_336, vocab: 128_256, heads, window: None, experts: None };
    assert!(serial_share(model) < 0.02);
}

#[test]
fn gpt_oss_20b() {
    let heads = Heads { query: 64, kv: 8, dim: 64 };
    let (window, experts) = (Some(128), Some((32, 4)));
    let model = Model { layers: 24, hidden: 2880, intermediate: 2880, vocab: 201_088, heads, window, experts };
    assert!(serial_share(model) < 0.02);
}
