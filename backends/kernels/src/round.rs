//! The table of a round's kernel. `source/rounds.c` is the other side.
//!
//! It has a row for each copy or fold, then one that says where the round's lists lie, and then the
//! lists. All addresses are the device's.

use std::ffi::CString;
use std::num::NonZeroU32;

use anyccl_hal::{DataType, Keyword, Operator, Reduction, RoundLaunch};

use crate::launch::{GROUP_SIZE, Split, finish_code};

/// The work items in a group. Most rows are short.
pub const ROUND_GROUP_SIZE: u32 = 64;
/// A launch with longer rows should not read its table from host memory.
pub const MOST_UNSTAGED_ITEMS: usize = 1024;

const ROW_WORDS: usize = 16;
const COPY: u64 = Operator::Xor as u64 + 1;
const FLAGS_AT_ONCE: usize = 8;
/// The state has 20 bits to count work items, and 12 for the checks that fail.
const MOST_GROUPS: u32 = (1 << 20) / ROUND_GROUP_SIZE - 1;
/// The most checks of a round, and the most copies and folds.
pub const MOST_ROUND_ENTRIES: usize = 2048;

/// The name of the kernel for a round whose folds have this type.
pub fn round_entry(data_type: DataType) -> CString {
    CString::new(format!("round_{}", data_type.name())).expect("a name has no NUL")
}

/// The groups in each row of a launch's grid, on a device that `max_groups` of [`GROUP_SIZE`] fill.
pub fn groups_in_row(launch: &RoundLaunch, max_groups: NonZeroU32) -> u32 {
    let fill = max_groups.get().saturating_mul(GROUP_SIZE / ROUND_GROUP_SIZE);
    let most = (fill.min(MOST_GROUPS) / launch.rows).max(1);
    launch.items.div_ceil(ROUND_GROUP_SIZE as usize).clamp(1, most as usize) as u32
}

/// What one launch does. Its copies, folds, stores and checks are all done side by side.
#[derive(Debug, Default)]
pub struct RoundTable {
    rows: Vec<[u64; ROW_WORDS]>,
    operands: Vec<u64>,
    data_type: Option<DataType>,
    items: usize,
    /// Words of 64 bits, and what to store in them.
    pub stores: Vec<[u64; 2]>,
    /// What comes after all that, if anything.
    pub verdict: Option<Verdict>,
}

/// Whether a round's inputs could be trusted, and what follows from that.
#[derive(Debug, Default)]
pub struct Verdict {
    /// A word of 32 bits in device memory, which starts as zero and serves one launch at a time. After a
    /// failure, every later verdict with it fails too.
    pub state: u64,
    /// Words of 64 bits, and what they must hold.
    pub checks: Vec<[u64; 2]>,
    /// Words of 32 bits, which must be zero once all sources have been read.
    pub flags: Vec<u64>,
    /// Words of 32 bits, and what to store in them.
    pub on_success: Vec<[u64; 2]>,
    /// The same, for a failure.
    pub on_failure: Vec<[u64; 2]>,
}

impl RoundTable {
    /// Adds a fold, as for [`Device::reduce`](anyccl_hal::Device::reduce), or with no `reduction` a copy.
    /// The folds of a round have one type.
    pub fn add(
        &mut self,
        reduction: Option<Reduction>,
        sources: &[*const u8],
        destinations: &[*mut u8],
        bytes: usize,
    ) {
        let addresses =
            || sources.iter().map(|it| it.addr()).chain(destinations.iter().map(|it| it.addr()));
        let (element, operator, (finish, operand)) = match reduction {
            Some(how) => (how.data_type.size(), how.operator as u64, finish_code(how.finish)),
            None => {
                let widest = 1 << addresses().fold(bytes | 8, |all, it| all | it).trailing_zeros();
                (widest, COPY, (0, widest as u64))
            }
        };
        let Split { head, vectors, items } = Split::new(addresses(), bytes / element, element);
        let first = self.operands.len();
        self.operands.extend(addresses().map(|it| it as u64));
        let fields = [
            sources[0] as u64,
            *sources.get(1).unwrap_or(&sources[0]) as u64,
            destinations[0] as u64,
            first as u64,
            (first + sources.len()) as u64,
            sources.len() as u64,
            destinations.len() as u64,
            operator,
            finish,
            operand,
            (bytes / element) as u64,
            head as u64,
            vectors as u64,
        ];
        self.rows.push(std::array::from_fn(|nth| fields.get(nth).copied().unwrap_or(0)));
        self.items = self.items.max(items);
        self.data_type = self.data_type.or(reduction.map(|how| how.data_type));
    }

    /// Lays it out.
    pub fn finish(self) -> RoundLaunch {
        let Self { mut rows, operands, data_type, items, stores, verdict } = self;
        let Verdict { state, checks, mut flags, on_success, on_failure } =
            verdict.unwrap_or_default();
        flags.resize(flags.len().next_multiple_of(FLAGS_AT_ONCE), *flags.first().unwrap_or(&0));
        let start = (rows.len() + 1) * ROW_WORDS;
        rows.iter_mut().flat_map(|row| &mut row[3..5]).for_each(|at| *at += start as u64);
        let mut table = [rows.as_flattened(), &[0; ROW_WORDS], &operands].concat();

        let (stores, checks) = (stores.as_flattened(), checks.as_flattened());
        let lists =
            [stores, checks, &flags, on_success.as_flattened(), on_failure.as_flattened(), &[]];
        for (nth, list) in lists.into_iter().enumerate() {
            table[start - ROW_WORDS + nth] = table.len() as u64;
            table.extend_from_slice(list);
        }
        table[start - ROW_WORDS + lists.len()] = state;
        let data_type = data_type.unwrap_or(DataType::U8);
        RoundLaunch { data_type, table, rows: rows.len() as u32 + 1, items, staging: None }
    }
}
