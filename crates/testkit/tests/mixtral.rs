//! The ways that Mixtral's experts are saved. `families.rs` and the GGUF checkpoint check its routing.

use std::collections::BTreeMap;

use serde_json::json;

use crate::support::{Folder, Tensor, errors, largest};

const EXPERTS: usize = 3;

/// The tiny Mistral as a Mixtral. `store` is given a layer's name and its gate, up and down weights, and saves them as
/// every expert. The weights of the chosen experts add up to 1, so the model computes what it did before.
fn mixtral(block: &str, store: impl Fn(&mut BTreeMap<String, Tensor>, &str, [Tensor; 3])) -> Folder {
    let folder = Folder::of("mistral");
    folder.set("config.json", json!({"model_type": "mixtral", "num_local_experts": EXPERTS}));
    folder.edit_weights(|tensors| {
        let layers = tensors.keys().filter_map(|name| name.strip_suffix(".mlp.up_proj.weight"));
        for layer in layers.map(str::to_owned).collect::<Vec<_>>() {
            let take = |name| tensors.remove(&format!("{layer}.mlp.{name}_proj.weight")).unwrap();
            let weights = ["gate", "up", "down"].map(take);
            let mut router = weights[0].clone();
            router.data.truncate(router.data.len() / router.shape[0] * EXPERTS);
            router.shape[0] = EXPERTS;
            tensors.insert(format!("{layer}.{block}.gate.weight"), router);
            store(tensors, &format!("{layer}.{block}.experts"), weights);
        }
    });
    folder
}

fn with_modules(block: &str, names: [&str; 3]) -> Folder {
    mixtral(block, |tensors, experts, weights| {
        for expert in 0..EXPERTS {
            for (name, weight) in names.iter().zip(&weights) {
                tensors.insert(format!("{experts}.{expert}.{name}.weight"), weight.clone());
            }
        }
    })
}

fn fused() -> Folder {
    mixtral("mlp", |tensors, experts, [mut gate_up, up, down]| {
        gate_up.data.extend(up.data);
        gate_up.shape[0] *= 2;
        for (name, mut weight) in [("gate_up_proj", gate_up), ("down_proj", down)] {
            weight.data = weight.data.repeat(EXPERTS);
            weight.shape.insert(0, EXPERTS);
            tensors.insert(format!("{experts}.{name}"), weight);
        }
    })
}

#[tokio::test]
async fn every_layout_of_experts_gives_the_same_model() {
    let with_spare_tensor = with_modules("block_sparse_moe", ["w1", "w3", "w2"]);
    with_spare_tensor.edit_weights(|tensors| {
        tensors.insert("draft_head.mlp.up_proj.weight".into(), tensors["model.norm.weight"].clone());
    });
    for (name, folder) in [
        ("beside a spare tensor with the usual names", with_spare_tensor),
        ("as on the hub", with_modules("block_sparse_moe", ["w1", "w3", "w2"])),
        ("with the usual names", with_modules("mlp", ["gate_proj", "up_proj", "down_proj"])),
        ("fused", fused()),
    ] {
        let error = largest(&errors(&folder.serve(&["--kv-cache-dtype", "f32"]).await, "mistral").await);
        assert!(error < 0.001, "{name}: {error}");
    }
}
