//! Small kernels with one fault each. These need no toolchain.

use hilt_cuda_sim::{Global, Launch, Module};

/// Runs two warps of `body`, in which `%r0` is the thread, `%r1` its word of `words`, and `%rd0` its word of the
/// output. Gives the output.
fn run(body: &str) -> Result<Vec<u32>, String> {
    let source = format!(
        ".version 9.0\n.target sm_80\n.address_size 64\n.visible .entry k(.param .u64 out) .maxntid 64, 1, 1 {{
        .reg .pred %p<2>; .reg .b32 %r<4>; .reg .b64 %rd<2>; .shared .align 16 .b8 words[256];
        mov.u32 %r0, %tid.x; mad.lo.u32 %r1, %r0, 4, words; ld.param.u64 %rd0, [out]; mad.wide.u32 %rd0, %r0, 4, %rd0;
        setp.lt.u32 %p0, %r0, 32; setp.lt.u32 %p1, %r0, 7;\n{body}\n}}"
    );
    let (mut global, mut out) = (Global::default(), [0; 256]);
    let address = global.alloc(out.len()).unwrap();
    let launch = Launch { grid: [1; 3], block: [64, 1, 1], shared: 0, parameters: &[&address.to_le_bytes()] };
    launch.run(&Module::parse(&source)?.kernel("k").unwrap(), &mut global)?;
    global.read(address, &mut out)?;
    Ok(out.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect())
}

const SWAP: &str =
    "st.shared.u32 [%r1], %r0; bar.sync 0; xor.b32 %r1, %r1, 128; ld.shared.u32 %r2, [%r1]; st.global.u32 [%rd0], %r2;";

#[test]
fn sound_kernels_run() {
    assert_eq!(run(SWAP).unwrap(), Vec::from_iter((0..64).map(|thread| thread ^ 32)));
    assert_eq!(run("ret;").unwrap(), [u32::MAX; 64]);
    // Some lanes go round by later code, and the shuffle waits for them.
    let detour = "@%p1 bra LATE; BACK: shfl.sync.idx.b32 %r2, %r0, 3, 31, -1; st.global.u32 [%rd0], %r2; ret; LATE: add.u32 %r0, %r0, 100; bra BACK;";
    assert_eq!(run(detour).unwrap(), [[103; 32], [35; 32]].concat());
}

#[test]
fn each_fault_is_named() {
    let copy = "cp.async.ca.shared.global [%r1], [%rd0], 4; cp.async.commit_group;";
    for (body, fault) in [
        (SWAP.replace("bar.sync 0;", ""), "race"),
        (format!("{SWAP} xor.b32 %r1, %r1, 128; st.shared.u32 [%r1], 0;"), "race"),
        (format!("{copy} ld.shared.u32 %r2, [%r1];"), "missing wait"),
        (format!("{copy} cp.async.wait_group 0; ld.shared.u32 %r2, [words];"), "race"),
        ("st.global.u32 [%rd0+4], 0;".into(), "out of bounds"),
        ("st.shared.u32 [%r1+-4], 0;".into(), "out of bounds"),
        ("ld.global.v2.u32 {%r2, %r3}, [%rd0];".into(), "misaligned"),
        ("@%p0 bra ONE; bar.sync 0; ret; ONE: bar.sync 1;".into(), "deadlock"),
        ("@%p1 bra ONE; bar.sync 0; ret; ONE: shfl.sync.idx.b32 %r2, %r0, 0, 31, -1;".into(), "deadlock"),
        ("SPIN: bra SPIN;".into(), "never ends"),
        ("add.sat.s32 %r2, %r0, 1;".into(), "unknown instruction `add.sat.s32`"),
        ("ld.volatile.global.u32 %r2, [%rd0];".into(), "unknown instruction"),
        (".local .b8 stack[8];".into(), "unknown directive"),
        (".shared .b8 more[50000]; mov.u32 %r2, more;".into(), "invalid launch"),
    ] {
        let error = run(&body).unwrap_err();
        assert!(error.contains(fault), "{body}: {error}");
    }
}
