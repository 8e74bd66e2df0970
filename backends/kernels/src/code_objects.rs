//! The kernels as machine code for AMD's chips. `ci/kernels` lists the same targets.

use std::fmt;

/// The kernels for one chip, or one family. Each is an ELF file, as `hipModuleLoadData` takes it.
#[derive(Clone, Copy)]
pub struct CodeObjects {
    /// What they were compiled for. One that ends in `-generic` needs HIP 6.4 or later.
    pub target: &'static str,
    /// Every reduction kernel.
    pub reduce: &'static [u8],
    /// The executor kernel, `run_kernel_plans`.
    pub executor: &'static [u8],
    /// The kernel `wait_for_counter`, in which a stream waits.
    pub wait: &'static [u8],
    chips: &'static [&'static str],
}

/// The runtime reads an ELF file's headers in place.
#[repr(C, align(8))]
struct Aligned<Bytes: ?Sized>(Bytes);

macro_rules! code_objects {
    ($($target:literal: $chips:expr,)*) => {
        [$(CodeObjects {
            target: $target,
            reduce: code_objects!("reduce" for $target),
            executor: code_objects!("executor" for $target),
            wait: code_objects!("wait" for $target),
            chips: &$chips,
        }),*]
    };
    ($name:literal for $target:literal) => {
        &Aligned(*include_bytes!(concat!("../compiled/", $name, ".", $target, ".hsaco"))).0
    };
}

static ALL: [CodeObjects; 6] = code_objects! {
    "gfx90a": ["gfx90a"],
    "gfx942": ["gfx942"],
    "gfx950": ["gfx950"],
    // The only Radeon that HIP supported before it could load generic targets.
    "gfx1100": ["gfx1100"],
    "gfx11-generic": ["gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"],
    "gfx12-generic": ["gfx1200", "gfx1201"],
};

impl CodeObjects {
    /// Those for a device's `gcnArchName`, such as `gfx942:sramecc+:xnack-`. They suit any setting of
    /// the features that follow the chip's name.
    pub fn for_chip(arch_name: &str) -> Result<Self, UnsupportedChip> {
        let chip = arch_name.split_once(':').map_or(arch_name, |(chip, _)| chip);
        let found = ALL.iter().find(|objects| objects.chips.contains(&chip));
        found.copied().ok_or_else(|| UnsupportedChip(chip.to_owned()))
    }
}

impl fmt::Debug for CodeObjects {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_tuple("CodeObjects").field(&self.target).finish()
    }
}

/// An AMD chip for which there are no kernels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnsupportedChip(String);

impl fmt::Display for UnsupportedChip {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let chips: Vec<_> = ALL.iter().flat_map(|objects| objects.chips).copied().collect();
        write!(formatter, "anyccl has no kernels for {}, only for {}", self.0, chips.join(", "))
    }
}

impl std::error::Error for UnsupportedChip {}
