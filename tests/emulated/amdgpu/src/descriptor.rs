//! What a kernel asks of its launch: its descriptor, and the layout of its arguments.

use std::ops::Range;

use emulated_simt::interpreter::Group;

use crate::decoder::field;
use crate::metadata::Node;

pub const DESCRIPTOR_BYTES: u64 = 64;
const MOST_LDS_BYTES: usize = 64 << 10;

pub struct Descriptor {
    pub lds_bytes: usize,
    /// How far after the descriptor its first instruction lies.
    pub entry: i64,
    pub vgprs: usize,
    /// Whether the first two scalar registers point to the arguments.
    pub has_arguments: bool,
    /// The scalar register for the block's index.
    pub block_register: Option<usize>,
}

impl Descriptor {
    pub fn read(bytes: &[u8]) -> Result<Self, String> {
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|nth| bytes[at + nth]));
        let (rsrc3, rsrc1, rsrc2, properties) = (word(44), word(48), word(52), word(56));
        let wishes = [
            (word(0) as usize > MOST_LDS_BYTES, "over 64 KiB of LDS"),
            (word(4) != 0 || field(rsrc2, 0..1) != 0, "scratch memory"),
            (field(rsrc3, 16..17) != 0, "blocks that span compute units"),
            (field(rsrc1, 12..20) != 0xf0, "other rounding, or flushed subnormals"),
            (field(rsrc1, 26..27) != 0, "`f16` conversions that saturate"),
            (field(rsrc2, 8..13) != 0, "a second dimension"),
            (properties & !0b1000 != 0, "initial registers other than the arguments' address"),
        ];
        if let Some((_, wish)) = wishes.iter().find(|it| it.0) {
            return Err(format!("its descriptor asks for {wish}"));
        }
        Ok(Self {
            lds_bytes: word(0) as usize,
            entry: i64::from(word(20)) << 32 | i64::from(word(16)),
            vgprs: 4 * (field(rsrc3, 0..6) as usize + 1),
            has_arguments: properties != 0,
            block_register: (field(rsrc2, 7..8) != 0).then_some(field(rsrc2, 1..6) as usize),
        })
    }
}

type Hidden = fn(&Group) -> u32;

/// The layout of the kernarg segment.
pub struct Arguments {
    bytes: usize,
    explicit: Vec<Range<usize>>,
    /// What the runtime adds.
    hidden: Vec<(Range<usize>, Hidden)>,
}

impl Arguments {
    pub fn read(kernel: &Node) -> Result<Self, String> {
        let bytes = kernel.number(".kernarg_segment_size")?;
        let mut all = Self { bytes, explicit: Vec::new(), hidden: Vec::new() };
        for argument in kernel.list(".args") {
            let start = argument.number(".offset")?;
            let (place, kind) =
                (start..start + argument.number(".size")?, argument.text(".value_kind")?);
            if place.end > bytes {
                return Err(format!("its argument at byte {start} overruns the segment"));
            }
            let hidden: Hidden = match kind {
                "by_value" | "global_buffer" => {
                    all.explicit.push(place);
                    continue;
                }
                "hidden_block_count_x" => |group| group.blocks,
                "hidden_group_size_x" => |group| group.threads,
                "hidden_grid_dims" => |_| 1,
                _ if kind.starts_with("hidden_block_count_") => |_| 1,
                _ if kind.starts_with("hidden_group_size_") => |_| 1,
                _ if kind.starts_with("hidden_remainder_") => |_| 0,
                _ if kind.starts_with("hidden_global_offset_") => |_| 0,
                _ => return Err(format!("its argument of kind `{kind}` is not supported")),
            };
            all.hidden.push((place, hidden));
        }
        Ok(all)
    }

    pub fn sizes(&self) -> Vec<usize> {
        self.explicit.iter().map(Range::len).collect()
    }

    /// The segment, from parameters that are each padded to whole words. Its own padding is junk.
    pub fn segment(&self, mut parameters: &[u64], group: &Group) -> Vec<u8> {
        let mut segment = vec![0xa5; self.bytes.next_multiple_of(16)];
        let mut put = |place: &Range<usize>, words: &[u64]| {
            for (to, word) in segment[place.clone()].chunks_mut(8).zip(words) {
                to.copy_from_slice(&word.to_le_bytes()[..to.len()]);
            }
        };
        for place in &self.explicit {
            put(place, parameters);
            parameters = &parameters[place.len().div_ceil(8)..];
        }
        self.hidden.iter().for_each(|(place, value)| put(place, &[value(group).into()]));
        segment
    }
}
