//! The rule for every crate: sibling modules do not import each other in a cycle.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::imports::{Import, top_level};

/// For each module, the modules that it imports, each with the first import that does so.
type Graph<'a> = BTreeMap<&'a str, BTreeMap<&'a str, &'a Import>>;

/// Which modules are checked.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    TopLevel,
    EveryDepth,
}

pub(super) fn check(imports: &[Import], scope: Scope) -> Vec<String> {
    // Each parent module has a graph of its children.
    let mut graphs: BTreeMap<&[String], Graph<'_>> = BTreeMap::new();
    for import in imports {
        let depth = import.from.iter().zip(&import.to).take_while(|(from, to)| from == to).count();
        let from = child_at(&import.from, depth);
        let to = child_at(&import.to, depth);
        // The crate's root counts as a sibling of the top-level modules. Other parent modules do not: their own items
        // are treated as importing nothing, so they cannot close a cycle.
        let is_between_siblings = depth < import.from.len() && depth < import.to.len();
        let counts = depth == 0 || (scope == Scope::EveryDepth && is_between_siblings && !import.is_in_tests);
        if counts && from != to {
            let graph = graphs.entry(&import.from[..depth]).or_default();
            graph.entry(from).or_default().entry(to).or_insert(import);
        }
    }
    graphs.iter().flat_map(|(parent, graph)| cycles_in(graph, parent.len())).collect()
}

/// The module that a path enters after its first `depth` names.
fn child_at(path: &[String], depth: usize) -> &str {
    top_level(&path[depth..])
}

/// Reports the shortest cycle through each module that is in one.
fn cycles_in(graph: &Graph<'_>, depth: usize) -> Vec<String> {
    let mut reported = BTreeSet::new();
    let mut faults = Vec::new();
    for &start in graph.keys() {
        let Some(cycle) = shortest_cycle(graph, start) else { continue };
        let modules: Vec<_> = cycle.iter().map(|import| child_at(&import.from, depth)).collect();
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
        check(&find(&example_crate(files)).unwrap(), Scope::EveryDepth)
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
    fn a_cycle_between_siblings_is_found_at_any_depth() {
        let faults_with = |text: &str| {
            faults(&[
                ("lib.rs", ""),
                ("a/b/mod.rs", "use self::{x::X, y::Y};"),
                ("a/b/x.rs", "use super::{Shared, y::Y};"),
                ("a/b/y/inner.rs", text),
            ])
        };
        let expected = "import cycle x -> y -> x
    a/b/x.rs:1 imports `super::y::Y`
    a/b/y/inner.rs:1 imports `crate::a::b::x::X`";
        assert_eq!(faults_with("use crate::a::b::x::X;"), [expected]);
        for text in ["use crate::a::b::Shared;", "use crate::a::other::x::X;", "mod tests { use crate::a::b::x::X; }"] {
            assert!(faults_with(text).is_empty(), "{text}");
        }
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
