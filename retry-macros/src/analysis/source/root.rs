//! Finds the crate's root file, which no `proc_macro` API provides.

use std::env;
use std::path::{Path, PathBuf};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Root {
    pub(crate) path: PathBuf,
    /// Whether `#[cfg(test)]` items are part of the crate.
    pub(crate) with_tests: bool,
}

impl Root {
    /// Returns the possible roots of the crate that contains `file`, most likely first. The last fallback is
    /// `file` itself, which covers a module that a macro declares.
    pub(crate) fn find_candidates(file: &Path, package_directory: &Path) -> Vec<Self> {
        if let Some(root) = Self::from_compiler_arguments() {
            return vec![root];
        }
        file.ancestors()
            .skip(1)
            .flat_map(|directory| [directory.join("lib.rs"), directory.join("main.rs")])
            .chain([file.to_owned()])
            .filter(|path| path.starts_with(package_directory) && path.is_file())
            // The host is an editor rather than rustc, and editors enable `cfg(test)`.
            .map(|path| Self { path, with_tests: true })
            .collect()
    }

    /// Reads the root from the process's arguments, which are rustc's when the macro runs in rustc.
    pub(crate) fn from_compiler_arguments() -> Option<Self> {
        let arguments: Vec<_> = env::args_os().collect();
        let path =
            arguments.iter().map(Path::new).find(|path| path.extension().is_some_and(|extension| extension == "rs"))?;
        let with_tests = arguments.iter().any(|argument| argument == "--test")
            || arguments.windows(2).any(|pair| pair == ["--cfg", "test"]);
        Some(Self { path: std::path::absolute(path).ok()?, with_tests })
    }
}
