//! Every weight of the quantized test checkpoints, against what the format's own library makes of it.

use std::collections::BTreeMap;
use std::path::Path;

use hilt_kernels::Dtype;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::StoredMatrix;
use crate::files::read_json;

#[derive(Deserialize)]
struct Expected {
    #[serde(default)]
    weights: BTreeMap<String, Matrix>,
}

#[derive(Deserialize)]
struct Matrix {
    shape: [usize; 2],
    sha256: String,
}

fn digest(matrix: &StoredMatrix<'_>) -> String {
    let row_bytes = matrix.storage.row_bytes(matrix.inputs);
    // A device's buffers have stale contents.
    let mut bytes = vec![0xa5; matrix.rows * row_bytes];
    // It also asks for a few rows at a time, from any row on.
    for (first, rows) in (0..).step_by(5).zip(bytes.chunks_mut(5 * row_bytes)) {
        (matrix.read)(first, rows).unwrap();
    }
    let mut digest = Sha256::new();
    for row in bytes.chunks(row_bytes) {
        let mut weights = vec![0.0; matrix.inputs];
        for (column, weight) in matrix.storage.decode(row, matrix.inputs).into_iter().enumerate() {
            // Adding 0 makes the two zeros one.
            weights[matrix.column_order.as_ref().map_or(column, |order| order[column] as usize)] = weight + 0.0;
        }
        digest.update(Dtype::F32.encode(&weights));
    }
    digest.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn every_weight_equals_the_dequantization_of_its_own_library() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../testkit/models/quantized");
    let mut checked = 0;
    let mut wrong = Vec::new();
    for folder in root.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let gguf = folder.join("model.gguf");
        let path = if gguf.exists() { &gguf } else { &folder };
        if !gguf.exists() && !folder.join("config.json").exists() {
            continue;
        }
        let (_, checkpoint) = crate::model::open(path).unwrap();
        let Expected { weights } = read_json(&folder.join("expected.json")).unwrap();
        assert!(!weights.is_empty(), "{}", folder.display());
        for (module, Matrix { shape: [rows, inputs], sha256 }) in weights {
            if digest(&checkpoint.matrix(&module, rows, inputs).unwrap()) != sha256 {
                wrong.push(format!("{module} of {}", folder.display()));
            }
        }
        checked += 1;
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert!(checked >= 58, "only {checked} checkpoints were found");
}
