//! An encoder's input: the normalized sum of the embeddings of each token, of its position and of its type.

use hilt_kernels::{Device, LayerNorm};

use super::weights::{EncoderLoader, load_norm};
use crate::PoolingInput;
use crate::error::StartError;
use crate::model::encoder_spec::LearnedPositions;

/// The tables are plain rows in f32. A matrix that is packed for multiplying spreads each row over many cache lines, and for a
/// small encoder reading those would be a large part of a token's time.
pub(super) struct EncoderEmbeddings<D: Device> {
    tokens: D::Vector,
    positions: Option<(D::Vector, LearnedPositions)>,
    /// The table of token type embeddings, and its number of rows.
    token_types: Option<(D::Vector, usize)>,
    norm: LayerNorm<D::Vector>,
}

impl<D: Device> EncoderEmbeddings<D> {
    /// The names of the backbone's tensors begin with `prefix`.
    pub(super) fn load(loader: &mut EncoderLoader<'_, D>, prefix: &str) -> Result<Self, StartError> {
        let spec = loader.model;
        let mut table = |module: &str, rows: usize| -> Result<D::Vector, StartError> {
            let values = loader.values(&format!("{prefix}{module}.weight"), &[rows, spec.hidden])?;
            Ok(loader.device.load_vector(&values)?)
        };
        let tokens = table(spec.names.token_embeddings, spec.vocab)?;
        let positions = match spec.positions {
            Some(positions) => Some((table("embeddings.position_embeddings", positions.rows)?, positions)),
            None => None,
        };
        let token_types = match spec.token_types {
            0 => None,
            rows => Some((table("embeddings.token_type_embeddings", rows)?, rows)),
        };
        let norm = load_norm(loader, &format!("{prefix}{}", spec.names.embeddings_norm))?;
        Ok(Self { tokens, positions, token_types, norm })
    }

    /// `sum` is working space.
    pub(super) fn forward(&self, device: &mut D, inputs: &[&PoolingInput], [sum, out]: [&mut D::Buffer; 2]) {
        device.clear(sum);
        let tokens: Vec<u32> = inputs.iter().flat_map(|input| &input.tokens).copied().collect();
        device.add_table_rows(&self.tokens, &tokens, sum);
        if let Some((table, positions)) = &self.positions {
            let indices: Vec<u32> =
                inputs.iter().flat_map(|input| position_ids(&input.tokens, positions.padding_token)).collect();
            device.add_table_rows(table, &indices, sum);
        }
        if let Some((table, rows)) = &self.token_types {
            let indices: Vec<u32> = inputs.iter().flat_map(|input| type_ids(input, *rows)).collect();
            device.add_table_rows(table, &indices, sum);
        }
        device.layer_norm(sum, &self.norm, out);
    }
}

fn position_ids(tokens: &[u32], padding_token: Option<u32>) -> impl Iterator<Item = u32> {
    let mut next = padding_token.map_or(0, |padding| padding + 1);
    tokens.iter().map(move |&token| {
        if Some(token) == padding_token {
            return token;
        }
        next += 1;
        next - 1
    })
}

/// The type id of each token. A model with a single type uses it for both texts of a pair.
fn type_ids(input: &PoolingInput, types: usize) -> impl Iterator<Item = u32> {
    let given = input.token_types.iter().map(move |&id| id.min(types as u32 - 1));
    given.chain(std::iter::repeat(0)).take(input.tokens.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn roberta_counts_positions_from_its_padding_token_and_passes_over_that() {
        assert_eq!(Vec::from_iter(position_ids(&[0, 7, 1, 7], Some(1))), [2, 3, 1, 4]);
        assert_eq!(Vec::from_iter(position_ids(&[0, 7, 1, 7], None)), [0, 1, 2, 3]);
    }
}
