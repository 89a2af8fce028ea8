//! Cuts the contexts of latent attention into pieces, so that no block of threads runs much longer than the step has to.
//!
//! A block takes a whole multiprocessor, and the sums of a piece are as large as several pages. So, unlike in `pieces.rs`, a
//! context is cut only if it is well beyond what one multiprocessor would get if all the positions were shared evenly.

use std::cmp::Reverse;

use super::{AttentionPiece, AttentionTask, LatentMerge, MIN_SPLIT_PAGES, NONE, PAGE};

/// Gives the pieces, longest first, and the tasks that have several.
///
/// There are at most `multiprocessors` more pieces than tasks. A task is cut only if it has at least 1.5 even shares of
/// the positions, so at most 2/3 × `multiprocessors` tasks are cut, and their pieces take at most 4/3 ×
/// `multiprocessors` slots. If `multiprocessors` is 0, nothing is cut.
pub(super) fn cut(
    tasks: &[AttentionTask],
    heads: u32,
    multiprocessors: usize,
) -> (Vec<AttentionPiece>, Vec<LatentMerge>) {
    let end_of = |task: &AttentionTask| task.start + (task.first_row + task.rows - 1) / heads + 1;
    let pages_of = |task: &AttentionTask| end_of(task).div_ceil(PAGE) as usize;
    let all_pages: usize = tasks.iter().map(pages_of).sum();
    let share = all_pages.div_ceil(multiprocessors.max(1)).max(MIN_SPLIT_PAGES as usize);

    let mut pieces = Vec::with_capacity(tasks.len() + multiprocessors);
    let mut merges = Vec::new();
    let mut first_slot = 0;
    for &task in tasks {
        let pages = pages_of(&task);
        let parts = ((2 * pages + share) / (2 * share)).max(1);
        let start_of = |part: usize| ((part * pages / parts) as u32).saturating_mul(PAGE).min(end_of(&task));
        pieces.extend((0..parts).map(|part| AttentionPiece {
            task,
            first: start_of(part),
            end: start_of(part + 1),
            first_slot: if parts > 1 { first_slot + part as u32 } else { NONE },
            next: NONE,
        }));
        if parts > 1 {
            merges.push(LatentMerge { task, first_slot, parts: parts as u32 });
            first_slot += parts as u32;
        }
    }
    pieces.sort_by_key(|piece| Reverse(piece.end - piece.first));
    (pieces, merges)
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    #[test]
    fn pieces_cover_every_position_once_within_the_stated_bounds() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let multiprocessors = rng.usize(..140);
            let longest = 1 << rng.u32(1..17);
            let count = rng.usize(1..200);
            let task = |_| AttentionTask { start: rng.u32(..longest) >> rng.u32(..3), rows: 20, ..Zeroable::zeroed() };
            let tasks: Vec<_> = (0..count).map(task).collect();
            let (pieces, merges) = cut(&tasks, 20, multiprocessors);
            let positions: u32 = pieces.iter().map(|piece| piece.end - piece.first).sum();
            assert_eq!(positions, tasks.iter().map(|task| task.start + 1).sum::<u32>());
            assert!(pieces.iter().all(|piece| piece.first < piece.end));
            assert!(pieces.len() <= count + multiprocessors && 3 * merges.len() <= 2 * multiprocessors);
            assert!(3 * merges.iter().map(|merge| merge.parts as usize).sum::<usize>() <= 4 * multiprocessors);
        }
    }
}
