//! Joins codes and scales that a checkpoint stores apart into the rows that a device reads.

use std::io;

use hilt_kernels::{Encoding, Plane, Storage};

use crate::files::LoadError;
use crate::model::checkpoint::matrix::StoredMatrix;

/// One plane of every row of a matrix. It is small beside the codes, so it is held in memory.
pub(super) struct PlaneRows {
    pub(super) plane: Plane,
    /// The numbers in a row.
    pub(super) groups: usize,
    /// How many consecutive rows share the same numbers.
    pub(super) block_rows: usize,
    /// `[block of rows][group]`.
    pub(super) bytes: Vec<u8>,
}

/// A matrix with these planes, in the encoding's order. `read_codes` writes a byte for each input of the given row.
pub(super) fn encoded_matrix<'a>(
    encoding: Encoding,
    [rows, inputs]: [usize; 2],
    planes: Vec<PlaneRows>,
    read_codes: impl Fn(usize, &mut [u8]) -> Result<(), LoadError> + Sync + 'a,
) -> StoredMatrix<'a> {
    StoredMatrix::row_by_row(Storage::Encoded(encoding), rows, inputs, move |row, out| {
        out.fill(0);
        let (codes, out_planes) = encoding.split_row_mut(out, inputs);
        for (PlaneRows { block_rows, bytes, .. }, out) in planes.iter().zip(out_planes) {
            let len = bytes.len() / rows.div_ceil(*block_rows);
            out[..len].copy_from_slice(&bytes[row / block_rows * len..][..len]);
        }
        read_codes(row, &mut codes[..inputs]).map_err(io::Error::other)
    })
}
