//! Modules and launches.

use std::ffi::{CStr, CString};
use std::ptr::null_mut;

use CUjit_option::*;

use crate::support::*;

#[test]
fn a_kernel_runs_in_its_turn_and_is_counted() {
    passes(|| {
        start(0);
        let (kernel, stream, device) = (kernel(), stream(), allocate(16));
        let gate = Gate::holding(stream);
        cu!(launch(kernel, 3, device, stream));
        cu!(launch(kernel, 2, pinned(8), stream));
        for threads in [0, 1025] {
            cu!(launch(kernel, threads, device, stream) => CUDA_ERROR_INVALID_VALUE);
        }
        pause();
        assert_eq!(counter(c"kernels"), 0);
        gate.open();
        cu!(cuStreamSynchronize(stream));
        assert_eq!([c"kernels", c"device_bytes", c"host_bytes"].map(counter), [2, 12, 8]);
        assert_eq!(read(device), [0, 1, 2, 0xa5a5_a5a5]);
    });
}

#[test]
fn loading_waits_for_running_work() {
    passes(|| {
        start(0);
        let (stream, mut loaded) = (stream(), null_mut());
        Gate::holding(stream).blocks(|| loaded = module());
        let function = || _ = get!(out => cuModuleGetFunction(out, loaded, c"count".as_ptr()));
        Gate::holding(stream).blocks(function);
        let gate = Gate::holding(stream);
        function();
        cu!(cuModuleGetFunction(&mut null_mut(), loaded, c"x".as_ptr()) => CUDA_ERROR_NOT_FOUND);
        gate.blocks(|| cu!(cuModuleUnload(loaded)));
    });
}

#[test]
fn a_function_ends_with_its_module() {
    aborts("cuLaunchKernel: handle", || {
        start(0);
        let module = module();
        let kernel = get!(out => cuModuleGetFunction(out, module, c"count".as_ptr()));
        cu!(cuModuleUnload(module));
        cu!(launch(kernel, 1, allocate(4), LEGACY));
    });
}

#[test]
fn unusable_ptx_is_refused_with_a_log() {
    for (version, (from, to), result, says) in [
        ("11080", ("", ""), CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "8.0"),
        ("12060", ("8.0", "8.6"), CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "8.6"),
        ("12080", ("8.0", "8.7"), CUDA_SUCCESS, ""),
        ("12000", ("sm_70", "sm_100"), CUDA_ERROR_INVALID_PTX, "sm_100"),
        ("12000", ("ret;", "brkpt;"), CUDA_ERROR_INVALID_PTX, "line 6"),
    ] {
        passes_with(&[("EMULATED_DRIVER_VERSION", version)], || {
            start(0);
            let (text, mut log) = (CString::new(PTX.replace(from, to)).unwrap(), [0_u8; 200]);
            let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
            let mut values = [log.as_mut_ptr().cast(), log.len() as _];
            let (options, values) = (options.as_mut_ptr(), values.as_mut_ptr());
            cu!(cuModuleLoadDataEx(&mut null_mut(), text.as_ptr().cast(), 2, options, values) => result);
            let log = CStr::from_bytes_until_nul(&log).unwrap().to_string_lossy();
            assert!(log.contains(says), "{log}");
        });
    }
}

#[test]
fn an_illegal_address_fails_its_context_for_good() {
    passes(|| {
        start(1);
        let unaffected = stream();
        start(0);
        let (kernel, held, failing, mark) = (kernel(), stream(), stream(), Gate::new());
        let gate = Gate::holding(failing);
        Gate::holding(held);
        cu!(launch(kernel, 1, pageable(1) as _, failing));
        cu!(cuStreamWriteValue32_v2(failing, mark.address(), 1, 0));
        gate.open();
        cu!(cuStreamSynchronize(held) => CUDA_ERROR_ILLEGAL_ADDRESS);
        cu!(cuMemAlloc_v2(&mut 0, 1) => CUDA_ERROR_ILLEGAL_ADDRESS);
        start(1);
        cu!(cuStreamSynchronize(unaffected));
        pause();
        assert!(!mark.is_open());
        cu!(cuDevicePrimaryCtxReset_v2(0));
        start(0);
        allocate(1);
    });
}

#[test]
fn a_trap_fails_its_context_and_the_waits_of_other_streams() {
    passes(|| {
        start(0);
        let ptx = CString::new(PTX.replace("ret;", "trap;")).unwrap();
        let module = get!(out => cuModuleLoadData(out, ptx.as_ptr().cast()));
        let kernel = get!(out => cuModuleGetFunction(out, module, c"count".as_ptr()));
        let (held, failing, buffer) = (stream(), stream(), allocate(4));
        Gate::holding(held);
        cu!(launch(kernel, 1, buffer, failing));
        cu!(cuStreamSynchronize(held) => CUDA_ERROR_LAUNCH_FAILED);
        cu!(cuMemAlloc_v2(&mut 0, 1) => CUDA_ERROR_LAUNCH_FAILED);
    });
}

#[test]
fn what_hardware_might_miss_aborts() {
    let freed = || {
        let address = allocate(8);
        cu!(cuMemFree_v2(address));
        address
    };
    let cases: [(&str, &dyn Fn() -> CUdeviceptr); 5] = [
        ("thread 1: a write of 4 bytes", &|| allocate(4)),
        ("thread 1: a write of 4 bytes", &|| allocate(7)),
        ("thread 1: a write of 4 bytes", &|| pinned(4)),
        ("misaligned", &|| allocate(16) + 2),
        ("has been freed", &freed),
    ];
    for (says, address) in cases {
        aborts(says, || {
            start(0);
            cu!(launch(kernel(), 2, address(), LEGACY));
            cu!(cuCtxSynchronize());
        });
    }
}
