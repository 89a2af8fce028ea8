//! Small kernels with one fault each. These need no toolchain.

use hilt_cuda_sim::{Global, Launch, Module, TensorMap};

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
    let launch =
        Launch { grid: [1; 3], block: [64, 1, 1], shared: 0, overlaps: false, parameters: &[&address.to_le_bytes()] };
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

#[test]
fn a_tensor_map_is_held_to_the_drivers_limits() {
    let sound = TensorMap {
        data_type: 9,
        address: 4096,
        sizes: vec![128, 7],
        strides: vec![256],
        box_sizes: vec![64, 256],
        element_strides: vec![1, 1],
        interleave: 0,
        swizzle: 3,
        l2_promotion: 3,
        fill: 0,
    };
    sound.encode().unwrap();
    for (map, rule) in [
        (TensorMap { address: 4104, ..sound.clone() }, "address"),
        (TensorMap { sizes: vec![128, 0], ..sound.clone() }, "sizes must be from 1 to 2^32"),
        (TensorMap { strides: vec![264], ..sound.clone() }, "multiples of 16"),
        (TensorMap { strides: vec![1 << 40], ..sound.clone() }, "below 2^40"),
        (TensorMap { strides: vec![128], ..sound.clone() }, "span its dimension"),
        (TensorMap { box_sizes: vec![64, 257], ..sound.clone() }, "from 1 to 256"),
        (TensorMap { box_sizes: vec![4, 8], ..sound.clone() }, "multiple of 16 bytes"),
        (TensorMap { box_sizes: vec![128, 8], ..sound.clone() }, "swizzle's span"),
        (TensorMap { element_strides: vec![1, 9], ..sound.clone() }, "from 1 to 8"),
    ] {
        let error = map.encode().unwrap_err();
        assert!(error.contains(rule), "{map:?}: {error}");
    }
}

/// Runs kernels of one thread in turn, each overlapping the last. In them `%rd0` is a word of global memory.
fn run_overlapped(bodies: &[String]) -> Result<(), String> {
    let mut global = Global::default();
    let address = global.alloc(4).unwrap().to_le_bytes();
    bodies.iter().try_for_each(|body| {
        let source = format!(
            ".version 9.0 .target sm_90a .address_size 64 .visible .entry k(.param .u64 at) {{
            .reg .b32 %r<1>; .reg .b64 %rd<1>; ld.param.u64 %rd0, [at]; {body} }}"
        );
        let launch = Launch { grid: [1; 3], block: [1; 3], shared: 0, overlaps: true, parameters: &[&address] };
        launch.run(&Module::parse(&source)?.kernel("k").unwrap(), &mut global)
    })
}

#[test]
fn a_kernel_that_starts_early_may_touch_only_what_is_settled() {
    let (wait, go) = ("griddepcontrol.wait;", "griddepcontrol.launch_dependents;");
    let (load, store) = ("ld.global.u32 %r0, [%rd0];", "st.global.u32 [%rd0], 1;");
    let (writer, early_reader) = (format!("{wait} {store}"), format!("{load} {wait}"));
    run_overlapped(&[early_reader.clone(), writer.clone(), format!("{wait} {load}")]).unwrap();
    // The one in the middle lets the reader start only once the writer has ended.
    run_overlapped(&[writer.clone(), format!("{wait} {go}"), early_reader.clone()]).unwrap();
    for bodies in [
        vec![writer.clone(), early_reader.clone()],
        vec![writer, format!("{go} {wait}"), early_reader],
        vec![format!("{store} {wait}")],
        vec!["ret;".into()],
    ] {
        assert!(run_overlapped(&bodies).unwrap_err().contains("missing griddepcontrol.wait"), "{bodies:?}");
    }
}
