//! Registers, each a row with one cell for every thread that runs together.

use std::cell::Cell;

use emulated_simt::interpreter::{LANES, Lanes};
use half::f16;

/// The special registers, which are the first narrow rows.
pub const SPECIAL: [&str; 4] = ["%tid.x", "%ntid.x", "%ctaid.x", "%nctaid.x"];

/// The rows that a kernel needs. Those of up to 32 bits are narrow, and the others wide.
pub struct Layout {
    /// The numbers of narrow and of wide rows.
    rows: [usize; 2],
    /// Whether it is wide, the row and the value.
    constants: Vec<(bool, usize, u64)>,
}

impl Default for Layout {
    fn default() -> Self {
        Self { rows: [SPECIAL.len(), 0], constants: Vec::new() }
    }
}

impl Layout {
    /// Adds `count` rows, and returns the first.
    pub fn add(&mut self, is_wide: bool, count: usize) -> usize {
        let rows = &mut self.rows[usize::from(is_wide)];
        *rows += count;
        *rows - count
    }

    /// A row that always holds `value`.
    pub fn constant(&mut self, is_wide: bool, value: u64) -> usize {
        let known = self.constants.iter().find(|known| (known.0, known.2) == (is_wide, value));
        known.map(|known| known.1).unwrap_or_else(|| {
            let row = self.add(is_wide, 1);
            self.constants.push((is_wide, row, value));
            row
        })
    }
}

#[derive(Clone)]
#[repr(align(64))]
pub struct Row<T: Copy>([Cell<T>; LANES]);

pub struct Registers {
    narrow: Vec<Row<u32>>,
    wide: Vec<Row<u64>>,
}

impl Registers {
    pub fn new(layout: &Layout) -> Self {
        // Not zero, so that reading a register before writing it shows.
        const JUNK: u64 = 0xdead_beef_dead_beef;
        let registers = Self {
            narrow: vec![Row([const { Cell::new(JUNK as u32) }; LANES]); layout.rows[0]],
            wide: vec![Row([const { Cell::new(JUNK) }; LANES]); layout.rows[1]],
        };
        for &(is_wide, row, value) in &layout.constants {
            if is_wide {
                registers.fill(row, 0..LANES, value);
            } else {
                registers.fill(row, 0..LANES, value as u32);
            }
        }
        registers
    }

    #[inline(always)]
    pub fn cells<T: Value>(&self, row: usize, lanes: &Lanes) -> &[Cell<T::Stored>] {
        &T::rows(self)[row].0[lanes.clone()]
    }

    #[inline(always)]
    pub fn fill<T: Value>(&self, row: usize, lanes: Lanes, value: T) {
        self.cells::<T>(row, &lanes).iter().for_each(|cell| cell.set(value.stored()));
    }
}

/// What an instruction takes a register for. Reading one chops it, and writing one extends the
/// value by its signedness, as PTX does when a register is wider than the instruction's type.
pub trait Value: Copy + Send + Sync + 'static {
    type Stored: Copy;
    fn rows(registers: &Registers) -> &[Row<Self::Stored>];
    fn read(cell: &Cell<Self::Stored>) -> Self;
    fn stored(self) -> Self::Stored;
}

macro_rules! values {
    ($bank:ident of $stored:ty: $($value:ty => $read:expr, $write:expr;)*) => {$(
        impl Value for $value {
            type Stored = $stored;
            #[inline(always)]
            fn rows(registers: &Registers) -> &[Row<$stored>] {
                &registers.$bank
            }
            #[inline(always)]
            fn read(cell: &Cell<$stored>) -> Self {
                $read(cell.get())
            }
            #[inline(always)]
            fn stored(self) -> $stored {
                $write(self)
            }
        }
    )*};
    ($bank:ident of $stored:ty: $($integer:ty),*) => {
        values!($bank of $stored: $($integer => |bits| bits as $integer, |it| it as $stored;)*);
    };
}

values!(narrow of u32: u8, i8, u16, i16, u32, i32);
values!(wide of u64: u64, i64);
values!(wide of u64: f64 => f64::from_bits, f64::to_bits;);
values!(narrow of u32:
    bool => |bits| bits != 0, u32::from;
    f16 => |bits| f16::from_bits(bits as u16), |it: f16| it.to_bits().into();
    f32 => f32::from_bits, f32::to_bits;
);
