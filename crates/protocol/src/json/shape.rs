//! Measuring JSON before it is parsed.

/// The depth and number of values of a JSON text, measured without parsing it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    /// How deep its arrays and objects are nested.
    pub depth: usize,
    /// How many values they hold, counting an empty one as holding one.
    pub values: usize,
}

impl Shape {
    /// Measures a text, which need not be valid.
    pub fn of(json: &[u8]) -> Self {
        let mut shape = Self::default();
        let mut depth = 0_usize;
        let mut in_string = false;
        let mut bytes = json.iter();
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => in_string = !in_string,
                b'\\' => _ = bytes.next(),
                _ if in_string => {}
                b'[' | b'{' => {
                    depth += 1;
                    shape = Self { depth: shape.depth.max(depth), values: shape.values + 1 };
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' => shape.values += 1,
                _ => {}
            }
        }
        shape
    }
}
