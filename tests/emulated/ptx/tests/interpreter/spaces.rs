//! Parameters, shared memory and vectors.

use emulated_ptx::Module;
use emulated_simt::{Place, Region, Traffic};

use crate::support::*;

const TILE: &str = ".shared .align 16 .b8 tile[16]; .shared .u32 next;
    mov.u32 %r1, tile; mad.lo.u32 %r1, %r0, 4, %r1;";

fn with_struct(bytes: usize, body: &str) -> Result<Module, String> {
    let text = format!(
        ".version 8.0 .target sm_70 .address_size 64 .shared .u64 outer;
         .entry k(.param .u32 small, .param .align 8 .b8 plan[{bytes}]) {{
         .reg .b32 %r<1>; .reg .b64 %rd<6>; {body} }}"
    );
    Module::parse(&text).map_err(|error| error.to_string())
}

#[test]
fn a_struct_is_read_by_name_by_register_and_generically() {
    let run = |body: &str| {
        let mut parameters: Vec<u64> = (0..512).collect();
        parameters[1] = START;
        let body = format!("ld.param.u64 %rd0, [plan]; mov.b64 %rd1, plan; {body}");
        let kernel = with_struct(4088, &body).unwrap().kernel("k").unwrap();
        assert_eq!(kernel.parameter_sizes(), [4, 4088]);
        let mut words = [0u64; 4];
        let host = words.as_mut_ptr().cast();
        let region = Region { start: START, len: 32, host, identity: 0, place: Place::Device };
        let outcome = kernel.run(1, 1, &parameters, &Words { region, is_writable: true });
        outcome.map(|traffic| (words, traffic.device_bytes)).map_err(|fault| fault.to_string())
    };
    let body = "ld.param.u64 %rd2, [plan+4080]; ld.param.u32 %rd3, [%rd1+8];
        cvta.param.u64 %rd1, %rd1; ld.v2.u64 {%rd4, %rd5}, [%rd1+32];
        st.shared.u64 [outer], %rd5; ld.shared.u64 %rd5, [outer];
        st.v2.u64 [%rd0], {%rd2, %rd3}; st.global.v2.b64 [%rd0+16], {%rd4, %rd5};";
    assert_eq!(run(body), Ok(([511, 2, 5, 6], 32)));
    for body in [
        "ld.param.u64 %rd2, [%rd1+4088];",
        "ld.param.u64 %rd2, [small];",
        "ld.u64 %rd2, [%rd1];",
        "cvta.param.u64 %rd1, %rd1; st.u64 [%rd1], 0;",
        "cvta.param.u64 %rd1, %rd1; ld.global.u64 %rd2, [%rd1];",
    ] {
        assert!(run(body).unwrap_err().ends_with("out of bounds"), "{body}");
    }
}

#[test]
fn what_a_device_has_no_room_for_is_refused() {
    assert!(with_struct(4089, "").unwrap_err().ends_with("over 4096 bytes of parameters"));
    let error = with_struct(8, ".shared .u32 big[12289];").unwrap_err();
    assert!(error.ends_with("over 49152 bytes of shared memory"), "{error}");
}

#[test]
fn shared_memory_starts_as_junk_and_is_no_traffic() {
    let body = format!(
        "{TILE} st.shared.u32 [%r1], %r0; bar.sync 0;
         cvta.shared.u64 %rd1, tile; ld.u32 %r2, [%rd1+12];
         cvta.to.shared.u64 %rd1, %rd1; ld.shared.u32 %r3, [%rd1+8]; add.u32 %r2, %r2, %r3;
         ld.shared.u32 %r3, [%r1]; add.u32 %r2, %r2, %r3;
         setp.eq.u32 %p0, %r0, 3; @%p0 ld.shared.u32 %r2, [next]; st.u32 [%rd0], %r2;"
    );
    let words = &mut [0; 4];
    assert_eq!(run(&body, 4, words, true), Ok(Traffic { device_bytes: 16, ..Traffic::default() }));
    assert_eq!(*words, [5, 6, 7, 0xdead_beef]);
    let overrun = run(&body, 5, words, true).unwrap_err().to_string();
    assert!(overrun.contains("thread 4") && overrun.ends_with("out of bounds"), "{overrun}");
}

#[test]
fn only_a_barrier_orders_two_threads_in_shared_memory() {
    let (own_write, all_read) = ("st.shared.u32 [%r1], %r0;", "ld.shared.u32 %r2, [tile];");
    for (first, second, says) in [
        (own_write, all_read, "thread's write"),
        (all_read, own_write, "thread's read"),
        (own_write, "st.shared.u8 [%r1+5], %r0;", "thread's write"),
    ] {
        let run = |between| run(&format!("{TILE} {first} {between} {second}"), 2, &mut [], true);
        assert!(run("").unwrap_err().to_string().contains(says), "{first} {second}");
        run("bar.sync 0;").unwrap();
    }
    let all_write = run(&format!("{TILE} st.shared.u32 [next], %r0;"), 2, &mut [], true);
    assert!(all_write.unwrap_err().to_string().ends_with("a data race"));
    run(&format!("{TILE} {own_write} ld.shared.u32 %r2, [%r1]; {own_write}"), 4, &mut [], true)
        .unwrap();
}

#[test]
fn a_strong_vector_moves_both_elements_and_is_aligned_as_a_whole() {
    let mut words = [0u64; 4];
    let host = words.as_mut_ptr().cast();
    let region = Region { start: START, len: 32, host, identity: 0, place: Place::Device };
    let run = |body: &str| {
        let kernel = parse(body).unwrap().kernel("k").unwrap();
        kernel.run(1, 1, &[START], &Words { region, is_writable: true })
    };
    run("st.relaxed.sys.global.v2.u64 [%rd0], {1, 2}; ld.relaxed.gpu.v2.u64 {%rd1, %rd2}, [%rd0];
         st.relaxed.gpu.global.u64 [%rd0+16], %rd2; ld.relaxed.sys.global.u32 %r1, [%rd0];
         st.relaxed.gpu.u32 [%rd0+28], %r1;")
    .unwrap();
    let fault = run("ld.relaxed.sys.v2.u64 {%rd1, %rd2}, [%rd0+8];").unwrap_err();
    assert!(fault.to_string().ends_with("16 bytes at 0x1008 is misaligned"), "{fault}");
    assert_eq!(words, [1, 2, 2, 1 << 32]);
}
