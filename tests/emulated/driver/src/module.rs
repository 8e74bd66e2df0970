//! Modules, whose kernels are loaded lazily.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::sync::{Arc, Mutex};

use emulated_machine::{Handles, lock};
use emulated_simt::Kernel;

use crate::context::Context;
use crate::error::{Error, Result, require};
use crate::out::Out;
use crate::vendor::Code;

struct Module {
    context: Arc<Context>,
    code: Code,
    /// The handles of the functions that have been loaded.
    loaded: Mutex<HashMap<String, usize>>,
}

pub struct Function {
    pub context: Arc<Context>,
    pub kernel: Kernel,
    module: usize,
}

static MODULES: Handles<Module> = Handles::new();
pub static FUNCTIONS: Handles<Function> = Handles::new();

/// Loading waits for the context's work.
pub fn load(out: Out<usize>, code: Code) -> Result {
    let context = Context::current()?;
    context.synchronize()?;
    out.fill(|| Ok(MODULES.insert(Module { context, code, loaded: Mutex::default() })))
}

/// The first request for a function loads it, which waits for the context's work.
///
/// # Safety
///
/// `name` is null or a C string.
pub unsafe fn get_function(out: Out<usize>, handle: usize, name: *const c_char) -> Result {
    Context::current()?;
    let module = MODULES.get(handle)?;
    require(!name.is_null(), Error::INVALID_VALUE)?;
    // SAFETY: The caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
    let kernel = (module.code)(&name).ok_or(Error::NOT_FOUND)?;
    if !lock(&module.loaded).contains_key(&name) {
        module.context.synchronize()?;
    }
    let function = Function { context: module.context.clone(), kernel, module: handle };
    out.set(*lock(&module.loaded).entry(name).or_insert_with(|| FUNCTIONS.insert(function)))
}

pub fn unload(handle: usize) -> Result {
    let context = Context::current()?;
    require(Arc::ptr_eq(&MODULES.get(handle)?.context, &context), Error::INVALID_CONTEXT)?;
    context.synchronize()?;
    MODULES.remove(handle)?;
    FUNCTIONS.retain(|function| function.module != handle);
    Ok(())
}

pub fn reclaim(context: usize) {
    MODULES.retain(|module| module.context.handle() != context);
    FUNCTIONS.retain(|function| function.context.handle() != context);
}
