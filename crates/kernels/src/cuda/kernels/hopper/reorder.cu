// Puts the inputs of a GEMM in the order of its matrix's stored columns, with a block for each row of each tile.
#include "../gemm.cuh"

KERNEL(MAX_THREADS) reorder_inputs(Reorder p) {
    take_turn();
    if (blockIdx.x >= count_tiles(p.gemm)) return;
    Work work = find_work(p.gemm, blockIdx.x);
    if (!work.matrix || blockIdx.y >= work.rows) return;
    u64 start = u64(work.first_row + blockIdx.y) * p.gemm.inputs;
    const auto* from = reinterpret_cast<const unsigned short*>(p.gemm.x + start);
    const uint4* order = reinterpret_cast<const uint4*>(work.matrix + p.order_offset);
    uint2* to = reinterpret_cast<uint2*>(p.to + start);
    for (u32 four = threadIdx.x; four < p.gemm.inputs / 4; four += blockDim.x) {
        uint4 inputs = order[four];
        to[four] = {from[inputs.x] | u32(from[inputs.y]) << 16, from[inputs.z] | u32(from[inputs.w]) << 16};
    }
}
