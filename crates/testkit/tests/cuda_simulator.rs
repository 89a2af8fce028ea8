//! The simulator itself: it runs a stock CUTLASS GEMM, and catches the bugs planted in it.

use std::sync::LazyLock;

use hilt_cuda_sim::{Global, Launch, Module};
use hilt_executor::kernels::Dtype;

use crate::cuda::tool;

static STOCK: LazyLock<String> = LazyLock::new(|| compile("stock_gemm.cu", "-arch=compute_80"));

pub(crate) fn compile(file: &str, target: &str) -> String {
    let (source, include) =
        (format!("{}/tests/{file}", env!("CARGO_MANIFEST_DIR")), concat!(env!("CUTLASS_DIR"), "/include"));
    let out = tempfile::NamedTempFile::new().unwrap();
    let [a, b, c, d] = &["-std=c++17", "-DNDEBUG", "--expt-relaxed-constexpr", "-ptx"];
    tool("nvcc", &[a, b, c, d, &target, &"-isystem", &include, &source, &"-o", &out.path()]);
    std::fs::read_to_string(out).unwrap()
}

/// Has `run` multiply random matrices, given the addresses of x, W and y. y has `missing` floats fewer than it needs.
/// Gives the largest error. The numbers are sixteenths, which FP8 holds too.
pub(crate) fn check_product(
    [m, n, k]: [usize; 3],
    missing: usize,
    run: impl FnOnce([u64; 3], &mut Global) -> Result<(), String>,
) -> Result<f64, String> {
    let (mut rng, mut global) = (fastrand::Rng::with_seed(1), Global::default());
    let [(x, x_at), (w, w_at)] = [m, n].map(|rows| {
        let bytes = Dtype::Bf16.encode(&Vec::from_iter((0..rows * k).map(|_| f32::from(rng.i8(-8..8)) / 16.0)));
        let address = global.alloc(bytes.len()).unwrap();
        global.write(address, &bytes).unwrap();
        (Dtype::Bf16.decode(&bytes), address)
    });
    let y_at = global.alloc(4 * (m * n - missing)).unwrap();
    run([x_at, w_at, y_at], &mut global)?;

    let mut y = vec![0; 4 * m * n];
    global.read(y_at, &mut y)?;
    let exact = x.chunks(k).flat_map(|x| {
        w.chunks(k).map(move |w| x.iter().zip(w).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum::<f64>())
    });
    Ok(exact
        .zip(Dtype::F32.decode(&y))
        .map(|(exact, got)| (exact - f64::from(got)).abs())
        .max_by(f64::total_cmp)
        .unwrap())
}

fn multiply(ptx: &str, shape @ [m, n, _]: [usize; 3], missing: usize) -> Result<f64, String> {
    check_product(shape, missing, |addresses, global| {
        let (pointers, sizes) = (addresses.map(u64::to_le_bytes), shape.map(|size| (size as u32).to_le_bytes()));
        let parameters: Vec<&[u8]> =
            pointers.iter().map(|bytes| &bytes[..]).chain(sizes.iter().map(|bytes| &bytes[..])).collect();
        let grid = [m.div_ceil(128) as u32, n.div_ceil(128) as u32, 1];
        Launch { grid, block: [128, 1, 1], shared: 48 << 10, overlaps: false, parameters: &parameters }
            .run(&Module::parse(ptx)?.kernel("stock").unwrap(), global)
    })
}

#[test]
fn a_stock_cutlass_gemm_passes() {
    for shape in [[1, 8, 8], [77, 200, 136], [130, 264, 328]] {
        let error = multiply(&STOCK, shape, 0).unwrap();
        assert!(error < 1e-4, "{shape:?}: {error}");
    }
}

#[test]
fn bugs_planted_in_it_are_caught() {
    let fault = |ptx: &str, shape, missing| multiply(ptx, shape, missing).unwrap_err();
    let shape = [128, 128, 160];
    assert!(fault(&STOCK, shape, 1).contains("out of bounds"));
    assert!(fault(&STOCK, [8, 8, 12], 0).contains("misaligned"));
    assert!(fault(&STOCK.replace("cp.async.wait_group 1;", ""), shape, 0).contains("missing wait"));
    assert!(
        fault(&STOCK.replace("cp.async.wait_group 1;", "cp.async.wait_group 2;"), shape, 0).contains("missing wait")
    );
    assert!(
        fault(&STOCK.replace("mma.sync.aligned", "mma.sync.aligned.satfinite"), shape, 0)
            .contains("unknown instruction")
    );

    // Each barrier is dropped in turn.
    let barriers: Vec<usize> = STOCK.match_indices("bar.sync").map(|(at, _)| at).collect();
    let races_without = |dropped: &[usize]| {
        let mut ptx = STOCK.clone();
        dropped.iter().for_each(|&index| ptx.replace_range(barriers[index]..barriers[index] + 2, "//"));
        multiply(&ptx, shape, 0).is_err_and(|fault| fault.contains("race") || fault.contains("missing wait"))
    };
    let spared: Vec<_> = (0..barriers.len()).filter(|&index| !races_without(&[index])).collect();
    // The two between the main loop and the epilogue stand side by side, so either will do.
    assert_eq!((barriers.len(), &spared[..]), (19, &[2, 3][..]));
    assert!(races_without(&spared));
}
