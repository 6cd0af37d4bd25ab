//! Keeps the module graph a one-way street, so that a reader can start at any folder and go down.
//!
//! Sibling modules may not import each other in a circle, and a module may not import from its
//! parent's own file. Code for tests is exempt.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use anyhow::{Context as _, Result, ensure};
use syn::{
    Attribute, Ident, ItemMod, ItemUse, UseTree,
    visit::{self, Visit},
};

/// Each crate's root file.
const CRATES: [&str; 4] =
    ["proxy-common/src/lib.rs", "proxy-ebpf/src/main.rs", AGENT, "xtask/src/main.rs"];
const AGENT: &str = "proxy-userspace/src/lib.rs";
/// The agent's folders, top first. Each imports only from those after it.
const LAYERS: [&str; 11] = [
    "cli",
    "survey",
    "agent",
    "health",
    "outliers",
    "pod_paths",
    "udp_rebind",
    "datapath",
    "plan",
    "host",
    "cluster",
];

/// From the crate's root, which is the empty path.
type ModulePath = Vec<String>;
/// Each file's module, with the paths that it names.
type Imports = BTreeMap<ModulePath, Vec<ModulePath>>;

pub fn check(workspace: &Path) -> Result<()> {
    for root in CRATES {
        let mut imports = Imports::new();
        read(&workspace.join(root), Vec::new(), &mut imports)?;
        let faults = faults(&imports, if root == AGENT { &LAYERS } else { &[] });
        ensure!(
            faults.is_empty(),
            "under {root}:\n  {}\nMove what both sides need into a file below them.",
            Vec::from_iter(faults).join("\n  ")
        );
    }
    Ok(())
}

fn read(file: &Path, module: ModulePath, imports: &mut Imports) -> Result<()> {
    let unreadable = || format!("cannot read {}", file.display());
    let syntax = syn::parse_file(&fs::read_to_string(file).with_context(unreadable)?);
    let mut found = Collector { module: &module, ..Collector::default() };
    found.visit_file(&syntax.with_context(unreadable)?);
    let Collector { children, borrowed, paths, .. } = found;
    imports
        .extend(borrowed.into_iter().map(|child| ([&module[..], &[child]].concat(), Vec::new())));
    for child in children {
        let flat = file.with_file_name(format!("{child}.rs"));
        let child_file = if flat.exists() { flat } else { flat.with_extension("").join("mod.rs") };
        read(&child_file, [&module[..], &[child]].concat(), imports)?;
    }
    imports.insert(module, paths);
    Ok(())
}

#[derive(Default)]
struct Collector<'a> {
    module: &'a [String],
    children: Vec<String>,
    /// Children whose files lie elsewhere.
    borrowed: Vec<String>,
    paths: Vec<ModulePath>,
}

impl Collector<'_> {
    /// Only a path that begins with `crate` or `super` can lead up or sideways.
    fn note(&mut self, path: &[String]) {
        let ups = path.iter().take_while(|name| *name == "super").count();
        match path {
            [first, rest @ ..] if first == "crate" && !rest.is_empty() => {
                self.paths.push(rest.to_vec());
            }
            _ if ups > 0 && ups < path.len() => {
                let base = &self.module[..self.module.len().saturating_sub(ups)];
                self.paths.push([base, &path[ups..]].concat());
            }
            _ => {}
        }
    }

    fn note_tree(&mut self, prefix: &[String], tree: &UseTree) {
        let with = |name: &dyn ToString| [prefix, &[name.to_string()]].concat();
        match tree {
            UseTree::Path(step) => self.note_tree(&with(&step.ident), &step.tree),
            UseTree::Name(leaf) => self.note(&with(&leaf.ident)),
            UseTree::Rename(leaf) => self.note(&with(&leaf.ident)),
            UseTree::Glob(_) => self.note(&with(&"*")),
            UseTree::Group(group) => group.items.iter().for_each(|it| self.note_tree(prefix, it)),
        }
    }
}

impl Visit<'_> for Collector<'_> {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.note_tree(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.note(&Vec::from_iter(path.segments.iter().map(|it| it.ident.to_string())));
        visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        let is_test = |it: &Attribute| it.parse_args::<Ident>().is_ok_and(|it| it == "test");
        if item.attrs.iter().any(|it| it.path().is_ident("path")) {
            self.borrowed.push(item.ident.to_string());
        } else if item.content.is_none() && !item.attrs.iter().any(is_test) {
            self.children.push(item.ident.to_string());
        }
    }
}

fn faults(imports: &Imports, layers: &[&str]) -> BTreeSet<String> {
    let (mut faults, mut edges) = (BTreeSet::new(), BTreeSet::new());
    let layer = |module: &[String]| layers.iter().position(|name| [*name] == module);
    for (importer, path) in imports.iter().flat_map(|(a, all)| all.iter().map(move |b| (a, b))) {
        let depth = (0..=path.len()).rfind(|&depth| imports.contains_key(&path[..depth]));
        let imported = &path[..depth.unwrap_or(0)];
        let shared = importer.iter().zip(imported).take_while(|(a, b)| a == b).count();
        let mut fault = |why: &str| {
            faults.insert(format!("{} imports {}, {why}", importer.join("::"), path.join("::")));
        };
        // The two siblings that hold them.
        match (importer.get(..=shared), imported.get(..=shared)) {
            (Some(from), Some(to)) if layer(to).is_some_and(|to| Some(to) < layer(from)) => {
                fault("which is in a folder above it");
            }
            (Some(from), Some(to)) => drop(edges.insert((from.join("::"), to.join("::")))),
            (Some(_), None) => fault("from its parent's own file"),
            (None, _) => {}
        }
    }
    // An edge is in no circle if nothing leads to its start, or nothing leads on from its end.
    loop {
        let all = edges.clone();
        edges.retain(|(from, to)| {
            all.iter().any(|(_, end)| end == from) && all.iter().any(|(start, _)| start == to)
        });
        if edges.len() == all.len() {
            break;
        }
    }
    faults.extend(edges.iter().map(|(from, to)| format!("{from} imports {to}, in a circle")));
    faults
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `files` are module paths with their source.
    fn faults_of(files: &[(&str, &str)]) -> Vec<String> {
        let read = |(module, source): &(&str, &str)| {
            let module = Vec::from_iter(module.split("::").map(String::from));
            let mut found = Collector { module: &module, ..Collector::default() };
            found.visit_file(&syn::parse_file(source).unwrap());
            (module.clone(), found.paths)
        };
        faults(&files.iter().map(read).collect(), &["high", "low"]).into_iter().collect()
    }

    #[test]
    fn imports_may_go_down_and_sideways_and_tests_may_go_anywhere() {
        let files = [
            ("high", "use crate::low::{self, a::A};"),
            ("low", "pub use self::a::A; #[cfg(test)] mod tests { use crate::high::H; }"),
            ("low::a", "pub(super) use super::b::B;"),
            ("low::b", ""),
        ];
        assert_eq!(faults_of(&files), [""; 0]);
    }

    #[test]
    fn each_way_back_up_is_named() {
        let files = [
            ("high", ""),
            ("low", "fn f() { crate::high::g() }"),
            ("low::a", "use super::{Parents, b::B};"),
            ("low::b", "use super::c::*;"),
            ("low::c", "use crate::low::b::B as Other;"),
        ];
        assert_eq!(
            faults_of(&files),
            [
                "low imports high::g, which is in a folder above it",
                "low::a imports low::Parents, from its parent's own file",
                "low::b imports low::c, in a circle",
                "low::c imports low::b, in a circle",
            ]
        );
    }
}
