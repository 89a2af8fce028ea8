//! The rule for every crate: its top-level modules do not import each other in a cycle.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::imports::{Import, top_level};

/// For each module, the modules that it imports, each with the first import that does so.
type Graph<'a> = BTreeMap<&'a str, BTreeMap<&'a str, &'a Import>>;

/// Reports the shortest cycle through each module that is in one.
pub(super) fn check(imports: &[Import]) -> Vec<String> {
    let mut graph = Graph::new();
    for import in imports {
        let from = top_level(&import.from);
        let to = top_level(&import.to);
        if from != to {
            graph.entry(from).or_default().entry(to).or_insert(import);
        }
    }

    let mut reported = BTreeSet::new();
    let mut faults = Vec::new();
    for &start in graph.keys() {
        let Some(cycle) = shortest_cycle(&graph, start) else { continue };
        let modules: Vec<_> = cycle.iter().map(|import| top_level(&import.from)).collect();
        if reported.insert(BTreeSet::from_iter(modules.clone())) {
            let steps: String = cycle.iter().map(|import| format!("\n    {import}")).collect();
            faults.push(format!("import cycle {} -> {start}{steps}", modules.join(" -> ")));
        }
    }
    faults
}

/// Searches breadth first for a chain of imports that leads from `start` back to it.
fn shortest_cycle<'a>(graph: &Graph<'a>, start: &'a str) -> Option<Vec<&'a Import>> {
    let mut visited = BTreeSet::new();
    let mut queue = VecDeque::from([(start, Vec::new())]);
    while let Some((module, chain)) = queue.pop_front() {
        for (&next, &import) in graph.get(module).into_iter().flatten() {
            let mut chain = chain.clone();
            chain.push(import);
            if next == start {
                return Some(chain);
            }
            if visited.insert(next) {
                queue.push_back((next, chain));
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::super::imports::{example_crate, find};
    use super::*;

    fn faults(files: &[(&str, &str)]) -> Vec<String> {
        check(&find(&example_crate(files)).unwrap())
    }

    #[test]
    fn a_cycle_is_reported_once_with_its_imports() {
        let mut files = [
            ("lib.rs", "pub use a::A;"),
            ("a.rs", "use crate::{b::B, c::C};"),
            ("b/inner.rs", "\nuse crate::c::C;"),
            ("c.rs", "use crate::c::Own;"),
        ];
        assert!(faults(&files).is_empty());

        files[1].1 = "use crate::b::B;";
        files[3].1 = "use crate::A;";
        let expected = "import cycle a -> b -> c -> a
    a.rs:1 imports `crate::b::B`
    b/inner.rs:2 imports `crate::c::C`
    c.rs:1 imports `crate::A`";
        assert_eq!(faults(&files), [expected]);
    }

    #[test]
    fn the_root_is_in_a_cycle_only_if_its_own_code_uses_the_module() {
        for (root, cycles) in
            [("pub use a::run;", 0), ("fn main() { a::run() }", 1), ("use a::run; fn f() { run() }", 1)]
        {
            assert_eq!(faults(&[("main.rs", root), ("a.rs", "use crate::helper;")]).len(), cycles, "{root}");
        }
    }
}
