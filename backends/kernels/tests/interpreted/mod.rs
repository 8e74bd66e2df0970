//! Runs a kernel in an interpreter. The test that includes this supplies `find_kernel`.

use std::cell::RefCell;
use std::ffi::CStr;
use std::ops::Range;

use anyccl_kernels::{GROUP_SIZE, Launch, SpirvModule};
use emulated_simt::{Memory, Place, Region};

thread_local! {
    static ALLOCATIONS: RefCell<Vec<Range<u64>>> = const { RefCell::new(Vec::new()) };
}

pub fn shared_memory(bytes: usize) -> &'static mut [u8] {
    let memory = vec![0; bytes + 16].leak();
    let skipped = memory.as_ptr().align_offset(16);
    let memory = &mut memory[skipped..][..bytes];
    let start = memory.as_mut_ptr() as u64;
    ALLOCATIONS.with_borrow_mut(|all| all.push(start..start + bytes as u64));
    memory
}

struct Shared;

// SAFETY: the allocations are never freed.
unsafe impl Memory for Shared {
    fn resolve(&self, address: u64, _write: bool) -> Option<Region> {
        let Range { start, end } =
            ALLOCATIONS.with_borrow(|all| all.iter().find(|it| it.contains(&address)).cloned())?;
        Some(Region {
            start,
            len: end - start,
            host: start as *mut u8,
            identity: start.into(),
            place: Place::Host,
        })
    }
}

pub struct Kernel(emulated_simt::Kernel);

impl Kernel {
    pub fn new(_: SpirvModule, name: &CStr) -> Self {
        Self(crate::find_kernel(name.to_str().unwrap()).unwrap())
    }

    /// # Safety
    ///
    /// Nothing else is using the [`shared_memory`] that `launch` names.
    pub unsafe fn run(&mut self, launch: &Launch) {
        self.0.run(launch.groups, GROUP_SIZE, &launch.arguments, &Shared).unwrap();
    }
}
