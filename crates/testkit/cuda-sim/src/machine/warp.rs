//! A warp: its registers, and the paths that its lanes take through the code.

use super::transfer::Copies;
use super::wgmma::Products;
use super::{Block, Launch};
use crate::ptx::{Instruction, Kernel, Lanes, Op, Register};

pub(super) const ALL: u32 = u32::MAX;
/// A warp that runs more instructions than this in one block is taken to spin for ever.
const PATIENCE: u64 = 20_000_000;

pub(super) struct Warp {
    pub(super) index: usize,
    pub(super) registers: Vec<Lanes>,
    pub(super) copies: Copies,
    pub(super) products: Products,
    /// The lanes that have yet to wait for earlier kernels, in a launch that overlaps them.
    pub(super) early: u32,
    /// Where the live lanes are, earliest first. Running the earliest lets the rest be caught up with.
    paths: Vec<Path>,
    executed: u64,
}

/// Why a warp has stopped running.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stop {
    Exited,
    /// Its number, and the threads that it waits for if those are not the whole block.
    Barrier(u32, Option<usize>),
    /// It waits for an mbarrier, at this line.
    Polling(usize),
}

#[derive(Clone, Copy)]
struct Path {
    at: usize,
    lanes: u32,
}

pub(super) fn each(lanes: u32) -> impl Iterator<Item = usize> {
    (0..32).filter(move |lane| lanes >> lane & 1 == 1)
}

impl Warp {
    pub(super) fn new(kernel: &Kernel, index: usize) -> Self {
        let registers = kernel.registers.iter().map(|&initial| [initial; 32]).collect();
        Self {
            index,
            registers,
            copies: Copies::default(),
            products: Products::default(),
            early: 0,
            paths: Vec::new(),
            executed: 0,
        }
    }

    /// Other registers keep what the last block left, as they do on hardware.
    pub(super) fn reset(&mut self, launch: &Launch<'_>, block: [u32; 3]) {
        let first = 32 * self.index;
        let [width, height, _] = launch.block.map(u64::from);
        let threads: Lanes = std::array::from_fn(|lane| (first + lane) as u64);
        self.registers[0] = threads.map(|thread| thread % width);
        self.registers[1] = threads.map(|thread| thread / width % height);
        self.registers[2] = threads.map(|thread| thread / width / height);
        for (register, &value) in self.registers[3..].iter_mut().zip([launch.block, block, launch.grid].as_flattened())
        {
            *register = [value.into(); 32];
        }
        self.paths = vec![Path { at: 0, lanes: ALL >> (32 - (launch.threads() - first).min(32)) }];
        self.copies = Copies::default();
        self.executed = 0;
        self.products = Products::new(self.registers.len());
        self.early = if launch.overlaps { ALL } else { 0 };
    }

    pub(super) fn is_early(&self, lane: usize) -> bool {
        self.early >> lane & 1 == 1
    }

    /// Runs until all lanes have exited, or must wait.
    pub(super) fn run(&mut self, block: &mut Block<'_>) -> Result<Stop, String> {
        let code = &block.kernel.code;
        while let Some(&first) = self.paths.first() {
            // An instruction for several lanes waits until they have all come to it.
            let live = self.paths.iter().fold(0, |live, path| live | path.lanes);
            let can_go = |path: &Path| self.members(&code[path.at].op, path.lanes) & live & !path.lanes == 0;
            let Some(index) = self.paths.iter().position(can_go) else {
                return Err(format!(
                    "line {}: deadlock: only some lanes of warp {} come here",
                    code[first.at].line, self.index
                ));
            };
            let Path { mut at, lanes } = self.paths.remove(index);
            let stop = loop {
                let Instruction { guard, op, line, registers } = &code[at];
                let active = guard.map_or(lanes, |(predicate, is_negated)| {
                    lanes & (self.truth(predicate) ^ if is_negated { ALL } else { 0 })
                });
                at += 1;
                self.executed += 1;
                let blame = |cause| format!("line {line}: {cause}");
                self.products.touch(registers).map_err(blame)?;
                match op {
                    _ if self.executed > PATIENCE => {
                        return Err(format!("line {line}: deadlock: warp {} never ends", self.index));
                    }
                    _ if active == 0 => {}
                    Op::Branch(target) if active == lanes => at = *target,
                    Op::Branch(_) | Op::Exit => {
                        if let Op::Branch(target) = op {
                            self.join(*target, active);
                        }
                        self.join(at, lanes & !active);
                        break None;
                    }
                    Op::Barrier(id, threads) if active == lanes => {
                        self.join(at, lanes);
                        break Some(Stop::Barrier(
                            self.registers[*id][lanes.trailing_zeros() as usize] as u32,
                            *threads,
                        ));
                    }
                    Op::Hopper(op) => {
                        if !self.execute_hopper((op, at - 1), active, block).map_err(blame)? {
                            self.join(at, lanes);
                            break Some(Stop::Polling(*line));
                        }
                    }
                    op => self.execute(op, active, block).map_err(blame)?,
                }
                if !self.paths.is_empty() {
                    self.join(at, lanes);
                    break None;
                }
            };
            if let Some(stop) = stop {
                return Ok(stop);
            }
        }
        if !self.products.is_idle() {
            return Err(format!("missing wgmma wait: warp {} ends with a product in flight", self.index));
        }
        Ok(Stop::Exited)
    }

    fn members(&self, op: &Op, lanes: u32) -> u32 {
        match op {
            Op::Barrier(..) | Op::Mma { .. } | Op::LoadMatrices { .. } => ALL,
            Op::Hopper(op) if op.is_collective() => ALL,
            Op::Shuffle { from: [.., members], .. } | Op::SyncWarp(members) => {
                self.registers[*members][lanes.trailing_zeros() as usize] as u32
            }
            _ => 0,
        }
    }

    fn join(&mut self, at: usize, lanes: u32) {
        match self.paths.binary_search_by_key(&at, |path| path.at) {
            _ if lanes == 0 => {}
            Ok(index) => self.paths[index].lanes |= lanes,
            Err(index) => self.paths.insert(index, Path { at, lanes }),
        }
    }

    fn truth(&self, predicate: Register) -> u32 {
        self.registers[predicate].iter().enumerate().fold(0, |mask, (lane, value)| mask | (*value as u32 & 1) << lane)
    }

    #[inline]
    pub(super) fn set(&mut self, register: Register, active: u32, values: &Lanes) {
        match active {
            ALL => self.registers[register] = *values,
            _ => each(active).for_each(|lane| self.registers[register][lane] = values[lane]),
        }
    }

    fn execute(&mut self, op: &Op, active: u32, block: &mut Block<'_>) -> Result<(), String> {
        match op {
            Op::Compute { compute, to, from } => {
                self.set(*to, active, &compute(from.map(|from| &self.registers[from])))
            }
            Op::Pack { to, from, bits } => {
                let join = |lane: usize| {
                    from.iter().rfold(0, |high, &from| high << bits | self.registers[from][lane] & !(u64::MAX << bits))
                };
                self.set(*to, active, &std::array::from_fn(join));
            }
            Op::Unpack { to, from, bits } => {
                let whole = self.registers[*from];
                to.iter()
                    .enumerate()
                    .for_each(|(index, &to)| self.set(to, active, &whole.map(|value| value >> (index * bits))));
            }
            Op::Fence | Op::SyncWarp(_) => {}
            Op::Load { to, from, size, is_signed } => self.load(to, *from, (*size, *is_signed), active, block)?,
            Op::Store { to, from, size } => self.store(*to, from, *size, active, block)?,
            Op::Atomic { to, at, operand, size, update } => {
                self.atomic((*to, *operand), *at, (*size, *update), active, block)?
            }
            Op::CopyAsync { to, from, size, len } => self.begin_copies((*to, *from), (*size, *len), active, block)?,
            Op::CommitCopies => self.copies.commit(active),
            Op::WaitCopies { groups, commits } => {
                self.copies.commit(if *commits { active } else { 0 });
                self.copies.wait(*groups, active, self.index, &mut block.shared);
            }
            Op::Shuffle { mode, to, in_range, from } => self.shuffle(*mode, (*to, *in_range), *from, active)?,
            Op::LoadMatrices { to, from, transposes } if active == ALL => {
                self.load_matrices(to, *from, *transposes, block)?
            }
            Op::Mma { to, a, b, sums } if active == ALL => self.mma(*to, *a, *b, *sums),
            Op::LoadMatrices { .. } | Op::Mma { .. } | Op::Barrier(..) => {
                return Err("only some lanes of a warp take part".into());
            }
            Op::Branch(_) | Op::Exit | Op::Hopper(_) => unreachable!("`run` follows the control flow"),
        }
        Ok(())
    }
}
