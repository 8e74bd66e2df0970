//! Builds and runs a kernel around a few instructions.

use emulated_ptx::{Module, ParseError};
use emulated_simt::{Fault, Memory, Place, Region, Traffic};

pub const START: u64 = 0x1000;
pub const BODY_LINE: u32 = 4;

/// `body` finds its thread in `%r0`, and in `%rd0` the parameter plus four bytes for each thread.
pub fn parse(body: &str) -> Result<Module, ParseError> {
    Module::parse(&format!(
        ".version 8.0 .target sm_70 .address_size 64 .visible .entry k(.param .u64 start) {{
         .reg .pred %p<2>; .reg .b16 %rs<2>; .reg .b32 %r<4>; .reg .f32 %f<2>; .reg .b64 %rd<4>;
         mov.u32 %r0, %tid.x; mul.wide.u32 %rd1, %r0, 4; ld.param.u64 %rd0, [start]; \
         add.s64 %rd0, %rd0, %rd1;
         {body}
         ret; }}"
    ))
}

pub struct Words {
    pub region: Region,
    pub is_writable: bool,
}

// SAFETY: `run` keeps the words for longer than the launch.
unsafe impl Memory for Words {
    fn resolve(&self, _address: u64, write: bool) -> Option<Region> {
        (self.is_writable || !write).then_some(self.region)
    }

    fn clock(&self) -> u64 {
        7 << 32 | 9
    }
}

pub fn run(
    body: &str,
    threads: u32,
    words: &mut [u32],
    is_writable: bool,
) -> Result<Traffic, Fault> {
    let (len, host) = (size_of_val(words) as u64, words.as_mut_ptr().cast());
    let region = Region { start: START, len, host, identity: 0, place: Place::Device };
    let kernel = parse(body).unwrap().kernel("k").unwrap();
    kernel.run(1, threads, &[START], &Words { region, is_writable })
}
