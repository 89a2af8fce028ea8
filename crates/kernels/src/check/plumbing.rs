//! Checks what a device does besides arithmetic: accepting a step before the previous one is read, moving KV blocks,
//! and keeping groups of layers apart.

use super::{CheckError, exact_matrix};
use crate::{
    AttentionOptions, Batch, Device, Draw, Dtype, Heads, Input, KvGroups, KvLayout, Operation, Pick, Select, Sequence,
    StepLimits,
};

const HEADS: Heads = Heads { query: 1, kv: 1, dim: 2 };

/// Checks each of these that the device supports.
pub fn plumbing<D: Device>(device: &mut D, kv: Dtype) -> Result<(), CheckError> {
    device.reserve(StepLimits { rows: 1, sequences: 1, context: 2, heads: HEADS, hidden: 6, vocab: 3 })?;
    picks_feed_the_next_step(device)?;
    blocks_move_between_pools(device, kv)?;
    if device.supports(Operation::KvGroups) {
        groups_use_their_own_block_tables(device, kv)?;
    }
    Ok(())
}

fn one_token(token: Input, start: usize, block: u32) -> Batch {
    let picks = vec![Pick { row: 0, select: Select::Draw(Draw::GREEDY), logprobs: None }];
    Batch { tokens: vec![token], sequences: vec![Sequence { start, len: 1, blocks: vec![block] }], picks }
}

fn require(holds: bool, fault: &str) -> Result<(), CheckError> {
    if holds { Ok(()) } else { Err(CheckError::Mismatch(fault.into())) }
}

fn picks_feed_the_next_step<D: Device>(device: &mut D) -> Result<(), CheckError> {
    // Each row has its largest product with the next one.
    let rows = [[1., 0., 0., 0., 0., 0.], [2., 3., 0., 0., 0., 0.], [0., 9., 0., 0., 0., 0.]];
    let table = exact_matrix(device, rows.as_flattened(), 6)?;
    let mut x = device.alloc_buffer(1, 6)?;
    for input in [Input::Token(0), Input::Picked(0)] {
        device.begin(one_token(input, 0, 0));
        device.embed(&table, &mut x);
        device.submit(&x, &table);
    }
    let tokens: Vec<_> =
        [device.wait()?, device.wait()?].into_iter().flatten().flatten().map(|picked| picked.token).collect();
    require(tokens == [1, 2], "a pick did not reach the next step")?;
    require(device.wait().is_err(), "it waited for a step that was never submitted")
}

fn blocks_move_between_pools<D: Device>(device: &mut D, dtype: Dtype) -> Result<(), CheckError> {
    // Zero queries weigh all positions equally, so attention gives the mean of the values.
    let table = exact_matrix(device, &[0., 0., 1., 1., 2., 4., 0., 0., 1., 1., 6., 8.], 6)?;
    let layout = KvLayout { layers: 1, heads: HEADS, blocks: 3, tokens_per_block: 64, dtype };
    let mut pools = [device.alloc_kv(layout)?, device.alloc_kv(layout)?];
    let frequencies = device.load_vector(&[1.0])?;
    let mut qkv = device.alloc_buffer(1, 6)?;
    let mut angles = device.alloc_buffer(1, 2)?;
    let mut out = device.alloc_buffer(1, 2)?;
    for step in 0..2 {
        device.begin(one_token(Input::Token(step as u32), step, step as u32 + 1));
        device.embed(&table, &mut qkv);
        device.rope_angles(&frequencies, 1.0, &mut angles);
        device.rope_and_store(&mut qkv, &angles, &mut pools[step], 0);
        device.attention(&qkv, &pools[step], 0, &AttentionOptions::PLAIN, &mut out);
        let bytes = device.export_block(&pools[0], 1)?;
        require(bytes.len() == device.block_bytes(layout), "an exported block is not of the size that it gives")?;
        require(device.import_block(&mut pools[1], 2, &bytes[1..]).is_err(), "it imported a block that was cut short")?;
        device.import_block(&mut pools[1], 2, &bytes)?;
    }
    require(device.read(&out)? == [4.0, 6.0], "an exported block did not continue in another pool")
}

fn groups_use_their_own_block_tables<D: Device>(device: &mut D, dtype: Dtype) -> Result<(), CheckError> {
    // Layer 0 is the first group, and layers 1 and 2 are the second. Each layer stores a value of its own.
    const VALUES: [[f32; 2]; 3] = [[1., 2.], [3., 4.], [5., 6.]];
    let layout = |layers| KvLayout { layers, heads: HEADS, blocks: 3, tokens_per_block: 64, dtype };
    let mut pool = device.alloc_kv_groups(&KvGroups::new(vec![layout(1), layout(2)])?)?;
    let frequencies = device.load_vector(&[1.0])?;
    let mut qkv = device.alloc_buffer(1, 6)?;
    let mut angles = device.alloc_buffer(1, 2)?;
    let mut out = device.alloc_buffer(1, 2)?;
    let mut tables = Vec::new();
    for [first, second] in VALUES {
        tables.push(exact_matrix(device, &[0., 0., 1., 1., first, second], 6)?);
    }

    let sequence = Sequence { start: 0, len: 1, blocks: vec![2, 1] };
    device.begin(Batch { tokens: vec![Input::Token(0)], sequences: vec![sequence], picks: Vec::new() });
    device.rope_angles(&frequencies, 1.0, &mut angles);
    for (layer, table) in tables.iter().enumerate() {
        device.embed(table, &mut qkv);
        device.rope_and_store(&mut qkv, &angles, &mut pool, layer);
    }
    // Attention over a single position gives that position's value.
    for (layer, value) in VALUES.into_iter().enumerate() {
        device.attention(&qkv, &pool, layer, &AttentionOptions::PLAIN, &mut out);
        require(device.read(&out)? == value, "a layer of a grouped KV pool did not read what it had stored")?;
    }

    // Block 1 holds two layers, and the first of them can continue as the only layer of the first group.
    let both_layers = device.export_group_block(&pool, 1, 1)?;
    require(both_layers.len() == device.block_bytes(layout(2)), "a block is not of the size of the largest group")?;
    let first_layer = device.export_group_block(&pool, 0, 1)?;
    device.import_block(&mut pool, 2, &first_layer)?;
    device.attention(&qkv, &pool, 0, &AttentionOptions::PLAIN, &mut out);
    require(device.read(&out)? == VALUES[1], "a group's exported block could not be imported")?;

    // The part of a block that the smaller group does not use may hold another request's KV, so an export must not leak
    // it.
    device.import_block(&mut pool, 0, &vec![1; both_layers.len()])?;
    let kept_bytes = device.export_group_block(&pool, 0, 0)?.iter().filter(|&&byte| byte != 0).count();
    require(kept_bytes <= device.block_bytes(layout(1)), "an exported block had bytes that are not its group's")
}
