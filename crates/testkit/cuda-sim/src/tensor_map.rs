//! Tensor maps. The driver's encoding is opaque, so this one is the simulator's own.

/// The arguments of `cuTensorMapEncodeTiled`, innermost dimension first. Enumerations have the driver's numbers.
#[derive(Clone, Debug)]
pub struct TensorMap {
    /// 9 is bf16.
    pub data_type: u32,
    /// Where the tensor starts.
    pub address: u64,
    /// In elements.
    pub sizes: Vec<u64>,
    /// In bytes, for all dimensions but the first.
    pub strides: Vec<u64>,
    /// What one copy takes, in elements.
    pub box_sizes: Vec<u32>,
    /// The steps between the elements taken.
    pub element_strides: Vec<u32>,
    /// 0 is none.
    pub interleave: u32,
    /// 0 is none, and 1 to 3 span 32 to 128 bytes.
    pub swizzle: u32,
    /// From 0 to 3.
    pub l2_promotion: u32,
    /// 0 fills what is out of bounds with zeros.
    pub fill: u32,
}

/// A map as a copy needs it.
pub(crate) struct Tiles {
    pub(crate) address: u64,
    pub(crate) element: usize,
    pub(crate) sizes: [u64; 2],
    pub(crate) stride: u64,
    pub(crate) box_sizes: [usize; 2],
    pub(crate) is_swizzled: bool,
}

const MAGIC: u64 = u64::from_le_bytes(*b"TENSORMP");

impl TensorMap {
    /// Refuses what the driver's documentation forbids, and then what is not simulated.
    pub fn encode(&self) -> Result<[u8; 128], String> {
        let Self { address, sizes, strides, box_sizes, element_strides, swizzle, .. } = self;
        let element = *[1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4].get(self.data_type as usize).ok_or("no such type")?;
        let require = |holds: bool, rule: &str| if holds { Ok(()) } else { Err(format!("invalid tensor map: {rule}")) };
        require((1..=5).contains(&sizes.len()), "the rank must be from 1 to 5")?;
        require(address.is_multiple_of(16), "the address must be a multiple of 16")?;
        require(sizes.iter().all(|size| (1..=1 << 32).contains(size)), "sizes must be from 1 to 2^32")?;
        require(
            strides.iter().all(|&stride| stride % 16 == 0 && stride < 1 << 40),
            "strides must be multiples of 16, below 2^40",
        )?;
        require(
            strides.first().is_none_or(|&stride| stride >= sizes[0] * element),
            "a stride must span its dimension",
        )?;
        require(box_sizes.iter().all(|size| (1..=256).contains(size)), "a box's sizes must be from 1 to 256")?;
        require(element_strides.iter().all(|step| (1..=8).contains(step)), "element strides must be from 1 to 8")?;
        let inner = u64::from(box_sizes[0]) * element;
        require(inner % 16 == 0, "a box's rows must be a multiple of 16 bytes")?;
        require(*swizzle == 0 || inner <= 16 << swizzle.min(&3), "a box's rows must be within the swizzle's span")?;
        require(self.l2_promotion <= 3, "no such L2 promotion")?;

        let is_plain = (self.interleave, self.fill, &element_strides[..]) == (0, 0, &[1, 1]);
        if !is_plain || !matches!((swizzle, inner), (0, _) | (3, 128)) {
            return Err(format!(
                "only plain 2-D maps are simulated, unswizzled or with rows of 128 bytes, not {self:?}"
            ));
        }
        let [width, height] = [box_sizes[0], box_sizes[1]].map(u64::from);
        let words = [MAGIC, *address, element, sizes[0], sizes[1], strides[0], width, height, (*swizzle).into()];
        Ok(std::array::from_fn(|at| words.get(at / 8).map_or(0, |word| word.to_le_bytes()[at % 8])))
    }
}

impl Tiles {
    pub(crate) fn decode(bytes: &[u8; 128]) -> Result<Self, String> {
        let words = std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]));
        let [MAGIC, address, element, columns, rows, stride, width, height, swizzle] = words else {
            return Err("this is not a tensor map that the driver made".into());
        };
        let element = element as usize;
        let box_sizes = [width as usize, height as usize];
        Ok(Self { address, element, sizes: [columns, rows], stride, box_sizes, is_swizzled: swizzle != 0 })
    }
}

/// The 128-byte swizzle, which is a function of the address in shared memory.
pub(crate) fn swizzle(address: usize) -> usize {
    address ^ (address >> 7 & 7) << 4
}
