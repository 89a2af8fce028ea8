//! Lists every path that a Rust file writes, wherever it writes it. Comments, and so doc links, are left out.

use proc_macro2::{Delimiter, Ident, TokenStream, TokenTree};
use syn::UseTree;
use syn::visit::{self, Visit};

/// A path as the source has it.
pub(super) struct WrittenPath {
    /// A glob import ends in `*`.
    pub(super) segments: Vec<String>,
    pub(super) line: usize,
    /// The `mod name { .. }` blocks around it, outermost first. They change what `super` means.
    pub(super) inline_modules: Vec<String>,
    /// The name that it brings into scope, if it is part of a `use`.
    pub(super) binds: Option<String>,
}

pub(super) fn in_file(file: &syn::File) -> Vec<WrittenPath> {
    let mut collector = Collector::default();
    collector.visit_file(file);
    collector.paths
}

#[derive(Default)]
struct Collector {
    inline_modules: Vec<String>,
    paths: Vec<WrittenPath>,
}

impl Collector {
    fn add(&mut self, segments: Vec<String>, line: usize, binds: Option<String>) {
        self.paths.push(WrittenPath { segments, line, inline_modules: self.inline_modules.clone(), binds });
    }

    /// Adds one path for each leaf of a tree such as `a::{b, c::d}`.
    fn add_use_tree(&mut self, mut segments: Vec<String>, tree: &UseTree) {
        match tree {
            UseTree::Path(path) => {
                segments.push(path.ident.to_string());
                self.add_use_tree(segments, &path.tree);
            }
            UseTree::Group(group) => {
                for item in &group.items {
                    self.add_use_tree(segments.clone(), item);
                }
            }
            UseTree::Name(leaf) => self.add_use_leaf(segments, &leaf.ident, None),
            UseTree::Rename(leaf) => self.add_use_leaf(segments, &leaf.ident, Some(&leaf.rename)),
            UseTree::Glob(glob) => {
                segments.push("*".into());
                self.add(segments, glob.star_token.span.start().line, None);
            }
        }
    }

    fn add_use_leaf(&mut self, mut segments: Vec<String>, name: &Ident, alias: Option<&Ident>) {
        // `a::{self}` is `a`.
        if name != "self" {
            segments.push(name.to_string());
        }
        let binds = alias.map(Ident::to_string).or(segments.last().cloned());
        self.add(segments, line_of(name), binds);
    }

    /// Adds the path that `tokens` start with, and gives the tokens after it.
    fn add_leading_path<'a>(&mut self, first: &Ident, mut tokens: &'a [TokenTree]) -> &'a [TokenTree] {
        let mut segments = vec![first.to_string()];
        while let [TokenTree::Punct(left), TokenTree::Punct(right), next, rest @ ..] = tokens
            && left.as_char() == ':'
            && right.as_char() == ':'
        {
            match next {
                TokenTree::Ident(name) => segments.push(name.to_string()),
                TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => {
                    if let Ok(tree) = syn::parse2(next.clone().into()) {
                        self.add_use_tree(segments, &tree);
                        return rest;
                    }
                    break;
                }
                _ => break,
            }
            tokens = rest;
        }
        // A lone word need not be a path: it could be a field, or the `crate` of `pub(crate)`.
        if segments.len() > 1 {
            self.add(segments, line_of(first), None);
        }
        tokens
    }
}

impl Visit<'_> for Collector {
    fn visit_item_mod(&mut self, module: &syn::ItemMod) {
        self.inline_modules.push(module.ident.to_string());
        visit::visit_item_mod(self, module);
        self.inline_modules.pop();
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use_tree(Vec::new(), &item.tree);
    }

    /// `pub(super)` and its like import nothing.
    fn visit_vis_restricted(&mut self, _: &syn::VisRestricted) {}

    fn visit_path(&mut self, path: &syn::Path) {
        if let Some(first) = path.segments.first() {
            let segments = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
            self.add(segments, line_of(&first.ident), None);
        }
        visit::visit_path(self, path);
    }

    /// The arguments of macros and attributes have no fixed grammar, so their tokens are searched for paths.
    fn visit_token_stream(&mut self, stream: &TokenStream) {
        let tokens: Vec<TokenTree> = stream.clone().into_iter().collect();
        let mut tokens = tokens.as_slice();
        while let [token, rest @ ..] = tokens {
            tokens = rest;
            match (token, rest.first()) {
                (TokenTree::Ident(first), _) => tokens = self.add_leading_path(first, rest),
                (TokenTree::Group(group), _) => self.visit_token_stream(&group.stream()),
                // Serde's attributes quote their paths: `deserialize_with = "crate::json::lenient"`.
                (TokenTree::Punct(sign), Some(value @ TokenTree::Literal(_))) if sign.as_char() == '=' => {
                    let text = syn::parse2::<syn::LitStr>(value.clone().into());
                    if let Ok(path) = text.and_then(|text| text.parse::<syn::Path>()) {
                        self.visit_path(&path);
                    }
                }
                _ => {}
            }
        }
    }
}

fn line_of(name: &Ident) -> usize {
    name.span().start().line
}
