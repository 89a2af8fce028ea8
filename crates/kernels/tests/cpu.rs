//! The CPU device against the reference and against itself, on every instruction set that the processor has.

use fastrand::Rng;
use hilt_kernels::check::{self, Trial};
use hilt_kernels::*;

/// All, or under a slow emulator only the one that `HILT_TEST_KERNELS` names.
fn isas() -> Vec<Isa> {
    let (mut isas, only) = (Isa::all(), std::env::var("HILT_TEST_KERNELS").ok());
    isas.push(Isa::simulated_amx());
    isas.retain(|isa| only.as_ref().is_none_or(|name| name == isa.name()));
    assert!(!isas.is_empty(), "this processor cannot run {only:?}");
    isas
}

fn cpu(isa: Isa, threads: usize) -> Cpu {
    Cpu::new(isa, threads.try_into().unwrap()).unwrap()
}

fn random_trial(rng: &mut Rng) -> Trial {
    let kv = if rng.bool() { Dtype::F16 } else { Dtype::F32 };
    Trial::random(rng.u64(..), kv)
}

#[test]
fn draws_and_scores_agree_with_the_reference() {
    let mut rng = Rng::with_seed(3);
    for vocab in [1, 2, 7, 31, 32, 33, 64, 100, 150, 200, 255, 300, 2500] {
        for isa in isas() {
            let findings = check::draws(&mut cpu(isa, 2), rng.u64(..), vocab).unwrap();
            findings.iter().try_for_each(check::Finding::check).unwrap();
        }
    }
}

#[test]
fn ragged_shapes_match_the_reference() {
    let mut rng = Rng::with_seed(11);
    for _ in 0..30 {
        let trial = random_trial(&mut rng);
        // Nothing is drawn for each instruction set, so that every processor gets the same trials.
        let threads = rng.usize(1..4);
        for isa in isas() {
            let outcome = trial.check(&mut cpu(isa, threads));
            outcome.unwrap_or_else(|error| panic!("{}: {error} in {trial:?}", isa.name()));
        }
    }
}

#[test]
fn wide_rows_and_long_contexts_match_the_reference() {
    let heads = Heads { query: 3, kv: 1, dim: 64 };
    let steps = vec![vec![30], vec![520], vec![1], vec![2]];
    let experts = (Routing { top_k: 2, normalize: true }, Format::Mxfp4);
    for (intermediate, window) in [(2112, None), (32, Some(270))] {
        let steps = steps.clone();
        let trial =
            Trial { hidden: 32, intermediate, heads, window, sinks: true, experts, steps, ..Trial::small(Dtype::F32) };
        for isa in isas() {
            trial.check(&mut cpu(isa, 2)).unwrap();
        }
    }
}

#[test]
fn quantized_layers_match_the_reference_even_at_extreme_values() {
    for (outputs, inputs) in [(1, 1), (33, 31), (130, 100), (70, 576), (70, 960), (40, 2880)] {
        for isa in isas() {
            for finding in check::quantized(&mut cpu(isa, 2), outputs, inputs).unwrap() {
                finding.check().unwrap_or_else(|error| panic!("{}, {outputs} by {inputs}: {error}", isa.name()));
            }
        }
    }
}

#[test]
fn encoded_layers_match_the_reference_even_at_extreme_values() {
    for shape in [[1, 1], [33, 31], [130, 100], [70, 576], [40, 1312]] {
        for isa in isas() {
            let findings = check::encoded(&mut cpu(isa, 2), shape, &[1, 2, 3, 4, 5, 6, 8, 19]).unwrap();
            assert!(findings.len() > check::encodings().len());
            for finding in findings {
                finding.check().unwrap_or_else(|error| panic!("{}, {shape:?}: {error}", isa.name()));
            }
        }
    }
}

/// A few rows unpack codes in registers and more rows do not, so this compares two kernels.
#[test]
fn encoded_layers_keep_their_weights_and_give_a_row_the_same_bits_in_any_company() {
    let (rows, inputs) = (150, 512);
    let rng = &mut Rng::with_seed(13);
    for (name, encoding) in check::encodings() {
        let bytes = check::random_rows(rng, &encoding, rows, inputs, 1.0);
        let row_bytes = encoding.row_bytes(inputs);
        let read = |first: usize, out: &mut [u8]| {
            out.copy_from_slice(&bytes[first * row_bytes..][..out.len()]);
            Ok(())
        };
        let parts = &[MatrixPart { storage: Storage::Encoded(encoding), rows, read: &read, column_order: None }];
        let source = EncodedSource { parts, inputs, bias: None, gate: None, quantization: Quantization::Int4 };
        let weights: Vec<f32> = bytes.chunks(row_bytes).flat_map(|row| encoding.decode(row, inputs)).collect();
        for isa in isas() {
            let mut cpu = cpu(isa, 2);
            let matrix = cpu.load_encoded_matrix(&source).unwrap();
            let mut x = cpu.alloc_buffer(rows, inputs).unwrap();
            let mut y = cpu.alloc_buffer(rows, rows).unwrap();
            let mut run = |len: usize| {
                cpu.begin(first_tokens(len));
                cpu.embed(&matrix, &mut x);
                cpu.linear(&x, &matrix, Write::Replace, &mut y);
                (cpu.read(&x).unwrap(), cpu.read(&y).unwrap())
            };
            let (looked_up, expected) = run(rows);
            assert!(looked_up == weights, "{name} on {}", isa.name());
            for len in [1, 2, 3, 4, 5, 6, 7, 8, 9, 13] {
                assert!(run(len).1 == expected[..len * rows], "{name} on {}, {len} rows", isa.name());
            }
        }
    }
}

#[test]
fn a_whole_quantized_layer_follows_the_reference() {
    let mut rng = Rng::with_seed(12);
    for quantization in [Quantization::Int8, Quantization::Int4].repeat(4) {
        let trial = Trial { quantization, ..random_trial(&mut rng) };
        for isa in isas() {
            trial.check(&mut cpu(isa, 2)).unwrap_or_else(|error| panic!("{}: {error} in {trial:?}", isa.name()));
        }
    }
}

/// A row's products with bf16 weights are exact if all its numbers are small integers, however they are rounded.
#[test]
fn small_integers_are_multiplied_exactly() {
    let mut rng = Rng::with_seed(1);
    // The second is narrow, and so is cut into slices.
    for (outputs, inputs) in [(45, 37), (45, 1100), (300, 1100)] {
        let weights: Vec<f32> = (0..outputs * inputs).map(|_| f32::from(rng.i8(-9..10))).collect();
        let read = |first: usize, out: &mut [u8]| {
            out.copy_from_slice(&Dtype::Bf16.encode(&weights[first * inputs..][..out.len() / 2]));
            Ok(())
        };
        let (format, quantization) = (Format::Float(Dtype::Bf16), Quantization::None);
        let bias: Vec<f32> = (0..outputs).map(|output| output as f32).collect();
        let source =
            MatrixSource { format, rows: outputs, inputs, read: &read, bias: Some(&bias), gate: None, quantization };
        let rows = || weights.chunks(inputs);
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let expected: Vec<f32> =
            rows().take(45).flat_map(|x| rows().zip(&bias).map(move |(row, bias)| dot(x, row) + bias)).collect();
        for isa in isas() {
            let mut cpu = cpu(isa, 3);
            let matrix = cpu.load_matrix(&source).unwrap();
            let mut x = cpu.alloc_buffer(45, inputs).unwrap();
            let mut y = cpu.alloc_buffer(45, outputs).unwrap();
            for len in [1, 2, 3, 7, 16, 17, 32, 33, 45] {
                cpu.begin(first_tokens(len));
                cpu.embed(&matrix, &mut x);
                assert!(cpu.read(&x).unwrap() == weights[..len * inputs], "{}", isa.name());
                cpu.linear(&x, &matrix, Write::Replace, &mut y);
                // Inputs that become 16-bit integers are the exception: their scale is no power of two.
                let bound = if cpu.precision() == Dtype::F16 { 1.0 } else { 0.0 };
                let errors =
                    cpu.read(&y).unwrap().into_iter().zip(&expected).map(|(got, expected)| (got - expected).abs());
                let within =
                    errors.zip(&expected).all(|(error, expected)| error <= bound * (1.0 + expected.abs() / 2000.0));
                assert!(within, "{}: {len} rows, {outputs} by {inputs}", isa.name());
            }
        }
    }
}

/// One sequence, of the tokens `0..len`.
fn first_tokens(len: usize) -> Batch {
    let tokens = (0..len as u32).map(Input::Token).collect();
    Batch { tokens, sequences: vec![Sequence { start: 0, len, blocks: vec![0] }], picks: vec![] }
}

#[test]
fn optional_operations_match_the_reference() {
    for width in [2, 18, 40, 64, 130] {
        for isa in isas() {
            let findings = check::optional(&mut cpu(isa, 2), Dtype::F32, width).unwrap();
            assert_eq!(findings.len(), 21);
            for finding in findings {
                assert!(finding.error < 1e-4, "{}, width {width}: {finding:?}", isa.name());
            }
        }
    }
}

#[test]
fn the_operations_for_images_match_the_reference() {
    for width in [2, 18, 64, 130] {
        for isa in isas() {
            let findings = check::vision(&mut cpu(isa, 2), Dtype::F32, width).unwrap();
            assert!(!findings.is_empty());
            for finding in findings {
                finding.check().unwrap_or_else(|error| panic!("{}, width {width}: {error}", isa.name()));
            }
        }
    }
}

#[test]
fn adapters_match_the_reference() {
    for isa in isas() {
        let mut findings = check::mixed_adapters(&mut cpu(isa, 2)).unwrap();
        let sequences = [(70, Some(0)), (1, Some(1)), (17, None), (1, Some(0)), (9, Some(2))];
        findings.extend(check::adapters(&mut cpu(isa, 3), [600, 300], &sequences).unwrap());
        assert_eq!(findings.len(), 9);
        for finding in findings {
            finding.check().unwrap_or_else(|error| panic!("{}: {error}", isa.name()));
        }
    }
}

#[test]
fn the_encoders_operations_match_the_reference() {
    // The longest sequence takes two tasks and three spans, and the windows begin and end inside those.
    for (heads, dim, radius) in [(2, 32, None), (1, 64, Some(64)), (3, 8, Some(0)), (1, 88, Some(17)), (1, 128, None)] {
        for isa in isas() {
            let shape = hilt_kernels::BidirectionalAttention { heads, dim, radius };
            let findings = check::encoder(&mut cpu(isa, 2), shape, &[1, 291, 32, 33, 2]).unwrap();
            assert_eq!(findings.len(), 6);
            for finding in findings {
                assert!(finding.error < 1e-4, "{}, {shape:?}: {finding:?}", isa.name());
            }
        }
    }
}

#[test]
fn recurrent_layers_match_the_reference() {
    for (key, value, key_dim, value_dim) in [(1, 1, 1, 1), (2, 6, 17, 40), (2, 4, 128, 128), (1, 3, 256, 64)] {
        for (isa, is_tiled) in isas().into_iter().zip([false, true].into_iter().cycle()) {
            let heads = hilt_kernels::RecurrentHeads { key, value, key_dim, value_dim, is_tiled };
            let findings = check::recurrent(&mut cpu(isa, 2), Dtype::F32, heads, 21).unwrap();
            assert_eq!(findings.len(), 4);
            for finding in findings {
                finding.check().unwrap_or_else(|error| panic!("{}, {heads:?}: {error}", isa.name()));
            }
        }
    }
}

#[test]
fn latent_attention_matches_the_reference() {
    for (heads, latent, rope, prompt) in [(1, 2, 2, 3), (3, 40, 6, 300), (20, 512, 64, 9)] {
        for (isa, kv) in isas().into_iter().zip([Dtype::F16, Dtype::F32].into_iter().cycle()) {
            let shape = check::LatentShape { heads, latent, rope, prompt };
            let [finding] = &check::latent(&mut cpu(isa, 2), kv, shape).unwrap()[..] else {
                panic!("it has the operation")
            };
            finding.check().unwrap_or_else(|error| panic!("{}, {shape:?}: {error}", isa.name()));
        }
    }
}

#[test]
fn the_start_up_check_passes() {
    for isa in isas() {
        check::quick(&mut cpu(isa, 2), Dtype::F16).unwrap();
    }
}

#[test]
fn a_token_does_not_depend_on_the_rest_of_the_batch() {
    const LEN: usize = 600;
    let mut rng = Rng::with_seed(5);
    for isa in isas() {
        for quantization in
            [[Quantization::None; 6].as_slice(), &[Quantization::Int8, Quantization::Int4].repeat(2)].concat()
        {
            let alone = Trial { steps: vec![vec![LEN]], quantization, ..random_trial(&mut rng) };
            let expected = alone.run(&mut cpu(isa, 1)).unwrap().remove(0);

            let (mut steps, mut left) = (Vec::new(), LEN);
            while left > 0 {
                let len = rng.choice([1, 1, 1, 2, 3, 17, 90]).unwrap().min(left);
                steps.push(vec![len, rng.choice([0, 0, 1, 20]).unwrap()]);
                left -= len;
            }
            let crowded = Trial { steps, ..alone };
            let got = crowded.run(&mut cpu(isa, 3)).unwrap().remove(0);
            let differs = got.iter().zip(&expected).position(|(got, expected)| got != expected);
            assert_eq!((got.len(), differs), (LEN, None), "{}: {crowded:?}", isa.name());
        }
    }
}

#[test]
fn steps_can_be_pipelined_and_blocks_can_be_moved() {
    check::plumbing(&mut Reference::default(), Dtype::F16).unwrap();
    check::plumbing(&mut cpu(Isa::available()[0], 1), Dtype::F16).unwrap();
}
