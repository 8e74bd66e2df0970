//! What the interpreter refuses, and semantics that the shipped kernels do not show.

use emulated_ptx::Module;
use emulated_simt::{Fault, Place, Progress, Region, Scheduler, Traffic};

use crate::support::*;

#[test]
fn a_module_describes_itself() {
    let module = parse("").unwrap();
    assert_eq!((module.version, module.target), ((8, 0), 70));
    assert_eq!(module.kernel("k").unwrap().parameter_sizes(), [8]);
    assert!(module.kernel("other").is_none());
}

#[test]
fn what_is_unknown_or_ill_typed_is_refused_by_line() {
    for (body, cause) in [
        ("bar.sync 1;", "expected `0`"),
        ("add.f32 %f0, %f0, %f0;", "`add.f32` is not a supported"),
        ("add.rn.ftz.f32 %f0, %f0, %f0;", "`add.rn.ftz.f32` is not a supported"),
        ("cvt.sat.s16.s32 %rs0, %r0;", "`cvt.sat.s16.s32` is not a supported"),
        ("ld.local.u32 %r0, [%rd0];", "`ld.local.u32` is not a supported"),
        ("add.s32 %r4, %r0, 1;", "`%r4` is not a declared register"),
        ("add.s32 %r0, %rd0, 1;", "`%rd0` has the wrong type"),
        ("add.s32 %r0, %f0, 1;", "`%f0` has the wrong type"),
        ("add.s16 %r0, %rs0, 1;", "`%r0` has the wrong type"),
        ("@%r0 ret;", "`%r0` has the wrong type"),
        ("mov.f32 %f0, 1;", "`1` is no constant"),
        ("add.s32 %r0, %r0;", "expected `,`"),
        ("add.s32 %r0, %r0, 1, 2;", "expected `;`"),
        ("bra nowhere;", "`nowhere` is not defined"),
        ("twice: twice:", "`twice` is defined twice"),
        ("ld.param.u32 %r0, [start+8];", "ends before this offset"),
    ] {
        let error = parse(body).unwrap_err();
        assert!(error.line == BODY_LINE && error.problem.contains(cause), "{body}: {error}");
    }
    for text in ["", "\u{7f}ELF é", ".version 8.0 .target sm_70 .address_size 64 .entry k() {"] {
        assert!(Module::parse(text).is_err(), "{text}");
    }
}

#[test]
fn accesses_are_checked_and_counted() {
    let (load, store) = ("ld.global.u32 %r1, [%rd0];", "st.global.u32 [%rd0], %r0;");
    let words = &mut [0; 300];
    assert_eq!(
        run(store, 300, words, true),
        Ok(Traffic { device_bytes: 1200, ..Traffic::default() })
    );
    assert!(words.iter().copied().eq(0..300));
    assert!(run(load, 300, words, false).is_ok());

    for (body, threads, is_writable, message) in [
        (store, 301, true, "thread 300: a write of 4 bytes at 0x14b0 is out of bounds"),
        (store, 1, false, "thread 0: a write of 4 bytes at 0x1000 is out of bounds"),
        ("ld.global.u8 %r1, [%rd0+-1];", 1, true, "a read of 1 bytes at 0xfff is out of bounds"),
        ("ld.global.u64 %rd1, [%rd0];", 2, true, "a read of 8 bytes at 0x1004 is misaligned"),
        ("ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%rd0+8];", 1, true, "0x1008 is misaligned"),
        ("setp.eq.s32 %p0, %r0, 1; @%p0 bra.uni end; end:", 2, true, "branch diverges"),
        ("setp.eq.s32 %p0, %r0, 1; @%p0 bar.sync 0; bar.sync 0;", 2, true, "a barrier diverges"),
        ("atom.add.u64 %rd1, [%rd0], 1;", 1, false, "8 bytes at 0x1000 is out of bounds"),
    ] {
        let fault = run(body, threads, words, is_writable).unwrap_err().to_string();
        assert!(fault.starts_with("k, line 4, block 0") && fault.ends_with(message), "{fault}");
    }
    for threads in [0, 1025] {
        assert!(matches!(run("", threads, words, true), Err(Fault::Launch(_))));
    }
}

#[test]
fn threads_part_and_meet_again() {
    let collatz_steps = "
        add.s32 %r1, %r0, 1; mov.u32 %r2, 0;
        again: setp.eq.s32 %p0, %r1, 1; @%p0 bra done;
        and.b32 %r3, %r1, 1; setp.eq.s32 %p1, %r3, 0;
        @%p1 shr.u32 %r1, %r1, 1; @!%p1 mul.lo.s32 %r1, %r1, 3; @!%p1 add.s32 %r1, %r1, 1;
        add.s32 %r2, %r2, 1; bra.uni again;
        done: st.global.u32 [%rd0], %r2;";
    let words = &mut [0; 600];
    run(collatz_steps, 600, words, true).unwrap();
    let next = |&n: &u32| (n > 1).then_some(if n % 2 == 0 { n / 2 } else { 3 * n + 1 });
    for (start, steps) in (1..).zip(words) {
        assert_eq!(*steps as usize, std::iter::successors(Some(start), next).count() - 1);
    }
}

#[test]
fn a_barrier_holds_threads_that_would_otherwise_run_first() {
    let read_what_thread_0_writes = "
        ld.param.u64 %rd2, [start]; setp.eq.s32 %p0, %r0, 0; @%p0 bra write;
        meet: bar.sync 0; ld.u32 %r1, [%rd2]; st.u32 [%rd0], %r1; ret;
        write: mov.u32 %r1, 7; st.u32 [%rd2], %r1; bra meet;";
    let words = &mut [0; 257];
    run(read_what_thread_0_writes, 256, words, true).unwrap();
    assert_eq!(words[..256], [7; 256]);
    assert!(matches!(run(read_what_thread_0_writes, 257, words, true), Err(Fault::Launch(_))));
}

#[test]
fn only_a_kernel_that_polls_may_wait() {
    let may_wait = |body| parse(body).unwrap().kernel("k").unwrap().may_wait();
    assert!(may_wait("ld.volatile.u64 %rd1, [%rd0];") && !may_wait("ld.u64 %rd1, [%rd0];"));
}

#[test]
fn edges_follow_the_instruction_set() {
    for (body, expected) in [
        ("shl.b32 %r1, 1, 32;", 0),
        ("shr.s32 %r1, -2, 99;", u32::MAX),
        ("mad.lo.s32 %r1, 0x40000001, 4, -1;", 3),
        ("mul.wide.s32 %rd1, -1, 2; shr.u64 %rd1, %rd1, 32; cvt.u32.u64 %r1, %rd1;", u32::MAX),
        (
            "mov.u64 %rd1, 0x180000000; cvt.s64.s32 %rd1, %rd1; shr.u64 %rd1, %rd1, 32; \
          cvt.u32.u64 %r1, %rd1;",
            u32::MAX,
        ),
        ("not.b32 %r1, 1;", u32::MAX - 1),
        ("div.s32 %r1, -2147483648, -1;", 1 << 31),
        ("prmt.b32 %r1, 0x33228100, 0x77665544, 0x9f41;", 0xff00_4481),
        ("bfi.b64 %rd1, -1, 0, 60, 8; shr.u64 %rd1, %rd1, 32; cvt.u32.u64 %r1, %rd1;", 0xf000_0000),
        ("bfi.b32 %r1, 5, -1, 30, 8;", 0x7fff_ffff),
        ("bfe.u32 %r1, 0xf0000000, 28, 8;", 15),
        ("bfe.s32 %r1, 0x180, 4, 4;", -8_i32 as u32),
        ("bfe.s32 %r1, -1, 4, 1; bfe.s32 %r2, -1, 4, 0; add.s32 %r1, %r1, %r2;", u32::MAX),
        ("mul.hi.s32 %r1, -2, 3;", u32::MAX),
        ("mul.hi.u64 %rd1, -1, -1; cvt.u32.u64 %r1, %rd1;", u32::MAX - 1),
        ("mul.wide.u16 %r1, 0xffff, 0xffff;", 0xfffe_0001),
        ("mad.wide.s32 %rd1, -2, 3, 7; cvt.u32.u64 %r1, %rd1;", 1),
        ("rem.s32 %r1, -7, 4;", -3_i32 as u32),
        ("shf.r.wrap.b32 %r1, 0x10, 1, 36;", 0x1000_0001),
        ("shf.r.clamp.b32 %r1, 0x10, 1, 36;", 1),
        ("shf.l.wrap.b32 %r1, 0x80000000, 1, 33;", 3),
        ("popc.b64 %r1, -1;", 64),
        ("brev.b32 %r1, 8; bfind.shiftamt.u32 %r1, %r1;", 3),
        ("bfind.u64 %r1, 0;", u32::MAX),
        ("mov.u64 %rd1, 0x180; cvt.s32.s8 %r1, %rd1;", -128_i32 as u32),
        ("mov.b32 {%rs0, %rs1}, 0x80010002; mov.b32 %r1, {%rs1, %rs0};", 0x0002_8001),
        ("mov.b64 %rd1, {3, 4}; mov.b64 {%r2, %r1}, %rd1;", 4),
        ("mov.u32 %r1, %clock;", 9),
        ("mov.u64 %rd1, %clock64; mov.b64 {%r2, %r1}, %rd1;", 7),
        ("setp.eq.u32 %p0, 0, 0; bar.red.or.pred %p1, 0, %p0; selp.u32 %r1, 1, 2, %p1;", 1),
        ("setp.eq.u32 %p0, 0, 1; bar.red.or.pred %p1, 0, %p0; selp.u32 %r1, 1, 2, %p1;", 2),
        ("st.u32 [%rd0], -1; ld.s8 %rd1, [%rd0]; mov.b64 {%r2, %r1}, %rd1;", u32::MAX),
        ("st.u32 [%rd0], -1; ld.u32 %rd1, [%rd0]; mov.b64 {%r2, %r1}, %rd1;", 0),
        ("mov.u64 %rd1, 0x1ff; st.u8 [%rd0], %rd1; ld.u16 %r1, [%rd0];", 0xff),
        ("cvt.s16.u32 %r1, 0x18000;", 0xffff_8000),
        ("add.rn.f32 %r1, 0fFFC00001, 0f00000000;", 0x7fff_ffff),
        ("mul.rn.f32 %r1, 0f00000003, 0f3F000000;", 2),
    ] {
        let word = &mut [0];
        run(&format!("{body} st.global.u32 [%rd0], %r1;"), 1, word, true).unwrap();
        assert_eq!(word[0], expected, "{body}");
    }
}

/// Block 1 writes a word and raises a flag. Block 0 waits for that, and copies the word.
fn hand_over(release: &str, acquire: &str, seed: u64, capacity: usize) -> Result<u32, String> {
    let body = format!(
        "mov.u32 %r1, %ctaid.x; setp.eq.s32 %p0, %r1, 0; @%p0 bra reader;
         mov.u32 %r1, 7; st.u32 [%rd0+8], %r1; {release} st.relaxed.gpu.u64 [%rd0], 1; ret;
         reader: nanosleep.u32 1; ld.relaxed.gpu.u64 %rd1, [%rd0];
         setp.eq.s64 %p0, %rd1, 0; @%p0 bra reader;
         {acquire} ld.u32 %r1, [%rd0+8]; st.u32 [%rd0+12], %r1;"
    );
    let mut words = [0u64; 2];
    let host = words.as_mut_ptr().cast();
    let region = Region { start: START, len: 16, host, identity: 0, place: Place::Device };
    let (kernel, memory) = (parse(&body).unwrap().kernel("k"), Words { region, is_writable: true });
    let scheduler = Scheduler::new(seed, capacity);
    let mut run = scheduler.launch(&kernel.unwrap(), 0, (2, 1), vec![START], memory).unwrap();
    for _ in 0..100 {
        if let Progress::Ended(_) = run.advance().map_err(|fault| fault.to_string())? {
            return Ok((words[1] >> 32) as u32);
        }
    }
    Err("it never ends".into())
}

#[test]
fn blocks_that_fit_run_side_by_side_and_a_missing_fence_is_a_race() {
    let fence = "fence.acq_rel.gpu;";
    for seed in 0..20 {
        assert_eq!(hand_over(fence, fence, seed, 2), Ok(7));
        assert_eq!(hand_over(fence, fence, seed, 1), Err("it never ends".into()));
        for (release, acquire) in [("", fence), (fence, "")] {
            let race = hand_over(release, acquire, seed, 2).unwrap_err();
            assert!(race.ends_with("line 5 with no release and acquire: a data race"), "{race}");
        }
    }
}

#[test]
fn a_missing_barrier_is_a_race_and_a_vote_reaches_every_thread() {
    let run = |between: &str| {
        let body = format!(
            "ld.volatile.u64 %rd1, [%rd2]; st.u32 [%rd0+8], %r0; setp.lt.u32 %p0, %r0, 2; {between}
             ld.u32 %r1, [%rd2+8]; selp.u32 %r1, 1, 5, %p1; st.u32 [%rd0+16], %r1;"
        );
        let kernel = parse(&format!("ld.param.u64 %rd2, [start]; {body}")).unwrap().kernel("k");
        let mut words = [0u64; 3];
        let host = words.as_mut_ptr().cast();
        let region = Region { start: START, len: 24, host, identity: 0, place: Place::Device };
        let (scheduler, memory) = (Scheduler::new(0, 1), Words { region, is_writable: true });
        let mut run = scheduler.launch(&kernel.unwrap(), 0, (1, 2), vec![START], memory).unwrap();
        while !matches!(run.advance()?, Progress::Ended(_)) {}
        Ok::<_, Fault>(words[2])
    };
    assert!(run("").unwrap_err().to_string().ends_with("with no barrier: a data race"));
    assert_eq!(run("bar.red.and.pred %p1, 0, %p0;"), Ok(1 << 32 | 1));
    assert_eq!(run("setp.eq.u32 %p0, %r0, 0; bar.red.and.pred %p1, 0, %p0;"), Ok(5 << 32 | 5));
}
