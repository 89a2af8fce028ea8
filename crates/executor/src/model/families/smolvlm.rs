//! SmolVLM2, which computes as Idefics3 does.

use super::{Family, idefics3};

pub(super) const FAMILY: Family = Family { model_type: "smolvlm", ..idefics3::FAMILY };
