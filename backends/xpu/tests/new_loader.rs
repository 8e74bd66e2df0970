//! What only a newer loader than Debian 12's can do, on the emulated driver.

use std::env;

use anyccl_hal::{Backend, MemoryKind};
use anyccl_xpu::XpuBackend;
use level_zero_sys::*;

fn with(settings: &[(&str, &str)], body: impl FnOnce(Api)) {
    let folder = env::var("NEW_LOADER").expect("run this through ci/check-sycl");
    let settings = [&[("LD_LIBRARY_PATH", &*folder)], settings].concat();
    // SAFETY: that name is the loader's.
    emulated_scenario::passes_with(&settings, || body(unsafe { Api::load(LOADER) }.unwrap()));
}

/// Uses a device, and says whether the backend did so in the driver's default context.
fn works_in_the_default_context(api: &Api) -> bool {
    let device = XpuBackend::new().open(0).unwrap();
    let (memory, handles) = (
        device.allocate(1, MemoryKind::Device).unwrap(),
        XpuBackend::new().native_handles(0).unwrap(),
    );
    // SAFETY: nothing uses the memory, and the loader gave the driver's handle.
    unsafe {
        device.free(memory, MemoryKind::Device).unwrap();
        api.zeDriverGetDefaultContext.unwrap()(ze_driver_handle_t(handles.driver)).0
            == handles.context
    }
}

#[test]
fn the_default_context_is_taken() {
    with(&[], |api| assert!(works_in_the_default_context(&api)));
}

#[test]
fn but_not_from_a_loader_that_wraps_every_other_handle() {
    with(&[("ZE_ENABLE_LOADER_INTERCEPT", "1")], |api| {
        assert!(!works_in_the_default_context(&api));
    });
}

#[test]
fn gpus_are_found_after_another_library_has_asked_for_npus_alone() {
    const NPUS_ONLY: ze_init_flags_t = 2;
    with(&[], |api| {
        // SAFETY: anyone may initialise.
        assert_ne!(unsafe { (api.zeInit)(NPUS_ONLY) }, ZE_RESULT_SUCCESS);
        assert_eq!(XpuBackend::new().devices().unwrap().len(), 2);
        XpuBackend::new().open(0).unwrap();
    });
}
