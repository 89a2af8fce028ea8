//! A mixture of experts, run grouped: each expert's weights are read once for all the rows that chose it.

use super::linear::{Activations, Linear, Product, Workspace};
use super::memory::{Buffer, Disjoint};
use super::routing::choose;
use super::rows::relu_squared;
use super::simd::{Simd, vectorized, with_simd};
use crate::{DeviceError, Expert, Router, Routing, Write};

/// The fewest and the most rows that are mixed at once. The most bounds the working memory.
const ROWS_AT_ONCE: [usize; 2] = [512, 2048];
/// With this many rows for each expert, reading its weights takes little time beside multiplying them.
const ROWS_PER_EXPERT: usize = 64;
/// The outputs of a row are added up in pieces of this many, so that a single row is work for several threads.
const PIECE_COLUMNS: usize = 512;
/// Rows that a task routes.
const ROUTING_GRAIN: usize = 2;

/// The CPU's experts of one layer.
pub struct Experts {
    experts: Vec<Expert<Linear>>,
    /// The layer-wide index of this rank's first expert, and the layer's total number of experts. Other ranks may have
    /// the rest.
    first: usize,
    count: usize,
    routing: Routing,
    router: Router,
    pub(crate) has_relu_squared: bool,
}

impl Experts {
    pub(crate) fn new(experts: Vec<Expert<Linear>>, first: usize, count: usize, routing: Routing) -> Self {
        let shapes =
            |expert: &Expert<Linear>| [&expert.gate_up, &expert.down].map(|layer| (layer.inputs(), layer.outputs()));
        assert!((1..=count).contains(&routing.top_k) && first + experts.len() <= count);
        assert!(experts.iter().all(|expert| shapes(expert) == shapes(&experts[0])));
        Self { router: Router::softmax(count), experts, first, count, routing, has_relu_squared: false }
    }

    pub(crate) fn set_router(&mut self, router: &Router) -> Result<(), DeviceError> {
        router.check(self.count, self.routing)?;
        self.router = router.clone();
        Ok(())
    }

    /// The size of the activation buffers that these experts need: the number of rows, and the two widths.
    pub(crate) fn needs(&self) -> [usize; 3] {
        let Expert { gate_up, down } = &self.experts[0];
        [self.rows_at_once() * self.routing.top_k, gate_up.outputs(), down.outputs()]
    }

    fn rows_at_once(&self) -> usize {
        let [fewest, most] = ROWS_AT_ONCE;
        (ROWS_PER_EXPERT * self.count / self.routing.top_k).clamp(fewest, most)
    }
}

pub(crate) struct Mixture<'a> {
    pub(crate) x: &'a Buffer,
    pub(crate) scores: &'a Buffer,
    pub(crate) rows: &'a [usize],
    pub(crate) experts: &'a Experts,
    pub(crate) activations: &'a mut Activations,
}

impl Mixture<'_> {
    pub(crate) fn run(self, workspace: &mut Workspace, out: &mut Buffer) {
        let rows_at_once = self.experts.rows_at_once();
        let Self {
            x,
            scores,
            rows,
            experts: Experts { experts, first, count, routing, router, has_relu_squared },
            activations,
        } = self;
        let isa = workspace.isa;
        let Activations { inputs: gated, outputs } = activations;
        assert!(scores.width == *count && out.width == outputs.width);
        for rows in rows.chunks(rows_at_once) {
            // `[row][rank]`: an expert and its weight.
            let mut chosen = vec![(0, 0.0); rows.len() * routing.top_k];
            let choices = Disjoint::new(&mut chosen);
            workspace.pool.run(rows.len(), ROUTING_GRAIN, &|_, own| {
                for index in own {
                    // SAFETY: each row belongs to one task.
                    let choices = unsafe { choices.part(index * routing.top_k, routing.top_k) };
                    let scores = scores.row(rows[index]);
                    choices.copy_from_slice(&with_simd!(isa, |simd| choose(simd, *routing, router, scores)));
                }
            });
            // A slot is a row of the activations. Slots are sorted by expert, and another rank's expert gets none.
            let is_here = |&choice: &usize| (*first..first + experts.len()).contains(&chosen[choice].0);
            let mut choice_in_slot: Vec<usize> = (0..chosen.len()).filter(is_here).collect();
            choice_in_slot.sort_by_key(|&choice| chosen[choice].0);
            let mut slot_of_choice = vec![None; chosen.len()];
            choice_in_slot.iter().enumerate().for_each(|(slot, &choice)| slot_of_choice[choice] = Some(slot));

            let mut gate_ups = Vec::new();
            let mut downs = Vec::new();
            for run in choice_in_slot.chunk_by(|&a, &b| chosen[a].0 == chosen[b].0) {
                let Expert { gate_up, down } = &experts[chosen[run[0]].0 - first];
                gate_ups.push((gate_up, run.len()));
                downs.push((down, run.len()));
            }
            let inputs: Vec<usize> = choice_in_slot.iter().map(|choice| rows[choice / routing.top_k]).collect();
            let slots: Vec<usize> = (0..choice_in_slot.len()).collect();
            Product { x, rows: &inputs, groups: &gate_ups, write: Write::Replace, out: gated }.run(workspace);
            if *has_relu_squared {
                let gated = gated.share();
                let pool = &workspace.pool;
                pool.run(slots.len(), pool.grain(slots.len(), 16), &|_, own| {
                    for slot in own {
                        // SAFETY: each row belongs to one task.
                        let row = unsafe { gated.row(slot) };
                        with_simd!(isa, |simd| relu_squared(simd, row));
                    }
                });
            }
            Product { x: gated, rows: &slots, groups: &downs, write: Write::Replace, out: outputs }.run(workspace);

            // Each row sums its experts in the order of its own ranking, so the result does not depend on other rows.
            let out = out.share();
            let pool = &workspace.pool;
            let pieces = outputs.width.div_ceil(PIECE_COLUMNS);
            pool.run(rows.len() * pieces, pool.grain(rows.len() * pieces, 32), &|_, own| {
                with_simd!(isa, |simd| vectorized!(simd, {
                    for piece in own {
                        let (row, first) = (piece / pieces, piece % pieces * PIECE_COLUMNS);
                        // SAFETY: each piece of each row belongs to one task.
                        let out = unsafe { out.columns(rows[row], first, PIECE_COLUMNS.min(outputs.width - first)) };
                        for choice in row * routing.top_k..(row + 1) * routing.top_k {
                            let Some(slot) = slot_of_choice[choice] else { continue };
                            let weight = chosen[choice].1;
                            for (out, y) in out.iter_mut().zip(&outputs.row(slot)[first..]) {
                                *out += weight * y;
                            }
                        }
                    }
                }));
            });
        }
    }
}
