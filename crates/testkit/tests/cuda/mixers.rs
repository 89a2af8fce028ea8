//! The kernels that hybrid and latent-attention families need, against the reference.

use fastrand::Rng;
use hilt_executor::kernels::check::{self, LatentShape};
use hilt_executor::kernels::*;

use super::gpu;

const VOCAB: usize = 50;
const BLOCK: usize = KvLayout::TOKEN_GRANULE;
/// A few roundings to bf16, as in `check::optional`.
const TOLERANCE: f32 = 3e-2;

#[test]
fn recurrent_layers_match_the_reference() {
    let ragged = [(1, 1, 1, 1, 3), (2, 6, 17, 40, 41), (3, 3, 130, 7, 9), (1, 3, 256, 64, 21)];
    // These are the heads of DeltaNet and of two kinds of Mamba-2.
    let real = [(2, 4, 128, 128, 35), (2, 16, 128, 64, 9), (1, 3, 128, 80, 17)];
    for (index, (key, value, key_dim, value_dim, prompt)) in ragged.into_iter().chain(real).enumerate() {
        let heads = RecurrentHeads { key, value, key_dim, value_dim, is_tiled: index % 2 == 1 };
        let findings = check::recurrent(&mut gpu(), Dtype::Bf16, heads, prompt).unwrap();
        println!("{heads:?}: {findings:?}");
        assert_eq!(findings.len(), 4);
        for finding in findings {
            finding.check().unwrap_or_else(|error| panic!("{heads:?}: {error}"));
        }
    }
}

#[test]
fn latent_attention_matches_the_reference() {
    // With one head, the prompt is split too, and some of its rows see nothing of a split.
    let ragged = [(1, 2, 2, 3), (1, 262, 34, 100), (3, 40, 6, 300), (70, 18, 10, 5), (1, 16, 2, 900)];
    let real = [(20, 512, 64, 67), (64, 512, 64, 5), (128, 512, 64, 3)];
    for (heads, latent, rope, prompt) in ragged.into_iter().chain(real) {
        let shape = LatentShape { heads, latent, rope, prompt };
        let [finding] = &check::latent(&mut gpu(), Dtype::Bf16, shape).unwrap()[..] else {
            panic!("it has the operation")
        };
        println!("{shape:?}: {finding:?}");
        finding.check().unwrap_or_else(|error| panic!("{shape:?}: {error}"));
    }
}

#[test]
fn a_block_of_latents_holds_only_the_latent_and_the_rope_key() {
    let heads = Heads { query: 128, kv: 1, dim: 576 };
    let layout = KvLayout { layers: 3, heads, blocks: 2, tokens_per_block: BLOCK, dtype: Dtype::Bf16 };
    let groups = KvGroups::new(vec![layout]).unwrap().with_latent(Some(512)).unwrap();
    let mut gpu = gpu();
    let kv = gpu.alloc_kv_groups(&groups).unwrap();
    assert_eq!(gpu.group_block_bytes(&groups), 3 * BLOCK * 576 * 2);
    assert_eq!(gpu.export_group_block(&kv, 0, 1).unwrap().len(), gpu.group_block_bytes(&groups));
}

#[test]
fn matrices_by_head_and_with_odd_counts_of_outputs_match_the_reference() {
    /// `heads` is unset for an ordinary linear layer.
    fn multiply<D: Device>(device: &mut D, heads: Option<usize>, [rows, inputs, outputs]: [usize; 3]) -> Vec<f32> {
        let rng = &mut Rng::with_seed(1);
        let count = heads.unwrap_or(1);
        let table = matrix(device, rng, [VOCAB, count * inputs], 1.0, None);
        let weights = matrix(device, rng, [count * outputs, inputs], 2.0 / (inputs as f32).sqrt(), heads);
        let mut x = device.alloc_buffer(rows, count * inputs).unwrap();
        let mut out = device.alloc_buffer(rows, count * outputs).unwrap();
        begin_one_sequence(device, rows);
        device.embed(&table, &mut x);
        match heads {
            Some(_) => device.linear_by_head(&x, &weights, &mut out),
            None => device.linear(&x, &weights, Write::Replace, &mut out),
        }
        device.read(&out).unwrap()
    }
    for (heads, shape) in [
        (Some(3), [70, 128, 512]),
        (Some(2), [17, 512, 128]),
        (Some(5), [65, 201, 67]),
        (Some(2), [1, 1, 1]),
        (None, [70, 300, 1]),
        (None, [3, 300, 1]),
        (None, [3, 64, 772]),
    ] {
        let error = deviation(&multiply(&mut gpu(), heads, shape), &multiply(&mut Reference::default(), heads, shape));
        assert!(error < 1e-2, "{heads:?} heads of {shape:?}: {error}");
    }
}

#[test]
fn experts_with_relu_squared_match_the_reference_whether_quantized_or_not() {
    fn mix<D: Device>(device: &mut D, quantization: Quantization, rows: usize) -> Vec<f32> {
        const HIDDEN: usize = 64;
        const INNER: usize = 96;
        const EXPERTS: usize = 2;
        let rng = &mut Rng::with_seed(3);
        let mut load = |shape| quantized_matrix(device, rng, shape, 0.2, (None, quantization));
        let experts = (0..EXPERTS).map(|_| Expert { gate_up: load([INNER, HIDDEN]), down: load([HIDDEN, INNER]) });
        let experts = experts.collect();
        let mut experts = device.group_experts(experts, Routing { top_k: EXPERTS, normalize: true }).unwrap();
        device.set_relu_squared(&mut experts).unwrap();
        let table = matrix(device, rng, [VOCAB, HIDDEN], 1.5, None);
        let [mut x, scores, mut out] = [HIDDEN, EXPERTS, HIDDEN].map(|width| device.alloc_buffer(rows, width).unwrap());
        begin_one_sequence(device, rows);
        device.embed(&table, &mut x);
        device.mix_experts(&x, &scores, &experts, &mut out);
        device.read(&out).unwrap()
    }
    for quantization in [Quantization::None, Quantization::Int8, Quantization::Int4] {
        // These reach the kernels for few rows and for many.
        for rows in [3, 70] {
            let expected = mix(&mut Reference::with_float_inputs(), quantization, rows);
            let error = deviation(&mix(&mut gpu(), quantization, rows), &expected);
            assert!(error < TOLERANCE, "{quantization:?}, {rows} rows: {error}");
        }
    }
}

#[test]
fn convolutions_of_every_length_can_save_after_every_row_and_over_the_slot_that_they_read() {
    fn convolve<D: Device>(device: &mut D, taps: usize, is_gated: bool) -> Vec<f32> {
        let mut model = Hybrid::new(device, taps, is_gated);
        let every_row: Vec<_> = (1..=MOST_ROWS).map(|rows| (rows, rows as u32 - 1)).collect();
        let steps = [
            vec![(0, 0, update(None, &every_row))],
            vec![(0, 1, update(Some(0), &[(2, 0), (20, 1), (35, 0)])), (1, 0, update(Some(17), &[(3, 2)]))],
            vec![(0, 36, update(Some(0), &[(8, 0)])), (1, 3, update(Some(2), &[(8, 2)]))],
            vec![(0, 21, update(Some(1), &[(8, 1)])), (1, 0, update(Some(MOST_ROWS as u32 - 1), &[(8, 3)]))],
        ];
        let mut outputs = Vec::new();
        for step in steps {
            model.begin(&step);
            model.run_recurrent_layer();
            outputs.extend(model.device.read(&model.convolved).unwrap());
            outputs.extend(model.device.read(&model.hidden).unwrap());
        }
        outputs
    }
    for taps in 1..=MAX_CONVOLUTION_TAPS {
        for is_gated in [false, true] {
            let error =
                deviation(&convolve(&mut gpu(), taps, is_gated), &convolve(&mut Reference::default(), taps, is_gated));
            assert!(error < TOLERANCE, "{taps} taps, gated: {is_gated}: {error}");
        }
    }
}

#[test]
fn one_graph_serves_a_bucket_whatever_its_slots_and_transfers_keep_their_place_among_steps_in_flight() {
    /// Gives the logprobs of every step, and all the slots at the end.
    fn decode<D: Device>(device: &mut D) -> (Vec<f32>, Vec<Vec<u8>>) {
        let mut model = Hybrid::new(device, 4, false);
        let one_row = |sequence, position, from, to| (sequence, position, update(from, &[(1, to)]));
        // The first sequence grows long enough to be split. The later steps have 3, 4 and 3 rows, which is one bucket.
        let steps = [
            vec![(0, 0, update(None, &[(40, 1)]))],
            vec![(0, 40, update(Some(1), &[(30, 1)])), (1, 0, update(None, &[(5, 2)]))],
            vec![one_row(0, 70, Some(1), 1), one_row(1, 5, Some(2), 3), one_row(2, 0, None, 4)],
            vec![
                one_row(2, 1, Some(4), 4),
                one_row(3, 0, None, 2),
                one_row(0, 71, Some(1), 5),
                one_row(1, 6, Some(3), 3),
            ],
            vec![one_row(3, 1, Some(2), 2), one_row(0, 72, Some(6), 1), one_row(2, 2, Some(4), 4)],
        ];
        // A row that only fills the bucket has a task of zeros, so it would spoil slot 0 if it ran.
        let untouched = Dtype::F32.encode(&vec![0.5; model.layout.len]);
        model.device.import_state(&mut model.kv, 0, &untouched).unwrap();

        let mut picked = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            if index == 4 {
                // The step in flight reads slot 1 and writes slot 5.
                model.device.import_state(&mut model.kv, 1, &untouched).unwrap();
                let moved = model.device.export_state(&model.kv, 5).unwrap();
                model.device.import_state(&mut model.kv, 6, &moved).unwrap();
            }
            model.begin(step);
            model.run_recurrent_layer();
            model.run_latent_attention();
            model.device.submit(&model.hidden, &model.head);
            if index > 0 {
                picked.extend(model.device.wait().unwrap());
            }
        }
        picked.extend(model.device.wait().unwrap());
        let slots: Vec<_> = (0..7).map(|slot| model.device.export_state(&model.kv, slot).unwrap()).collect();
        assert!(slots[0] == untouched);
        (picked.into_iter().map(|picked| picked.unwrap().logprob.unwrap()).collect(), slots)
    }

    let without_graphs = decode(&mut gpu().with_max_graph_batch(0));
    let mut gpu = gpu();
    let with_graphs = decode(&mut gpu);
    let counters = hilt_cuda_sim::counters().unwrap();
    assert_eq!((counters.graph_captures, counters.graph_launches), (1, 3));
    let error = deviation(&with_graphs.0, &decode(&mut Reference::default()).0);
    assert!(error < TOLERANCE, "{error}");
    assert!(with_graphs == without_graphs);
}

/// The most rows in a step of a [`Hybrid`]. It has as many slots, so that each row can have a save.
const MOST_ROWS: usize = 40;
const SEQUENCES: usize = 4;
const BLOCKS_PER_SEQUENCE: usize = 3;
const RECURRENT: RecurrentHeads = RecurrentHeads { key: 1, value: 2, key_dim: 8, value_dim: 12, is_tiled: false };
const LATENT: usize = 16;
const ROPE: usize = 4;
const ATTENTION: Heads = Heads { query: 2, kv: 1, dim: LATENT + ROPE };

/// A recurrent layer, then latent attention whose output is added to that layer's, with the same weights on any device.
struct Hybrid<'a, D: Device> {
    device: &'a mut D,
    kv: D::KvCache,
    layout: StateLayout,
    convolution: Convolution<D::Vector>,
    recurrence: Recurrence<D::Vector>,
    norm: GatedNorm<D::Vector>,
    /// Each is looked up in its table: the recurrent layer's inputs, the keys, the angles, and the queries for the rope key.
    inputs: [(D::Matrix, D::Buffer); 4],
    to_latent_queries: D::Matrix,
    to_hidden: D::Matrix,
    head: D::Matrix,
    convolved: D::Buffer,
    hidden: D::Buffer,
    latent_queries: D::Buffer,
    attended: D::Buffer,
}

impl<'a, D: Device> Hybrid<'a, D> {
    fn new(device: &'a mut D, taps: usize, is_gated: bool) -> Self {
        let rng = &mut Rng::with_seed(2);
        let channels = RECURRENT.qkv_width();
        let hidden = RECURRENT.value_width();
        let latents = ATTENTION.query * LATENT;
        let mut vector = |len, limit| device.load_vector(&random(rng, len, limit)).unwrap();
        let gated = ConvolutionKind::Gated { input_gate: channels, output_gate: 2 * channels };
        let convolution = Convolution {
            weight: vector(taps * channels, 0.7),
            bias: vector(channels, 0.5),
            channels,
            taps,
            first_column: 0,
            kind: if is_gated { gated } else { ConvolutionKind::Silu },
            state_offset: RECURRENT.state_len(),
        };
        let width = RECURRENT.value_dim;
        let norm =
            GatedNorm { weight: vector(hidden, 1.0), width, eps: 0.01, first_gate: channels, gates_first: false };
        let recurrence = Recurrence {
            heads: RECURRENT,
            rule: UpdateRule::Delta { beta_column: channels },
            time_step_bias: vector(RECURRENT.value, 1.0),
            decay_rate: device.load_vector(&[0.02, 0.3]).unwrap(),
            time_step_column: 2 * channels,
            state_offset: 0,
        };

        let context = BLOCKS_PER_SEQUENCE * BLOCK;
        let limits =
            StepLimits { rows: MOST_ROWS, sequences: SEQUENCES, context, heads: ATTENTION, hidden, vocab: VOCAB };
        device.reserve(limits).unwrap();
        let blocks = SEQUENCES * BLOCKS_PER_SEQUENCE;
        let pool = KvLayout { layers: 1, heads: ATTENTION, blocks, tokens_per_block: BLOCK, dtype: Dtype::Bf16 };
        let groups = KvGroups::new(vec![pool]).unwrap().with_latent(Some(LATENT)).unwrap();
        let mut kv = device.alloc_kv_groups(&groups).unwrap();
        let layout =
            StateLayout { slots: MOST_ROWS, len: RECURRENT.state_len() + convolution_state_len(channels, taps) };
        device.alloc_states(&mut kv, layout).unwrap();

        // The angles turn only half of the rope key.
        let inputs = [3 * channels, ATTENTION.dim, ROPE / 2, ATTENTION.query * ROPE].map(|width| {
            (matrix(device, rng, [VOCAB, width], 1.5, None), device.alloc_buffer(MOST_ROWS, width).unwrap())
        });
        let [convolved, hidden_rows, latent_queries, attended] =
            [channels, hidden, latents, latents].map(|width| device.alloc_buffer(MOST_ROWS, width).unwrap());
        Self {
            to_latent_queries: matrix(device, rng, [latents, RECURRENT.value_dim], 0.5, Some(ATTENTION.query)),
            to_hidden: matrix(device, rng, [hidden, latents], 0.5, None),
            head: matrix(device, rng, [VOCAB, hidden], 1.0, None),
            device,
            kv,
            layout,
            convolution,
            recurrence,
            norm,
            inputs,
            convolved,
            hidden: hidden_rows,
            latent_queries,
            attended,
        }
    }

    /// Each entry is a sequence's number, its first position, and its update.
    fn begin(&mut self, step: &[(usize, usize, StateUpdate)]) {
        let rows = |update: &StateUpdate| update.saves.last().unwrap().rows;
        let sequences: Vec<_> = step.iter().map(|(number, start, update)| (*number, *start, rows(update))).collect();
        self.device.begin(batch(&sequences));
        let updates: Vec<_> = step.iter().map(|(_, _, update)| update.clone()).collect();
        self.device.begin_states(&self.kv, &updates);
        for (table, buffer) in &mut self.inputs {
            self.device.embed(table, buffer);
        }
    }

    fn run_recurrent_layer(&mut self) {
        let x = &self.inputs[0].1;
        self.device.convolve(x, &self.convolution, &mut self.kv, &mut self.convolved);
        self.device.recur(&self.convolved, x, &self.recurrence, &mut self.kv, &mut self.hidden);
        self.device.gated_norm(&mut self.hidden, x, &self.norm);
    }

    fn run_latent_attention(&mut self) {
        let [_, (_, keys), (_, angles), (_, rope_queries)] = &self.inputs;
        self.device.linear_by_head(&self.hidden, &self.to_latent_queries, &mut self.latent_queries);
        self.device.store_latent(keys, angles, &mut self.kv, 0);
        self.device.latent_attention([&self.latent_queries, rope_queries], &self.kv, 0, 0.5, &mut self.attended);
        self.device.linear(&self.attended, &self.to_hidden, Write::Add, &mut self.hidden);
    }
}

/// Each save is a count of rows and a slot.
fn update(from: Option<u32>, saves: &[(usize, u32)]) -> StateUpdate {
    StateUpdate { from, saves: saves.iter().map(|&(rows, slot)| StateSave { rows, slot }).collect() }
}

/// Each sequence is its number, its first position and its rows. Every row scores its own token.
fn batch(sequences: &[(usize, usize, usize)]) -> Batch {
    let mut batch = Batch::default();
    for &(number, start, len) in sequences {
        for position in start..start + len {
            let token = ((11 * number + 7 * position) % VOCAB) as u32;
            batch.picks.push(Pick { row: batch.tokens.len(), select: Select::Given(token), logprobs: Some(0) });
            batch.tokens.push(Input::Token(token));
        }
        let blocks = (0..BLOCKS_PER_SEQUENCE).map(|index| (index * SEQUENCES + number) as u32).collect();
        batch.sequences.push(Sequence { start, len, blocks });
    }
    batch
}

/// Begins a step that will use no pool.
fn begin_one_sequence<D: Device>(device: &mut D, rows: usize) {
    device.reserve(StepLimits { rows, sequences: 1, context: rows, heads: ATTENTION, hidden: 1, vocab: 1 }).unwrap();
    device.begin(batch(&[(0, 0, rows)]));
}

fn random(rng: &mut Rng, len: usize, limit: f32) -> Vec<f32> {
    (0..len).map(|_| (2.0 * rng.f32() - 1.0) * limit).collect()
}

/// Random weights in bf16, which every device has exactly. With `heads`, they are for `linear_by_head`.
fn matrix<D: Device>(device: &mut D, rng: &mut Rng, shape: [usize; 2], limit: f32, heads: Option<usize>) -> D::Matrix {
    quantized_matrix(device, rng, shape, limit, (heads, Quantization::None))
}

fn quantized_matrix<D: Device>(
    device: &mut D,
    rng: &mut Rng,
    [rows, inputs]: [usize; 2],
    limit: f32,
    (heads, quantization): (Option<usize>, Quantization),
) -> D::Matrix {
    let format = Format::Float(Dtype::Bf16);
    let bytes = Dtype::Bf16.encode(&random(rng, rows * inputs, limit));
    let read = |first: usize, out: &mut [u8]| {
        out.copy_from_slice(&bytes[first * format.row_bytes(inputs)..][..out.len()]);
        Ok(())
    };
    let source = MatrixSource { format, rows, inputs, read: &read, bias: None, gate: None, quantization };
    match heads {
        Some(heads) => device.load_head_matrix(&source, heads).unwrap(),
        None => device.load_matrix(&source).unwrap(),
    }
}

/// The largest difference: absolute for small values, and relative for large ones.
fn deviation(got: &[f32], expected: &[f32]) -> f32 {
    assert!(got.len() == expected.len() && got.iter().all(|value| value.is_finite()));
    got.iter().zip(expected).map(|(got, expected)| (got - expected).abs() / (1.0 + expected.abs())).fold(0.0, f32::max)
}
