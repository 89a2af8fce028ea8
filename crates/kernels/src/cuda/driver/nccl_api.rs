// All that Hilt uses of NCCL, under the names in `nccl.h`. `nccl.rs` includes this, and `cargo xtask cuda nccl` restates it in C, which it
// compiles against NVIDIA's header.
nccl_api! {
    const ncclSuccess: ncclResult_t = 0;
    const ncclFloat32: ncclDataType_t = 7;
    const ncclBfloat16: ncclDataType_t = 9;
    const ncclSum: ncclRedOp_t = 0;
    ---
    fn ncclGetVersion(version: MutInt) -> ncclResult_t;
    fn ncclGetErrorString(result: ncclResult_t) -> ConstChar;
    fn ncclCommInitAll(comm: MutComm, ndev: Int, devlist: ConstInt) -> ncclResult_t;
    fn ncclCommDestroy(comm: ncclComm_t) -> ncclResult_t;
    fn ncclCommAbort(comm: ncclComm_t) -> ncclResult_t;
    fn ncclAllReduce(
        sendbuff: ConstVoid, recvbuff: MutVoid, count: size_t, datatype: ncclDataType_t, op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t;
    fn ncclAllGather(
        sendbuff: ConstVoid, recvbuff: MutVoid, sendcount: size_t, datatype: ncclDataType_t, comm: ncclComm_t, stream: cudaStream_t
    ) -> ncclResult_t;
}
