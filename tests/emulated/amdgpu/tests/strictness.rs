//! What the interpreter refuses. Each test writes a few instructions over a shipped kernel's first ones.

use std::ops::Range;

use anyccl_kernels::CodeObjects;
use elf::endian::LittleEndian;
use emulated_amdgpu::{LoadError, Module};
use emulated_simt::{Fault, Memory, Place, Region};

/// `s_load_dwordx2 s[4:5], s[0:1], 0`, `s_waitcnt lgkmcnt(0)` and `v_lshlrev_b32 v1, 2, v0`. So each
/// thread has a word of the first argument's buffer.
const PROLOGUE: &[u32] = &[0xc006_0100, 0, 0xbf8c_c07f, 0x2402_0082];
/// `global_load_dword v2, v1, s[4:5]`, and the same to `v3`.
const LOAD_V2: &[u32] = &[0xdc50_8000, 0x0204_0001];
const LOAD_V3: &[u32] = &[0xdc50_8000, 0x0304_0001];
/// `global_store_dword v1, v2, s[4:5]`, and the same from `v0`: plainly, strongly, and so at offset 2.
const STORE_V2: &[u32] = &[0xdc70_8000, 0x0004_0201];
const STORE_V0: &[u32] = &[0xdc70_8000, 0x0004_0001];
const SIGNAL_V0: &[u32] = &[0xde71_8000, 0x0004_0001];
const SIGNAL_V0_AT_2: &[u32] = &[0xde71_8002, 0x0004_0001];
/// `s_waitcnt vmcnt(0)` and `vmcnt(1)`.
const WAIT_FOR_ALL: &[u32] = &[0xbf8c_0f70];
const WAIT_FOR_ALL_BUT_ONE: &[u32] = &[0xbf8c_0f71];
/// `buffer_wbl2 sc0 sc1`.
const WRITE_BACK: &[u32] = &[0xe0a0_c000, 0];
const BARRIER: &[u32] = &[0xbf8a_0000];
const END: &[u32] = &[0xbf81_0000];
const NOP: u32 = 0xbf80_0000;

const THREADS: usize = 256;
const START: u64 = 0x1000;

fn objects(chip: &str) -> CodeObjects {
    CodeObjects::for_chip(chip).unwrap()
}

/// The executor's address, and its place in the file.
fn text() -> (u64, Range<usize>) {
    let file = elf::ElfBytes::<LittleEndian>::minimal_parse(objects("gfx942").executor).unwrap();
    let text = file.section_header_by_name(".text").unwrap().unwrap();
    (text.sh_addr, text.sh_offset as usize..(text.sh_offset + text.sh_size) as usize)
}

fn load(body: &[&[u32]]) -> Result<Module, LoadError> {
    let mut image = objects("gfx942").executor.to_vec();
    let words = [PROLOGUE, &body.concat(), END].concat().into_iter().chain(std::iter::repeat(NOP));
    for (to, word) in image[text().1].as_chunks_mut().0.iter_mut().zip(words) {
        *to = word.to_le_bytes();
    }
    Module::load(&image, None)
}

struct Words(Region);

// SAFETY: `run` keeps the words for longer than the launch.
unsafe impl Memory for Words {
    fn resolve(&self, _address: u64, _write: bool) -> Option<Region> {
        Some(self.0)
    }
}

/// Gives what `count` words, which were all 7, hold afterwards.
fn run(body: &[&[u32]], count: usize) -> Result<Vec<u32>, Fault> {
    let kernel = load(body).unwrap().kernel("run_kernel_plans").unwrap();
    let mut parameters = vec![0; kernel.parameter_sizes()[0] / 8];
    parameters[0] = START;
    let mut words = vec![7; count];
    let (len, host) = (4 * count as u64, words.as_mut_ptr().cast());
    let memory = Words(Region { start: START, len, host, identity: 0, place: Place::Device });
    kernel.run(1, THREADS as u32, &parameters, &memory).map(|_| words)
}

#[test]
fn an_unknown_instruction_is_refused_with_its_address() {
    let square_root = [0x7e00_4f00];
    let address = text().0 + 4 * PROLOGUE.len() as u64;
    assert_eq!(
        load(&[&square_root]).unwrap_err().to_string(),
        format!("run_kernel_plans: the instruction 7E004F00 at {address:#x} is not supported")
    );
}

#[test]
fn code_for_another_chip_is_refused() {
    let error = Module::load(objects("gfx950").reduce, None).unwrap_err();
    assert_eq!(error, LoadError::OtherChip("gfx950".into()));
}

#[test]
fn an_image_is_as_long_as_its_header_says() {
    let image = objects("gfx942").reduce;
    // SAFETY: one is a whole ELF file, and the other starts none.
    let [whole, other] = [image, b"text"].map(|it| unsafe { Module::image(it.as_ptr()) });
    assert_eq!(whole.unwrap().len(), image.len());
    assert!(other.is_err());
    assert!(Module::load(&image[..image.len() / 2], None).is_err());
}

#[test]
fn only_enabled_lanes_act() {
    let enable_lanes_0_and_2 = [0xbefe_0185];
    let words = run(&[&enable_lanes_0_and_2, STORE_V0], THREADS).unwrap();
    let expected = (0..THREADS as u32).map(|it| if [0, 2].contains(&(it % 64)) { it } else { 7 });
    assert_eq!(words, Vec::from_iter(expected));
}

#[test]
fn accesses_must_be_in_bounds_and_strong_ones_aligned() {
    let error = run(&[STORE_V0], THREADS - 1).unwrap_err().to_string();
    assert!(
        error.ends_with("thread 255: a write of 4 bytes at 0x13fc is out of bounds"),
        "{error}"
    );
    assert!(matches!(run(&[SIGNAL_V0_AT_2], THREADS + 1), Err(Fault::Misaligned(_))));
}

#[test]
fn a_load_must_be_waited_for() {
    let run = |body| run(body, THREADS).map(drop);
    assert_eq!(run(&[LOAD_V2, LOAD_V3, WAIT_FOR_ALL_BUT_ONE, STORE_V2]), Ok(()));
    let too_early = run(&[LOAD_V3, LOAD_V2, WAIT_FOR_ALL_BUT_ONE, STORE_V2]);
    assert!(matches!(too_early, Err(Fault::Unawaited(_))));
}

#[test]
fn a_write_back_must_be_waited_for_before_a_strong_store() {
    assert!(run(&[WRITE_BACK, WAIT_FOR_ALL, SIGNAL_V0], THREADS).is_ok());
    assert!(matches!(run(&[WRITE_BACK, SIGNAL_V0], THREADS), Err(Fault::Unawaited(_))));
}

#[test]
fn waves_share_lds_only_across_a_barrier() {
    // `ds_write_b32 v1, v0`, and then `v_xor_b32 v1, 256, v1`, `ds_read_b32 v2, v1` and its wait.
    let (write, read) =
        ([0xd81a_0000, 1], [0x2a02_02ff, 256, 0xd86c_0000, 0x0200_0001, 0xbf8c_c07f]);
    let words = run(&[&write, BARRIER, &read, STORE_V2], THREADS).unwrap();
    assert_eq!(words, Vec::from_iter(0..THREADS as u32));
    let error = run(&[&write, &read], THREADS).unwrap_err().to_string();
    assert!(error.ends_with("with no barrier: a data race"), "{error}");
}

#[test]
fn waves_must_meet_at_the_same_barrier() {
    // `v_cmp_gt_u32 vcc, 64, v0` and `s_cbranch_vccz 2`.
    let others_skip = [0x7d98_00c0, 0xbf86_0002];
    assert!(matches!(run(&[&others_skip, BARRIER, END, BARRIER], 1), Err(Fault::Divergent(_))));
}
