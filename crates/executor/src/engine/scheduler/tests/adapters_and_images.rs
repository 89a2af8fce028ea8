use super::bench::{AMPLE, Bench, Setup, adapter, image, prompt};
use crate::engine::scheduler::Budget;
use crate::{Class, Request};

fn adapted(name: u8) -> Request {
    Request { adapter: adapter(name), ..prompt(0, 16) }
}

fn showing(shade: u8) -> Request {
    Request { images: vec![image(9..14, shade)], ..prompt(0, 24) }
}

#[test]
fn the_cache_serves_only_equal_adapters() {
    let mut bench = Bench::new(1, 100, 100);
    for request in [prompt(0, 16), adapted(1), adapted(2), adapted(1)] {
        bench.add(request, 1);
    }
    bench.drain(AMPLE);
    assert_eq!(bench.cached_tokens(), [0, 0, 0, 12]);
}

#[test]
fn a_request_for_one_adapter_too_many_waits_and_is_not_starved() {
    let mut bench = Bench::new(8, 100, 400);
    for name in [1, 2, 3] {
        bench.add(adapted(name), 4);
    }
    // The two adapters that have the slots never lack a request.
    for _ in 0..30 {
        bench.add(adapted(1), 4);
        bench.add(adapted(2), 4);
        bench.step(AMPLE);
    }
    assert!(bench.has_ended(2));
    assert_eq!(bench.scheduler.preemptions, 0);
}

#[test]
fn background_work_gives_up_the_slot_of_its_adapter() {
    let mut bench = Bench::new(8, 100, 400);
    for name in [1, 2] {
        bench.add(Request { class: Class::Background, ..adapted(name) }, 50);
    }
    bench.step(AMPLE);
    bench.add(adapted(3), 1);
    bench.step(AMPLE);
    assert_eq!(bench.ended, [(2, 0)]);
}

#[test]
fn a_prefix_is_shared_up_to_the_first_image_that_differs_and_its_images_are_not_encoded() {
    let mut bench = Bench::new(1, 100, 100);
    for request in [showing(1), showing(2), prompt(0, 24), showing(1)] {
        bench.add(request, 1);
    }
    bench.drain(AMPLE);
    assert_eq!(bench.cached_tokens(), [0, 8, 8, 20]);
    assert_eq!(bench.encoded_images, 2);
}

#[test]
fn a_stream_has_a_token_in_every_step_while_anothers_images_are_encoded() {
    let mut bench = Bench::new(2, 100, 100);
    bench.add(prompt(100, 4), 5);
    let images = (0..8).map(|index| image(2 * index..2 * index + 2, index as u8)).collect();
    bench.add(Request { images, ..prompt(0, 20) }, 1);
    for _ in 0..5 {
        bench.step(AMPLE);
    }
    assert_eq!((&bench.ended[..], bench.encoded_images), (&[(0, 0)][..], 5));
}

#[test]
fn an_image_that_must_stay_whole_is_read_although_the_budget_is_smaller() {
    let mut bench = Bench::with(Setup { keeps_images_whole: true, ..Setup::new(1, 40, 100) });
    bench.add(Request { images: vec![image(3..33, 0)], ..prompt(0, 36) }, 1);
    bench.drain(Budget { work: 1.0, ..AMPLE });
    assert_eq!(bench.computed_tokens, 36);
}

#[test]
fn background_work_saves_up_its_rows_for_an_image_that_must_stay_whole() {
    let mut bench = Bench::with(Setup { keeps_images_whole: true, ..Setup::new(2, 40, 100) });
    bench.add(prompt(100, 4), 200);
    bench.add(Request { class: Class::Background, images: vec![image(0..30, 0)], ..prompt(0, 31) }, 1);
    // Beside the stream it has two rows in each step.
    let steps = (1..100).find(|_| {
        bench.step(AMPLE);
        bench.has_ended(1)
    });
    assert!((15..20).contains(&steps.unwrap()), "{steps:?}");
}
