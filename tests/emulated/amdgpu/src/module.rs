//! Loading a code object, which is an ELF file.

use std::collections::HashMap;
use std::error::Error;

use elf::abi::{EM_AMDGPU, ET_DYN, PT_LOAD, SHT_NOTE, STT_FUNC};
use elf::endian::LittleEndian;
use elf::note::Note;
use emulated_simt::Kernel;
use emulated_simt::interpreter::{LANES, Signature};

use crate::decode::{decode, pair_fences};
use crate::descriptor::{Arguments, DESCRIPTOR_BYTES, Descriptor};
use crate::execute::Program;
use crate::metadata::Node;
use crate::wave::WAVE;

/// The only chip whose code is understood.
pub const CHIP: &str = "gfx942";
const NT_AMDGPU_METADATA: u64 = 32;
const HEADER_BYTES: usize = 64;

type File<'a> = elf::ElfBytes<'a, LittleEndian>;
type Loaded<T> = Result<T, Box<dyn Error>>;

/// Why a code object was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoadError {
    /// It is for this other target.
    #[error("the code object is for {0}, not for {CHIP}")]
    OtherChip(String),
    /// It is malformed, or uses something that the interpreter lacks.
    #[error("{0}")]
    Invalid(String),
}

/// A loaded code object.
#[derive(Clone, Debug)]
pub struct Module {
    kernels: HashMap<String, Kernel>,
    fences: usize,
}

impl Module {
    /// Decodes and checks the whole of `image`. It leaves out `dropped_fence`, which is counted from 0
    /// among the [`fences`](Self::fences), so that a test can show that it notices.
    pub fn load(image: &[u8], dropped_fence: Option<usize>) -> Result<Self, LoadError> {
        Self::read(image, dropped_fence).map_err(|error| match error.downcast() {
            Ok(error) => *error,
            Err(other) => LoadError::Invalid(other.to_string()),
        })
    }

    /// The code object that starts at `start`, as `hipModuleLoadData` finds it, given no length.
    ///
    /// # Safety
    ///
    /// `start` points to a whole ELF file, or else to 4 bytes that start none.
    pub unsafe fn image<'a>(start: *const u8) -> Result<&'a [u8], LoadError> {
        // SAFETY: the caller's promise.
        let first = |len| unsafe { std::slice::from_raw_parts(start, len) };
        if first(4) != b"\x7fELF" {
            return Err(LoadError::Invalid("the image is not an ELF file".into()));
        }
        let number = |place: std::ops::Range<usize>| {
            first(HEADER_BYTES)[place].iter().rfold(0, |high, &low| high << 8 | usize::from(low))
        };
        // A linker puts the table of sections last.
        Ok(first(number(0x28..0x30) + number(0x3a..0x3c) * number(0x3c..0x3e)))
    }

    /// The kernel called `name`.
    pub fn kernel(&self, name: &str) -> Option<Kernel> {
        self.kernels.get(name).cloned()
    }

    /// How many fences it has that both acquire and release.
    pub fn fences(&self) -> usize {
        self.fences
    }

    fn read(image: &[u8], dropped_fence: Option<usize>) -> Loaded<Self> {
        let file = File::minimal_parse(image)?;
        if (file.ehdr.e_machine, file.ehdr.e_type) != (EM_AMDGPU, ET_DYN) {
            return Err("the image is not a linked code object for an AMD GPU".into());
        }
        let metadata = metadata(&file)?;
        let target = metadata.text("amdhsa.target")?.trim_start_matches("amdgcn-amd-amdhsa--");
        if target != CHIP {
            return Err(LoadError::OtherChip(target.into()).into());
        }
        let mut module = Self { kernels: HashMap::new(), fences: 0 };
        for entry in metadata.list("amdhsa.kernels") {
            let name = entry.text(".name")?;
            let kernel = module.read_kernel(&file, entry, dropped_fence);
            module.kernels.insert(name.into(), kernel.map_err(|error| format!("{name}: {error}"))?);
        }
        Ok(module)
    }

    fn read_kernel(&mut self, file: &File, entry: &Node, dropped: Option<usize>) -> Loaded<Kernel> {
        let (name, symbol) = (entry.text(".name")?.to_owned(), entry.text(".symbol")?);
        let (symbols, names) = file.dynamic_symbol_table()?.ok_or("there are no symbols")?;
        let found =
            symbols.iter().find(|it| names.get(it.st_name as usize).is_ok_and(|it| it == symbol));
        let address = found.ok_or("it has no descriptor")?.st_value;
        let descriptor = Descriptor::read(bytes_at(file, address, DESCRIPTOR_BYTES)?)?;
        let start = address.wrapping_add_signed(descriptor.entry);
        let function =
            symbols.iter().find(|it| (it.st_symtype(), it.st_value) == (STT_FUNC, start));
        let text = bytes_at(file, start, function.ok_or("its entry is no function")?.st_size)?;

        let mut code = decode(text, start as u32, descriptor.vgprs)?;
        self.fences += pair_fences(&mut code, dropped.and_then(|it| it.checked_sub(self.fences)));
        let arguments = Arguments::read(entry)?;
        let signature = Signature {
            name: name.clone(),
            parameter_sizes: arguments.sizes(),
            may_wait: code.iter().any(|it| it.action.polls()),
            most_threads: entry.number(".max_flat_workgroup_size")?.min(LANES) as u32,
            warp: WAVE,
        };
        let spares = Default::default();
        Ok(Kernel::new(signature, Program { name, descriptor, arguments, code, spares }))
    }
}

fn metadata<'a>(file: &File<'a>) -> Loaded<Node<'a>> {
    for section in file.section_headers().into_iter().flatten().filter(|it| it.sh_type == SHT_NOTE)
    {
        for note in file.section_data_as_notes(&section)? {
            if let Note::Unknown(mut note) = note
                && note.n_type == NT_AMDGPU_METADATA
            {
                return Ok(Node::read(&mut note.desc).ok_or("the metadata is malformed")?);
            }
        }
    }
    Err("there is no metadata".into())
}

/// What is loaded at `address`.
fn bytes_at<'a>(file: &File<'a>, address: u64, len: u64) -> Loaded<&'a [u8]> {
    let loaded = file.segments().into_iter().flatten().filter(|it| it.p_type == PT_LOAD);
    let mut found = loaded.filter_map(|segment| {
        let start = address.checked_sub(segment.p_vaddr)? as usize;
        file.segment_data(&segment).ok()?.get(start..)?.get(..len as usize)
    });
    Ok(found.next().ok_or(format!("nothing is loaded at {address:#x}"))?)
}
