//! Tenants share the real engine. The scheduler's own tests have the finer cases, and `benches/tenants.py` has a real model.

use futures_util::future::join_all;
use hilt_executor::{Engine, EngineConfig, Event, Executor, Generation, Request, Tenant};
use hilt_testkit::{eventually, tiny_model, updated};

use crate::outside_device::cpu;
use crate::support::prompt;

const SLOTS: usize = 4;

fn engine() -> Engine {
    let config = updated!(EngineConfig { max_batch_size: SLOTS, ..EngineConfig::default() });
    Engine::start(cpu(), &tiny_model("llama3"), &config).unwrap()
}

async fn start(engine: &Engine, tenant: &Tenant, prompt_len: usize, max_tokens: usize) -> Generation {
    let request = Request::new(prompt(fastrand::u64(..), prompt_len));
    let tenant = tenant.clone();
    engine.generate(updated!(Request { tenant, max_tokens, return_perf_metrics: true, ..request })).await.unwrap()
}

/// The numbers of the first and the last step that a request was in.
async fn steps_of(mut generation: Generation) -> [u64; 2] {
    loop {
        if let Event::Finished(_, metrics) = generation.next().await.unwrap() {
            let steps = metrics.perf.unwrap().steps;
            return [steps[0].iteration, steps[steps.len() - 1].iteration];
        }
    }
}

#[tokio::test]
async fn a_single_request_starts_within_two_steps_of_a_free_slot_while_200_of_another_tenant_wait() {
    let engine = engine();
    let [flooding, other] = ["flooding", "other"].map(|name| Tenant::new(name, 1.0));
    let mut flood = join_all((0..SLOTS + 200).map(|_| start(&engine, &flooding, 8, usize::MAX))).await;
    eventually("the flood waits", || engine.status().waiting == 200).await;
    let single = start(&engine, &other, 8, 2).await;
    eventually("it waits too", || engine.status().waiting == 201).await;

    let freed = flood.remove(0);
    freed.stop();
    let [_, last_step] = steps_of(freed).await;
    let [first_step, _] = steps_of(single).await;
    assert!((last_step + 1..=last_step + 2).contains(&first_step), "{last_step}, then {first_step}");
}

#[tokio::test]
async fn under_saturation_weights_of_2_and_1_give_tokens_of_2_to_1() {
    let engine = engine();
    // These hold the slots until both tenants' work is in the queue.
    let nobody = Tenant::default();
    let blockers = join_all((0..SLOTS).map(|_| start(&engine, &nobody, 8, usize::MAX))).await;
    // The lighter tenant comes first, and has longer requests.
    let [light, heavy] = [Tenant::new("light", 1.0), Tenant::new("heavy", 2.0)];
    let lights = join_all((0..100).map(|_| start(&engine, &light, 20, 20))).await;
    let heavies = join_all((0..150).map(|_| start(&engine, &heavy, 10, 10))).await;
    drop(blockers);

    // Both have work waiting until the last of the heavier tenant's requests starts.
    let heavies = join_all(heavies.into_iter().map(steps_of)).await;
    let end = heavies.iter().map(|[first, _]| *first).max().unwrap();
    let lights = join_all(lights.into_iter().map(steps_of)).await;
    let light_tokens = 40 * lights.iter().filter(|[first, _]| *first <= end).count();
    let ratio = (20 * heavies.len()) as f64 / light_tokens as f64;
    assert!((1.7..2.3).contains(&ratio), "{ratio}");
}
