//! Drivers that cannot be used, and calls that fail.

use std::sync::atomic::Ordering::{Acquire, Release};

use anyccl_hal::{Backend, DataType, Result};
use anyccl_xpu::XpuBackend;
use level_zero_sys::{ZE_RESULT_ERROR_DEVICE_LOST, ZE_RESULT_ERROR_UNKNOWN};

use crate::rig::Rig;
use crate::{RELAYED, assert_error, until, with};

#[test]
fn an_unusable_driver_says_why() {
    let version_1_2 = 0x1_0002.to_string();
    for (setting, cause) in [
        (("EMULATED_DRIVER_VERSION", &*version_1_2), "too old: it has version 1.2"),
        (("EMULATED_DEVICES", "0"), "no GPU"),
        (("ZE_ENABLE_ALT_DRIVERS", "libze_absent.so"), "no GPU with a working driver"),
    ] {
        with(&[setting], || {
            assert_error(XpuBackend::new().devices(), &["Unavailable", cause]);
            assert_error(XpuBackend::new().open(0), &["Unavailable", cause]);
            Ok(())
        });
    }
}

/// Makes every call that the backend has.
fn everything() -> Result<()> {
    let mut owner = Rig::open(0)?;
    owner.map(0)?;
    let mut rig = Rig::open(1)?;
    let (twos, mapped, counter) = (owner.filled(2)?, rig.map(1)?, rig.counter()?);
    let imported = rig.import(&owner.export(twos)?)?;
    // SAFETY: the rig keeps the stream.
    unsafe { rig.device.lend_stream(rig.stream) }?;
    rig.wait(counter, 1)?;
    rig.sum(DataType::U8, &[[mapped; 8].as_slice(), &[imported]].concat(), imported)?;
    rig.signal(counter, 2)?;
    counter.store(1, Release);
    assert_eq!((rig.read(imported)?, counter.load(Acquire)), (10, 2));
    rig.release().and(owner.release())
}

/// The names of the loader's functions that are not optional.
fn required_calls() -> impl Iterator<Item = &'static str> {
    let source = include_str!("../../../level-zero-sys/src/functions.rs");
    let required = source.split_once("newer {").unwrap().0;
    required.split("fn ").skip(1).map(|rest| rest.split_once('(').unwrap().0)
}

fn failing(call: &str, nth: u32, expected: &[&str]) {
    let failure = format!("{call}:{nth}:{ZE_RESULT_ERROR_UNKNOWN}");
    // What the driver refuses to take back is lost.
    let gives_back = ["Destroy", "Free"].iter().any(|verb| call.contains(verb));
    let leaks = if gives_back { "ignore" } else { "fail" };
    // Only the relay signals events.
    let release = if call == "zeEventHostSignal" { RELAYED.1 } else { "26.31" };
    with(&[("EMULATED_FAIL", &failure), ("EMULATED_LEAKS", leaks), (RELAYED.0, release)], || {
        if expected.is_empty() {
            return everything();
        }
        assert_error(everything(), expected);
        Ok(())
    });
}

#[test]
fn any_call_may_fail() {
    assert!(required_calls().count() > 40);
    let intels = ["zexCommandListAppendWaitOnMemory", "zexCommandListAppendWriteToMemory"];
    for call in required_calls().chain(intels) {
        match call {
            "zeDriverGetExtensionFunctionAddress" => failing(call, 1, &["cannot map host memory"]),
            // The loader reports a code of its own.
            "zeInit" => failing(call, 1, &["Unavailable", call]),
            // It matters only if it says that the device is lost.
            "zeDeviceGetStatus" => failing(call, 1, &[]),
            // Nothing depends on these, and there is nobody to tell.
            _ if call.contains("Destroy") || call.contains("BuildLog") => failing(call, 1, &[]),
            _ => failing(call, 1, &[call, "ZE_RESULT_ERROR_UNKNOWN"]),
        }
    }
}

#[test]
fn a_failure_halfway_leaves_nothing_behind() {
    for (call, last) in [
        ("zeCommandListAppendBarrier", 10),
        ("zeContextMakeMemoryResident", 2),
        ("zeEventCreate", 3),
        ("zeMemAllocHost", 2),
        ("zeModuleCreate", 3),
    ] {
        (2..=last).for_each(|nth| failing(call, nth, &[call]));
    }
}

#[test]
fn a_lost_device_fails_its_stream_and_signals_nothing() {
    let failure = format!("zeEventHostSignal:1:{ZE_RESULT_ERROR_DEVICE_LOST}");
    with(&[RELAYED, ("EMULATED_FAIL", &failure)], || {
        let mut rig = Rig::open(0)?;
        let (gate, mark) = (rig.counter()?, rig.counter()?);
        rig.wait(gate, 1)?;
        rig.wait(gate, 2)?;
        rig.signal(mark, 1)?;
        gate.store(1, Release);
        assert_error(rig.synchronize(), &["ZE_RESULT_ERROR_DEVICE_LOST"]);
        assert_error(rig.signal(mark, 2), &["ZE_RESULT_ERROR_DEVICE_LOST"]);
        assert_eq!(mark.load(Acquire), 0);
        Ok(())
    });
}

#[test]
fn a_hung_device_is_noticed_though_its_events_do_not_say_so() {
    let failure = format!("zeDeviceGetStatus:1:{ZE_RESULT_ERROR_DEVICE_LOST}");
    with(&[("EMULATED_FAIL", &failure)], || {
        let mut rig = Rig::open(0)?;
        let never = rig.counter()?;
        rig.wait(never, 1)?;
        // SAFETY: the rig keeps the stream.
        until(|| unsafe { rig.device.query_stream(rig.stream) }.is_err());
        assert_error(rig.synchronize(), &["zeDeviceGetStatus", "ZE_RESULT_ERROR_DEVICE_LOST"]);
        Ok(())
    });
}

#[test]
fn a_forked_child_is_refused_the_parents_driver() {
    with(&[], || {
        use anyccl_hal::Backend;
        let backend = anyccl_xpu::XpuBackend::new();
        backend.devices()?;
        let mut status = -1;
        // SAFETY: the child takes no lock, and runs no exit handler.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(match backend.devices() {
                    Err(error) if error.to_string().contains("forked") => 0,
                    _ => 1,
                }),
                child => libc::waitpid(child, &raw mut status, 0),
            };
        }
        assert_eq!(status, 0);
        backend.devices().map(drop)
    });
}
