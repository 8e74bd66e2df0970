//! Loading a code object.

use std::sync::Arc;

use emulated_amdgpu::{CHIP, LoadError, Module};
use emulated_driver::driver::dropped_fence;
use emulated_driver::error::{Error, Result, require};
use emulated_driver::vendor::Code;
use emulated_machine::violation;
use emulated_simt::interpreter::{Block, Group, Program, Signature};
use emulated_simt::{Kernel, MOST_THREADS};

use crate::settings::settings;

/// Another chip than the interpreter's loads its own code, but cannot run it.
///
/// # Safety
///
/// `image` is null or a code object.
pub unsafe fn read(image: *const u8) -> Result<Code> {
    require(!image.is_null(), Error::INVALID_VALUE)?;
    // SAFETY: The caller's promise.
    let loaded = unsafe { Module::image(image) }.and_then(|it| Module::load(it, dropped_fence()));
    let chip = &*settings().chip;
    match loaded {
        Ok(module) if chip == CHIP => Ok(Box::new(move |name| module.kernel(name))),
        Err(LoadError::OtherChip(target)) if target == chip => Ok(Box::new(|_| Some(unrunnable()))),
        Err(LoadError::Invalid(why)) => Err(Error::INVALID_IMAGE.because(why)),
        _ => Err(Error::NO_BINARY_FOR_GPU),
    }
}

fn unrunnable() -> Kernel {
    struct Unrunnable;

    impl Program for Unrunnable {
        fn block(self: Arc<Self>, _: Group) -> Box<dyn Block> {
            violation(format!("only {CHIP} runs kernels"))
        }
    }
    let (name, parameter_sizes) = (settings().chip.clone(), Vec::new());
    let signature =
        Signature { name, parameter_sizes, may_wait: false, most_threads: MOST_THREADS, warp: 32 };
    Kernel::new(signature, Unrunnable)
}
