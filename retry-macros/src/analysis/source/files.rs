//! A cache of source files, with change detection.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Index;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs};

/// How long a change check stays valid, per cached file: 30 ms for a crate of 300 files. Checking every file
/// for every annotated function would take quadratic time.
const CHECK_INTERVAL_PER_FILE: Duration = Duration::from_micros(100);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct FileId(usize);

pub(crate) struct File {
    pub(crate) path: PathBuf,
    pub(crate) text: Arc<str>,
    line_starts: OnceCell<Vec<usize>>,
}

impl File {
    /// Converts a 1-based `line` and `column` to a byte offset.
    pub(super) fn offset_at(&self, line: usize, column: usize) -> usize {
        let start = self.line_starts().get(line.saturating_sub(1)).copied().unwrap_or(self.text.len());
        start + self.text[start..].chars().take(column.saturating_sub(1)).map(char::len_utf8).sum::<usize>()
    }

    /// Formats `offset` as `file:line`, relative to the working directory, which is the workspace root.
    pub(crate) fn format_location(&self, offset: usize) -> String {
        let path = self.path.canonicalize().unwrap_or_else(|_| self.path.clone());
        let workspace = env::current_dir().and_then(fs::canonicalize).unwrap_or_default();
        let line = self.line_starts().partition_point(|&start| start <= offset);
        format!("{}:{line}", path.strip_prefix(workspace).unwrap_or(&path).display())
    }

    fn line_starts(&self) -> &[usize] {
        self.line_starts
            .get_or_init(|| [0].into_iter().chain(self.text.match_indices('\n').map(|(index, _)| index + 1)).collect())
    }
}

#[derive(Default)]
pub(crate) struct Files {
    files: Vec<File>,
    by_canonical_path: HashMap<PathBuf, FileId>,
    /// The version of every requested path. `None` records a missing file, which may be created later.
    versions: HashMap<PathBuf, Option<Version>>,
    last_check: Option<Instant>,
}

#[derive(PartialEq)]
struct Version {
    modified: Option<SystemTime>,
    length: u64,
}

/// Returns `None` unless `path` is a regular file, because reading a pipe or a device could block.
fn read_version(path: &Path) -> Option<Version> {
    let metadata = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    Some(Version { modified: metadata.modified().ok(), length: metadata.len() })
}

impl Files {
    pub(crate) fn read(&mut self, path: &Path) -> Option<FileId> {
        self.versions.entry(path.to_owned()).or_insert_with(|| read_version(path)).as_ref()?;
        let canonical_path = path.canonicalize().ok()?;
        if let Some(&id) = self.by_canonical_path.get(&canonical_path) {
            return Some(id);
        }
        let text = fs::read_to_string(path).ok()?;
        let text = text.trim_prefix('\u{feff}').into();
        let id = FileId(self.files.len());
        self.files.push(File { path: path.to_owned(), text, line_starts: OnceCell::new() });
        self.by_canonical_path.insert(canonical_path, id);
        Some(id)
    }

    pub(super) fn find(&self, path: &Path) -> Option<FileId> {
        self.by_canonical_path.get(&path.canonicalize().ok()?).copied()
    }

    pub(crate) fn have_changed(&mut self) -> bool {
        let check_interval = CHECK_INTERVAL_PER_FILE.saturating_mul(self.versions.len().try_into().unwrap_or(u32::MAX));
        if self.last_check.is_some_and(|last_check| last_check.elapsed() < check_interval) {
            return false;
        }
        let have_changed = self.versions.iter().any(|(path, cached)| read_version(path) != *cached);
        self.last_check = Some(Instant::now());
        have_changed
    }
}

impl Index<FileId> for Files {
    type Output = File;

    fn index(&self, id: FileId) -> &File {
        &self.files[id.0]
    }
}
