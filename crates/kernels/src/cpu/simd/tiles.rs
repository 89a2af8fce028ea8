//! The few instructions of a matrix unit such as Intel's AMX, and a software model of them.
//!
//! The unit has eight tile registers. Each is up to [`TILE_ROWS`] rows of up to 16 words. One instruction adds the product
//! of two tiles to a third:
//!
//! ```text
//! c[row][column] += Σ dot(a[row][k], b[k][column])      where `dot` is over the two or four numbers in a word
//! ```

use bytemuck::cast;

pub(crate) const TILE_ROWS: usize = 16;
const TILE_WORDS: usize = 16;

/// The part of a tile register that is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TileShape {
    pub(crate) rows: usize,
    pub(crate) words: usize,
}

/// A matrix unit. Like a [`Simd`](super::Simd), a value proves that the processor has the instructions.
pub(crate) trait Tiles: Copy + Send + Sync {
    type Registers: TileRegisters;

    /// Gives this thread's registers these shapes, and zeroes them. A thread may hold one set of registers at a time.
    fn configure(self, shapes: [TileShape; 8]) -> Self::Registers;
}

/// A thread's tile registers. The three of a product must differ, and their shapes must fit together.
pub(crate) trait TileRegisters {
    fn zero<const T: usize>(&mut self);

    /// # Safety
    /// The tile's rows, which begin `stride` bytes apart, must be readable.
    unsafe fn load<const T: usize>(&mut self, from: *const u8, stride: usize);

    /// # Safety
    /// The tile's rows, which begin `stride` bytes apart, must be writable.
    unsafe fn store<const T: usize>(&mut self, to: *mut u8, stride: usize);

    /// The words of `A` and `B` are two bf16 numbers, and those of `C` are `f32`.
    fn dot_bf16<const C: usize, const A: usize, const B: usize>(&mut self);

    /// The words of `A` are four signed bytes, those of `B` are four bytes too, and those of `C` are `i32`.
    fn dot_bytes<const C: usize, const A: usize, const B: usize>(&mut self, is_b_unsigned: bool);
}

/// A software model of the tile instructions. It panics where the hardware would fault.
#[derive(Clone, Copy)]
pub(crate) struct SimulatedTiles;

pub(crate) struct SimulatedRegisters {
    shapes: [TileShape; 8],
    tiles: [[[u32; TILE_WORDS]; TILE_ROWS]; 8],
}

impl Tiles for SimulatedTiles {
    type Registers = SimulatedRegisters;

    fn configure(self, shapes: [TileShape; 8]) -> SimulatedRegisters {
        for TileShape { rows, words } in shapes {
            assert!((1..=TILE_ROWS).contains(&rows) && (1..=TILE_WORDS).contains(&words), "no tile has that shape");
        }
        SimulatedRegisters { shapes, tiles: [[[0; TILE_WORDS]; TILE_ROWS]; 8] }
    }
}

impl SimulatedRegisters {
    /// `add` gives a sum's next value, from the sum, a word of `a` and a word of `b`.
    fn multiply(&mut self, [c, a, b]: [usize; 3], add: impl Fn(u32, u32, u32) -> u32) {
        let [c_shape, a_shape, b_shape] = [c, a, b].map(|tile| self.shapes[tile]);
        let do_shapes_fit =
            c_shape.rows == a_shape.rows && a_shape.words == b_shape.rows && b_shape.words == c_shape.words;
        assert!(do_shapes_fit, "{a_shape:?} times {b_shape:?} is not {c_shape:?}");
        let [c, a, b] = self.tiles.get_disjoint_mut([c, a, b]).expect("a product has three different tiles");
        for (sums, a_row) in c.iter_mut().zip(&a[..a_shape.rows]) {
            for (&a_word, b_row) in a_row.iter().zip(&b[..b_shape.rows]) {
                for (sum, &b_word) in sums.iter_mut().zip(&b_row[..b_shape.words]) {
                    *sum = add(*sum, a_word, b_word);
                }
            }
        }
    }
}

impl TileRegisters for SimulatedRegisters {
    fn zero<const T: usize>(&mut self) {
        self.tiles[T] = [[0; TILE_WORDS]; TILE_ROWS];
    }

    unsafe fn load<const T: usize>(&mut self, from: *const u8, stride: usize) {
        let TileShape { rows, words } = self.shapes[T];
        for (index, row) in self.tiles[T][..rows].iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { from.add(index * stride).copy_to(row.as_mut_ptr().cast(), words * size_of::<u32>()) };
        }
    }

    unsafe fn store<const T: usize>(&mut self, to: *mut u8, stride: usize) {
        let TileShape { rows, words } = self.shapes[T];
        for (index, row) in self.tiles[T][..rows].iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { to.add(index * stride).copy_from(row.as_ptr().cast(), words * size_of::<u32>()) };
        }
    }

    /// The hardware adds in an order of its own and treats subnormal numbers as 0, so the last bits can differ.
    fn dot_bf16<const C: usize, const A: usize, const B: usize>(&mut self) {
        let low = |word: u32| f32::from_bits(word << 16);
        let high = |word: u32| f32::from_bits(word & 0xffff_0000);
        self.multiply([C, A, B], |sum, a, b| (f32::from_bits(sum) + low(a) * low(b) + high(a) * high(b)).to_bits());
    }

    fn dot_bytes<const C: usize, const A: usize, const B: usize>(&mut self, is_b_unsigned: bool) {
        let value_of_b = |byte: u8| if is_b_unsigned { i32::from(byte) } else { i32::from(byte.cast_signed()) };
        self.multiply([C, A, B], |sum, a, b| {
            let pairs = cast::<u32, [i8; 4]>(a).into_iter().zip(b.to_ne_bytes());
            sum.wrapping_add_signed(pairs.map(|(a, b)| i32::from(a) * value_of_b(b)).sum())
        });
    }
}
