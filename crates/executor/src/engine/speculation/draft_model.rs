//! Guesses a sequence's next tokens with a smaller model that has the same tokenizer.

use hilt_kernels::{Device, DeviceError, Input, Pick, Picked, Select, Sequence};

use super::chain::{Chain, Drafting, Guesser};
use super::draft_cache::DraftCache;
use super::payoff::Payoff;
use super::{Draft, DraftInput, HeadRunner, Load, Proposer};
use crate::engine::cache::KvManager;
use crate::engine::runner::ModelRunner;
use crate::engine::sizes::Sizes;
use crate::engine::speculation_config::DraftModel;
use crate::model::Step;

/// However slow the draft model is, it may read this many tokens in a step to catch up.
const MIN_CATCH_UP_ROWS: usize = 64;

pub(crate) struct DraftProposer<D: Device> {
    model: Model<D>,
    chain: Chain,
    max_seq_len: usize,
    max_rows: usize,
}

/// The draft model on its device.
struct Model<D: Device> {
    runner: ModelRunner<D>,
    cache: DraftCache,
    vocab: usize,
}

/// The vocabulary sizes of the two models, which may differ in padding.
pub(crate) struct Vocabs {
    pub(crate) draft: usize,
    pub(crate) target: usize,
}

impl<D: Device> Proposer for DraftProposer<D> {
    fn propose(
        &mut self,
        sequences: &[DraftInput<'_>],
        load: Load,
        _: &mut dyn HeadRunner,
    ) -> Result<Vec<Draft>, DeviceError> {
        let payoff = self.chain.begin_step(sequences, load);
        let active = self.choose(sequences, &payoff);
        self.chain.draft(&mut self.model, active, sequences.len(), &payoff)
    }

    fn expected_gain(&self, input: &DraftInput<'_>, sequences: usize, load: Load) -> f64 {
        let payoff = self.chain.payoff(load);
        let known = input.tokens.len();
        // A sequence that the draft model has not seen yet may be in its prefix cache.
        let behind = self.model.cache.computed(input.id).map_or(0, |computed| known.saturating_sub(computed));
        let will_draft = known < self.max_seq_len && payoff.should_catch_up(behind, input.tokens_left);
        if will_draft { self.chain.expected_gain(input, sequences, &payoff) } else { 0.0 }
    }

    fn forget(&mut self, id: u64) {
        self.model.cache.forget(id);
        self.chain.forget(id);
    }
}

impl<D: Device> DraftProposer<D> {
    pub(in crate::engine) fn new(runner: ModelRunner<D>, sizes: Sizes, settings: &DraftModel, vocabs: Vocabs) -> Self {
        Self {
            model: Model { runner, cache: DraftCache::new(KvManager::new(sizes.cache)), vocab: vocabs.draft },
            chain: Chain::new(settings.max_draft_len, settings.adapts_length, vocabs.target),
            max_seq_len: sizes.max_seq_len,
            max_rows: sizes.scheduler.max_num_tokens,
        }
    }

    /// The sequences that are worth drafting for, each with the tokens that the draft model has yet to read.
    ///
    /// A sequence that the draft model is far behind on is only partly caught up in this step, so that no stream
    /// stalls. It gets no draft yet.
    fn choose<'a>(&mut self, sequences: &'a [DraftInput<'a>], payoff: &Payoff) -> Vec<Drafting<'a>> {
        let cache = &mut self.model.cache;
        let mut rows_left = payoff.rows_in_a_step().max(MIN_CATCH_UP_ROWS + sequences.len()).min(self.max_rows);
        let mut chosen = Vec::new();
        for (index, input) in sequences.iter().enumerate() {
            let known = input.tokens.len();
            if known > self.max_seq_len {
                cache.forget(input.id);
                continue;
            }
            let max_len = self.chain.max_len(input, sequences.len(), payoff).min(self.max_seq_len + 1 - known);
            if max_len == 0 || rows_left == 0 {
                continue;
            }
            let computed = cache.update(input);
            // The last guess is never computed.
            let end = known + max_len - 1;
            if payoff.should_catch_up(known - computed, input.tokens_left) && cache.reserve(input.id, end, sequences) {
                let positions = computed..known.min(computed + rows_left);
                rows_left -= positions.len();
                chosen.push(Drafting::new(index, input, positions, max_len));
            }
        }
        // Plan last, so that no sequence above gets a cache hit on blocks that this step has not written yet.
        chosen.retain(|drafting| cache.plan_tokens(drafting.input.id, drafting.positions.end));
        chosen
    }
}

impl<D: Device> Guesser for Model<D> {
    fn step(&mut self, active: &[Drafting<'_>], drafts: &[Draft]) -> Result<Vec<Option<Picked>>, DeviceError> {
        let vocab = self.vocab;
        let has_caught_up = |drafting: &Drafting<'_>| drafting.positions.end >= drafting.input.tokens.len();
        let mut step = Step::default();
        let batch = &mut step.batch;
        for drafting in active {
            let Drafting { input, positions, .. } = drafting;
            let draft = &drafts[drafting.index].tokens;
            let tokens = match draft.last() {
                Some(guess) => std::slice::from_ref(guess),
                None => &input.tokens[positions.clone()],
            };
            // An id in the target model's vocabulary padding has no meaning, so it can be clamped to any valid id.
            batch.tokens.extend(tokens.iter().map(|&token| Input::Token(token.min(vocab as u32 - 1))));
            let blocks = self.cache.block_tables(input.id);
            batch.sequences.push(Sequence { start: positions.start, len: positions.len(), blocks });
            step.is_long.push(self.cache.is_long(input.id));
            step.states.extend(self.cache.state_update(input.id, positions.clone()));
            if has_caught_up(drafting) {
                let mut draw = input.draws.after(draft);
                draw.adjustments.retain(|adjustment| (adjustment.token as usize) < vocab);
                batch.picks.push(Pick { row: batch.tokens.len() - 1, select: Select::Draw(draw), logprobs: Some(0) });
            }
        }

        self.runner.submit(step);
        let mut picks = self.runner.wait()?.into_iter();
        Ok(active.iter().map(|drafting| if has_caught_up(drafting) { picks.next().flatten() } else { None }).collect())
    }

    fn plan_guess(&mut self, input: &DraftInput<'_>, guess: u32) -> bool {
        self.cache.plan_guess(input.id, guess)
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;
    use std::time::Duration;

    use hilt_kernels::{Cpu, Isa};

    use super::*;
    use crate::EngineConfig;
    use crate::engine::runner::{Devices, LoadedModel};
    use crate::engine::speculation::greedy_input;
    use crate::engine::step_cost::{StepCost, StepSize};
    use crate::model::{Checkpoint, HeadStep, ModelSpec};

    struct NoHead;

    impl HeadRunner for NoHead {
        fn submit_head(&mut self, _: HeadStep) {
            unreachable!("a draft model has a runner of its own")
        }

        fn wait_for_head(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
            unreachable!("a draft model has a runner of its own")
        }
    }

    /// How many of 100 steps get a draft, if the model's next token is `actual(guess)`.
    fn steps_with_drafts(actual: impl Fn(u32) -> u32) -> usize {
        let model = ModelSpec::with_mixed_layers();
        let config = EngineConfig::default();
        let cpu = Cpu::new(Isa::available()[0], NonZeroUsize::MIN).unwrap();
        let loaded = LoadedModel::load(Devices::alone(cpu), &model, &Checkpoint::random(1.0), None, &config).unwrap();
        let (runner, sizes) = loaded.with_kv_pool(&config, 1.0).unwrap();
        let vocabs = Vocabs { draft: model.vocab, target: model.vocab };
        let mut proposer = DraftProposer::new(runner, sizes, &DraftModel::new("", 1), vocabs);

        // The model's steps are made up to be so long that the draft model's real ones count for nothing.
        let mut cost = StepCost::default();
        for (rows, hours) in [(1, 10), (100, 300)].repeat(4) {
            cost.observe(StepSize { sequences: 1, rows }, Duration::from_hours(hours));
        }
        let mut tokens = vec![1; 200];
        let mut steps = 0;
        for _ in 0..100 {
            let drafts = proposer
                .propose(&[greedy_input(0, &tokens)], Load { rows: 1, row_cost: 1, cost }, &mut NoHead)
                .unwrap();
            tokens.extend(drafts[0].tokens.iter().map(|&guess| actual(guess)));
            tokens.push(2);
            steps += drafts[0].len();
        }
        steps
    }

    #[test]
    fn a_draft_model_is_asked_for_as_long_as_it_is_right() {
        let when_right = steps_with_drafts(|guess| guess);
        let when_wrong = steps_with_drafts(|guess| guess ^ 1);
        assert!(when_right > 95 && (5..30).contains(&when_wrong), "{when_right} and {when_wrong}");
    }
}
