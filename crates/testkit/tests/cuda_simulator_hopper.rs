//! The simulator as sm_90a: it runs GEMMs that CuTe has laid out, and catches the bugs planted in them.

use std::sync::LazyLock;

use hilt_cuda_sim::{Launch, Module, TensorMap};

use crate::cuda_simulator::{check_product, compile};

static STOCK: LazyLock<String> = LazyLock::new(|| compile("stock_wgmma.cu", "-arch=compute_90a"));
const KERNELS: [&str; 2] = ["from_shared", "from_registers"];
const INPUTS: usize = 192;

/// Gives the largest error. `change` can spoil W's tensor map.
fn multiply(ptx: &str, kernel: &str, change: fn(&mut TensorMap)) -> Result<f64, String> {
    check_product([64, 32, INPUTS], 0, |[x, w, y], global| {
        let mut map = TensorMap {
            data_type: 9,
            address: w,
            sizes: vec![INPUTS as u64, 32],
            strides: vec![2 * INPUTS as u64],
            box_sizes: vec![64, 32],
            element_strides: vec![1, 1],
            interleave: 0,
            swizzle: 3,
            l2_promotion: 0,
            fill: 0,
        };
        change(&mut map);
        let parameters: [&[u8]; 4] =
            [&map.encode()?, &x.to_le_bytes(), &y.to_le_bytes(), &(INPUTS as u32).to_le_bytes()];
        Launch { grid: [1; 3], block: [160, 1, 1], shared: 13 << 10, overlaps: false, parameters: &parameters }
            .run(&Module::parse(ptx)?.kernel(kernel).unwrap(), global)
    })
}

#[test]
fn cutes_gemms_pass() {
    for kernel in KERNELS {
        let error = multiply(&STOCK, kernel, |_| {}).unwrap();
        assert!(error < 1e-4, "{kernel}: {error}");
    }
}

#[test]
fn a_bug_of_each_kind_is_caught() {
    let [wait, release] = ["wgmma.wait_group.sync.aligned 0;", "mbarrier.arrive.shared::cta.b64"];
    let replace = |from: &str, to: &str| {
        assert!(STOCK.contains(from), "{from}");
        STOCK.replace(from, to)
    };
    // In each kernel the producer's wait comes first in the source, and the consumers' second.
    let skip_wait = |which: usize| {
        let mut ptx = STOCK.clone();
        let waits: Vec<_> = STOCK.match_indices("mbarrier.try_wait").skip(which).step_by(2).collect();
        waits.iter().rev().for_each(|(at, _)| ptx.insert_str(*at, "bra DONE; "));
        ptx
    };
    let released_early = STOCK
        .replace(wait, "")
        .lines()
        .map(|line| match line.contains(release) {
            true => format!("{line} {wait}\n"),
            false => format!("{line}\n"),
        })
        .collect();
    for (ptx, fault) in [
        (replace(wait, ""), "missing wgmma wait"),
        (replace("wgmma.commit_group.sync.aligned;", ""), "missing wgmma wait"),
        (replace("wgmma.fence.sync.aligned;", ""), "missing wgmma fence"),
        (released_early, "race"),
        (replace("fence.proxy.async.shared::cta;", ""), "missing proxy fence"),
        (replace(release, "//"), "deadlock"),
    ] {
        for kernel in KERNELS {
            let error = multiply(&ptx, kernel, |_| {}).unwrap_err();
            assert!(error.contains(fault), "{kernel}, {fault}: {error}");
        }
    }
    // Whoever does not wait uses a stage too soon, or gets a phase ahead of the others.
    for (which, faults) in [["missing wait", "too many arrivals"], ["missing wait", "deadlock"]].into_iter().enumerate()
    {
        for (kernel, fault) in KERNELS.into_iter().zip(faults) {
            let error = multiply(&skip_wait(which), kernel, |_| {}).unwrap_err();
            assert!(error.contains(fault), "{kernel}, {fault}: {error}");
        }
    }
    let error = multiply(&replace("fence.proxy.async;", ""), KERNELS[0], |_| {}).unwrap_err();
    assert!(error.contains("missing proxy fence"), "{error}");
}

#[test]
fn so_is_a_tensor_map_that_does_not_fit_the_kernel() {
    let with = |change| multiply(&STOCK, KERNELS[0], change);
    // The mbarrier expects more bytes than come.
    assert!(with(|map| map.box_sizes[1] = 16).unwrap_err().contains("deadlock"));
    assert!(with(|map| map.strides[0] += 16).unwrap_err().contains("out of bounds"));
    assert!(with(|map| map.swizzle = 0).unwrap() > 0.1);
    // What is past the tensor's end reads as zeros.
    assert!((0.1..10.0).contains(&with(|map| map.sizes[0] -= 24).unwrap()));
}

#[test]
fn so_do_fp8_a_transposed_operand_and_a_named_barrier_until_bugs_are_planted() {
    let stock = compile("stock_wgmma_forms.cu", "-arch=compute_90a");
    let multiply = |kernel: &str, from: &str, to: &str| {
        assert!(stock.contains(from), "{from}");
        check_product([64, 128, 128], 0, |addresses, global| {
            let pointers = addresses.map(u64::to_le_bytes);
            let parameters = pointers.each_ref().map(|bytes| &bytes[..]);
            Launch { grid: [1; 3], block: [160, 1, 1], shared: 48 << 10, overlaps: false, parameters: &parameters }
                .run(&Module::parse(&stock.replace(from, to))?.kernel(kernel).unwrap(), global)
        })
    };
    for kernel in ["in_fp8", "transposed"] {
        assert_eq!(multiply(kernel, "", ""), Ok(0.0), "{kernel}");
        assert!(multiply(kernel, "bar.sync", "//").unwrap_err().contains("race"));
        assert!(multiply(kernel, "wgmma.wait_group", "//").unwrap_err().contains("missing wgmma wait"));
    }
    assert!(multiply("in_fp8", "cvt.rn.satfinite.e4m3x2", "cvt.rn.bf16x2").unwrap() > 0.1);
    // Read the other way, the operand's strides lead past its end.
    assert!(multiply("transposed", "0,  1;", "0,  0;").unwrap_err().contains("out of bounds"));
}
