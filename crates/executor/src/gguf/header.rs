//! The header of one file, and the checks that its tensors fit in that file.

use std::collections::BTreeMap;
use std::io::{Read, Seek};

use super::ggml_type::GgmlType;
use super::metadata::Metadata;
use super::reader::Reader;

pub(super) const MAGIC: [u8; 4] = *b"GGUF";
const DEFAULT_ALIGNMENT: u64 = 32;
/// Experts are stacked, so even the largest models have about two thousand tensors.
const MAX_TENSORS: u64 = 1 << 18;
/// This is ggml's own limit.
const MAX_DIMENSIONS: u32 = 4;

/// The parsed header of one GGUF file.
pub struct Header {
    /// Its settings.
    pub metadata: Metadata,
    /// Its tensors, which all lie inside the file and do not overlap.
    pub tensors: BTreeMap<String, TensorInfo>,
}

/// Where a tensor is, and what it holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    /// An index into `Gguf::parts`.
    pub part: usize,
    /// The offset of its first byte from the start of that file.
    pub start: u64,
    /// Its size in bytes.
    pub len: usize,
    /// Outermost first, as PyTorch lists it. The file has the opposite order.
    pub shape: Vec<usize>,
    /// How its values are stored.
    pub ggml_type: GgmlType,
}

impl Header {
    /// Reads the start of a file that has `file_len` bytes. `source` need not hold more than the header.
    pub fn parse(source: impl Read + Seek, file_len: u64) -> Result<Self, String> {
        let reader = &mut Reader::new(source, file_len);
        check_format(reader)?;
        let tensor_count = reader.u64()?;
        let key_count = reader.u64()?;
        let metadata = Metadata::parse(reader, key_count)?;
        let mut tensors = parse_tensors(reader, tensor_count)?;

        let alignment = metadata.integer("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
        if !alignment.is_power_of_two() {
            return Err(format!("general.alignment: {alignment} is not a power of two"));
        }
        let data_start = reader.position().next_multiple_of(alignment);
        for (name, tensor) in &mut tensors {
            if !tensor.start.is_multiple_of(alignment) {
                return Err(format!("tensor {name}: its offset {} is not a multiple of {alignment}", tensor.start));
            }
            tensor.start = tensor.start.saturating_add(data_start);
        }
        check_extents(&tensors, reader.file_len())?;
        Ok(Self { metadata, tensors })
    }
}

fn check_format(reader: &mut Reader<impl Read + Seek>) -> Result<(), String> {
    if reader.array()? != MAGIC {
        return Err("this is not a GGUF file: it does not start with the magic `GGUF`".into());
    }
    // Version 3 only added big-endian files. They are known by a version whose bytes are swapped.
    match reader.u32()? {
        2 | 3 => Ok(()),
        version if matches!(version.swap_bytes(), 1..=3) => {
            Err("this file is big-endian; Hilt reads only little-endian GGUF files".into())
        }
        version => Err(format!("GGUF version {version} is not supported; supported: 2, 3")),
    }
}

/// The offsets that this gives are still relative to the end of the header.
fn parse_tensors(reader: &mut Reader<impl Read + Seek>, count: u64) -> Result<BTreeMap<String, TensorInfo>, String> {
    if count > MAX_TENSORS {
        return Err(format!("the header declares {count} tensors, and the limit is {MAX_TENSORS}"));
    }
    let mut tensors = BTreeMap::new();
    for number in 1..=count {
        let name = reader.name().map_err(|cause| format!("tensor {number} of {count}: {cause}"))?;
        let tensor = parse_tensor(reader).map_err(|cause| format!("tensor {name}: {cause}"))?;
        if tensors.contains_key(&name) {
            return Err(format!("tensor {name}: the header lists it twice"));
        }
        tensors.insert(name, tensor);
    }
    Ok(tensors)
}

fn parse_tensor(reader: &mut Reader<impl Read + Seek>) -> Result<TensorInfo, String> {
    let dimensions = reader.u32()?;
    if dimensions > MAX_DIMENSIONS {
        return Err(format!("it has {dimensions} dimensions, and the limit is {MAX_DIMENSIONS}"));
    }
    let mut shape = Vec::new();
    for _ in 0..dimensions {
        shape.insert(0, usize::try_from(reader.u64()?).map_err(|_| "its shape is too large")?);
    }
    let ggml_type = GgmlType::from_id(reader.u32()?)?;
    let len = ggml_type.tensor_bytes(&shape)?;
    Ok(TensorInfo { part: 0, start: reader.u64()?, len, shape, ggml_type })
}

/// Since no two tensors share bytes, all of them together are no larger than the file.
fn check_extents(tensors: &BTreeMap<String, TensorInfo>, file_len: u64) -> Result<(), String> {
    let mut in_file_order = Vec::from_iter(tensors);
    in_file_order.sort_by_key(|(_, tensor)| (tensor.start, tensor.len));
    let mut previous_name = "";
    let mut previous_end = 0;
    for (name, tensor) in in_file_order {
        let Some(end) = tensor.start.checked_add(tensor.len as u64).filter(|&end| end <= file_len) else {
            return Err(format!(
                "tensor {name}: its {} bytes start at offset {}, but the file has only {file_len} bytes; \
                 the file is truncated, so download it again",
                tensor.len, tensor.start
            ));
        };
        if tensor.start < previous_end {
            return Err(format!("tensor {name}: its data overlaps that of {previous_name}"));
        }
        previous_name = name;
        previous_end = end;
    }
    Ok(())
}
