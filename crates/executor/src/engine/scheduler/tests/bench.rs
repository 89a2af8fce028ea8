//! A scheduler with a make-believe model and cache, which check every plan.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use crate::engine::cache::{CacheConfig, CacheKind, Destination, KvManager, StateConfig};
use crate::engine::scheduler::{Budget, Chunk, QueuePolicy, Scheduler, SchedulerConfig, Sequence};
use crate::{Adapter, Class, Image, KvBlocks, Normalization, Pixels, Request, Status};

pub(super) const BLOCK: usize = 4;
pub(super) const AMPLE: Budget = Budget { work: 1e9, attention_cost: 0.0, least_prefill: BLOCK };

pub(super) struct Owner {
    pub(super) name: usize,
    /// The length at which the sequence ends.
    pub(super) goal: usize,
    pub(super) inputs: Inputs,
    /// Whether it needs all its blocks at its end.
    pub(super) exports: bool,
}

/// All that a request's KV depends on, other than its tokens.
pub(super) struct Inputs {
    /// Its salt and its adapter.
    namespace: String,
    images: Vec<Image>,
}

impl Inputs {
    fn of(request: &Request) -> Self {
        Self { namespace: format!("{:?} {:?}", request.cache_salt, request.adapter), images: request.images.clone() }
    }

    /// What a group has for the last of these tokens. An image's tokens are told apart by its first byte.
    fn contents(&self, group: usize, tokens: &[u32]) -> Contents {
        let mut tokens = tokens.to_vec();
        for image in &self.images {
            for token in tokens.iter_mut().take(image.tokens.end).skip(image.tokens.start) {
                *token = 1000 + u32::from(image.pixels.rgb()[0]);
            }
        }
        (group, self.namespace.clone(), tokens)
    }
}

/// What a [`Bench`] is made with.
#[derive(Clone)]
pub(super) struct Setup {
    pub(super) max_batch_size: usize,
    pub(super) max_num_tokens: usize,
    /// For each group.
    pub(super) blocks: usize,
    pub(super) groups: Vec<CacheKind>,
    pub(super) reuse_blocks: bool,
    pub(super) policy: QueuePolicy,
    /// If set, the model has recurrent state, with room for this many snapshots.
    pub(super) snapshots: Option<usize>,
    pub(super) keeps_images_whole: bool,
}

impl Setup {
    pub(super) fn new(max_batch_size: usize, max_num_tokens: usize, blocks: usize) -> Self {
        let groups = vec![CacheKind::Full];
        Self {
            max_batch_size,
            max_num_tokens,
            blocks,
            groups,
            reuse_blocks: true,
            policy: QueuePolicy::Fcfs,
            snapshots: None,
            keeps_images_whole: false,
        }
    }
}

/// What a slot of the cache was computed for: a group, a namespace, and the tokens up to its own.
type Contents = (usize, String, Vec<u32>);

/// Runs plans against a make-believe cache that remembers the contents of each slot.
pub(super) struct Bench {
    pub(super) scheduler: Scheduler<Owner>,
    pub(super) groups: Vec<CacheKind>,
    pub(super) slots: Vec<Contents>,
    /// The same for each slot of recurrent state. It is empty for a model that has none.
    pub(super) states: Vec<Contents>,
    pub(super) added: usize,
    /// The name of a sequence that is not ready.
    pub(super) paused: Option<usize>,
    /// If set, sequences get drafts, which are right for a while.
    pub(super) drafter: Option<Rng>,
    /// The contents of each group's block of each block that a request has brought. Its bytes are indices into this.
    pub(super) exports: Vec<Vec<Contents>>,
    pub(super) accepted_tokens: usize,
    pub(super) computed_tokens: usize,
    pub(super) imported_blocks: usize,
    pub(super) encoded_images: usize,
    /// Name and cached tokens, in the order that sequences ended.
    pub(super) ended: Vec<(usize, usize)>,
}

impl Bench {
    pub(super) fn new(max_batch_size: usize, max_num_tokens: usize, blocks: usize) -> Self {
        Self::with(Setup::new(max_batch_size, max_num_tokens, blocks))
    }

    pub(super) fn with(setup: Setup) -> Self {
        let Setup {
            max_batch_size,
            max_num_tokens,
            blocks,
            groups,
            reuse_blocks,
            policy,
            snapshots,
            keeps_images_whole,
        } = setup;
        let for_sequences = max_batch_size * StateConfig::SLOTS_PER_SEQUENCE + StateConfig::SPARE_SLOTS;
        let states =
            snapshots.map(|more| StateConfig { slots: for_sequences + more, interval_blocks: 2, exported_blocks: 1 });
        let cache = CacheConfig {
            groups: groups.clone(),
            blocks_per_group: blocks,
            block_size: BLOCK,
            max_step_tokens: max_num_tokens,
            reuse_blocks,
            short_context: None,
            states,
        };
        let config = SchedulerConfig {
            max_batch_size,
            max_num_tokens,
            max_adapters: 2,
            keeps_images_whole,
            policy,
            background_rows: 3,
        };
        Self {
            slots: vec![Contents::default(); cache.device_blocks() * BLOCK],
            states: vec![Contents::default(); states.map_or(0, |states| states.slots + 1)],
            scheduler: Scheduler::new(config, KvManager::new(cache)),
            groups,
            added: 0,
            paused: None,
            drafter: None,
            exports: Vec::new(),
            accepted_tokens: 0,
            computed_tokens: 0,
            imported_blocks: 0,
            encoded_images: 0,
            ended: Vec::new(),
        }
    }

    /// The first `blocks` blocks of a request's prompt, as another worker would export them.
    pub(super) fn export(&mut self, request: &Request, blocks: usize) -> KvBlocks {
        let inputs = Inputs::of(request);
        let mut exported = vec![Vec::new(); blocks];
        for (index, bytes) in exported.iter_mut().enumerate() {
            for group in 0..self.groups.len() {
                bytes.extend(self.exports.len().to_le_bytes());
                let contents = |at: usize| inputs.contents(group, &request.prompt[..=at]);
                self.exports.push((index * BLOCK..(index + 1) * BLOCK).map(contents).collect());
            }
        }
        if !self.states.is_empty() {
            exported.push(self.exports.len().to_le_bytes().into());
            self.exports.push(vec![inputs.contents(0, &request.prompt[..blocks * BLOCK])]);
        }
        KvBlocks(exported.into())
    }

    pub(super) fn add(&mut self, request: Request, output: usize) {
        let owner = Owner {
            name: self.added,
            goal: request.prompt.len() + output,
            inputs: Inputs::of(&request),
            exports: request.export_kv,
        };
        self.scheduler.add(&Request { max_tokens: output, ..request }, owner);
        self.added += 1;
    }

    pub(super) fn step(&mut self, budget: Budget) {
        let mut chunks = self.scheduler.schedule(budget, |owner| Some(owner.name) != self.paused);
        for import in self.scheduler.take_imports() {
            let contents =
                &self.exports[usize::from_le_bytes(import.bytes(size_of::<usize>())[..].try_into().unwrap())];
            match import.destination {
                Destination::Block { block, .. } => {
                    self.slots[block as usize * BLOCK..][..BLOCK].clone_from_slice(contents)
                }
                Destination::State { slot } => self.states[slot as usize] = contents[0].clone(),
            }
            self.imported_blocks += 1;
        }
        if let Some(rng) = &mut self.drafter {
            let Ok(()) = self.scheduler.add_drafts::<std::convert::Infallible>(&mut chunks, budget, |candidates| {
                let mut draft = |&(sequence, room): &(&Sequence<Owner>, usize)| {
                    let next = sequence.tokens.len()..sequence.state.goal - 1;
                    let guesses = next.take(rng.usize(0..=room)).map(|at| at as u32 % 2 + u32::from(rng.u8(..5) == 0));
                    Vec::from_iter(guesses).into()
                };
                Ok(candidates.iter().map(&mut draft).collect())
            });
        }
        self.check_limits(&chunks);
        self.check_images(&chunks);
        self.write_and_read_kv(&chunks);
        self.read_and_write_states(&chunks);

        for chunk in &chunks {
            let sequence = &mut self.scheduler.running[chunk.sequence];
            if chunk.positions.end == sequence.tokens.len() {
                let truth = (chunk.positions.end..).map(|at| at as u32 % 2);
                let accepted =
                    truth.clone().zip(&chunk.draft.tokens).take_while(|(token, guess)| token == *guess).count();
                sequence.tokens.extend(truth.take(accepted + 1));
                self.accepted_tokens += accepted;
            }
            if !chunk.draft.is_empty() {
                self.scheduler.commit_draft(self.scheduler.id(chunk));
            }
            self.computed_tokens += chunk.rows().len();
        }
        self.end(|sequence| sequence.tokens.len() == sequence.state.goal);
        self.encode_an_image();
        self.scheduler.age(Duration::from_secs(1));
    }

    fn encode_an_image(&mut self) {
        if let Some(image) = self.scheduler.next_image(usize::MAX) {
            self.scheduler.provide_images(|key| (key == image.key).then(Arc::default));
            self.encoded_images += 1;
        }
    }

    fn check_images(&self, chunks: &[Chunk]) {
        for chunk in chunks {
            let sequence = self.scheduler.sequence(chunk);
            assert!(sequence.has_embeddings_for(chunk.positions.clone()));
            assert!(!self.scheduler.config.keeps_images_whole || sequence.images.cut_at(chunk.positions.end).is_none());
        }
    }

    fn check_limits(&self, chunks: &[Chunk]) {
        let Scheduler { running, config, cache, .. } = &self.scheduler;
        let rows = |is_probe: bool| -> usize {
            let own = chunks.iter().filter(|chunk| running[chunk.sequence].has_probe_slot() == is_probe);
            own.map(|chunk| chunk.rows().len()).sum()
        };
        let probes = running.iter().filter(|sequence| sequence.has_probe_slot()).count();
        assert!(rows(false) <= config.max_num_tokens && rows(true) <= Request::PROBE_TOKENS);
        assert!(probes <= 1 && running.len() - probes <= config.max_batch_size);
        let adapters: HashSet<_> = running.iter().filter_map(|sequence| sequence.adapter).collect();
        assert!(adapters.len() <= config.max_adapters);
        assert!(!chunks.is_empty() || self.paused.is_some() || self.scheduler.lacks_image(|_| true));
        assert!(chunks.iter().all(|chunk| Some(running[chunk.sequence].state.name) != self.paused));
        cache.audit(running.iter().map(|sequence| &sequence.kv));
    }

    /// Does as a device does: stores every row of the step, and then checks all that each row attends to.
    fn write_and_read_kv(&mut self, chunks: &[Chunk]) {
        for (group, &kind) in self.groups.iter().enumerate() {
            let locate = |chunk: &Chunk, at: usize| {
                let sequence = &self.scheduler.running[chunk.sequence];
                let tables = sequence.kv.block_tables();
                let block = tables[group * tables.len() / self.groups.len() + at / BLOCK];
                let tokens = [&sequence.tokens[..], &chunk.draft.tokens].concat();
                (block as usize * BLOCK + at % BLOCK, sequence.state.inputs.contents(group, &tokens[..=at]))
            };
            for chunk in chunks {
                for at in chunk.rows() {
                    let (slot, contents) = locate(chunk, at);
                    self.slots[slot] = contents;
                }
            }
            for chunk in chunks {
                let first_visible = match kind {
                    CacheKind::SlidingWindow(window) if !self.scheduler.running[chunk.sequence].state.exports => {
                        (chunk.positions.start + 1).saturating_sub(window)
                    }
                    _ => 0,
                };
                for at in first_visible..chunk.rows().end {
                    let (slot, contents) = locate(chunk, at);
                    assert_eq!(self.slots[slot], contents);
                }
            }
        }
    }

    /// Checks the state that each chunk begins from, and that no chunk writes a slot which another uses.
    fn read_and_write_states(&mut self, chunks: &[Chunk]) {
        let updates: Vec<_> = chunks.iter().filter_map(|chunk| self.scheduler.state_update(chunk)).collect();
        assert_eq!(updates.len(), if self.states.is_empty() { 0 } else { chunks.len() });
        for (index, (chunk, update)) in chunks.iter().zip(&updates).enumerate() {
            let sequence = self.scheduler.sequence(chunk);
            let tokens = [&sequence.tokens[..], &chunk.draft.tokens].concat();
            let contents = |len: usize| sequence.state.inputs.contents(0, &tokens[..len]);
            let start = chunk.positions.start;
            assert_eq!(
                update.from.map(|slot| self.states[slot as usize].clone()),
                (start > 0).then(|| contents(start))
            );
            assert!(update.saves.is_sorted_by(|a, b| a.rows < b.rows));
            assert_eq!(update.saves.last().unwrap().rows, chunk.rows().len());
            for save in &update.saves {
                for other in updates[..index].iter().chain(&updates[index + 1..]) {
                    assert!(other.from != Some(save.slot) && other.saves.iter().all(|other| other.slot != save.slot));
                }
                self.states[save.slot as usize] = contents(start + save.rows);
            }
        }
    }

    /// The blocks of the pool that are in use.
    pub(super) fn held_blocks(&self) -> usize {
        self.scheduler.running.iter().map(|sequence| sequence.kv.held_blocks().count()).sum()
    }

    pub(super) fn end(&mut self, ended: impl Fn(&Sequence<Owner>) -> bool) {
        let ended = self.scheduler.remove(ended);
        self.ended.extend(ended.iter().map(|sequence| (sequence.state.name, sequence.cached_tokens)));
    }

    pub(super) fn drain(&mut self, budget: Budget) {
        for steps in 0.. {
            if self.scheduler.is_idle() {
                break;
            }
            assert!(steps < 100_000, "the sequences make no progress");
            self.step(budget);
        }
        self.scheduler.cache.audit(std::iter::empty());
    }

    pub(super) fn status(&self) -> Status {
        let mut status = Status::default();
        self.scheduler.report(&mut status);
        status
    }

    pub(super) fn cached_tokens(&self) -> Vec<usize> {
        self.ended.iter().map(|ended| ended.1).collect()
    }

    pub(super) fn has_ended(&self, name: usize) -> bool {
        self.ended.iter().any(|ended| ended.0 == name)
    }
}

pub(super) fn prompt(first: u32, len: u32) -> Request {
    Request::new(Vec::from_iter(first..first + len))
}

/// An image at these tokens. Those with the same `shade` are the same picture.
pub(super) fn image(tokens: Range<usize>, shade: u8) -> Image {
    let normalization = Normalization { scale: [1.0; 3], offset: [0.0; 3] };
    Image::new(tokens, Arc::new(Pixels::new(1, 1, vec![shade; 3], normalization).unwrap()))
}

pub(super) fn adapter(name: u8) -> Option<Adapter> {
    Some(Adapter::new([name; 32], Arc::new(())))
}

pub(super) fn probe() -> Request {
    Request { class: Class::Probe, ..prompt(0, 2) }
}
