//! Finding plug-ins by name.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use super::load::{Plugin, is_name};
use crate::{Backend, Error, Result, Selected};

const PREFIX: &str = "libanyccl_backend_";
const SUFFIX: &str = ".so";

/// Whether the choice of a backend is a plug-in's path, whose case and spaces count.
pub fn is_path(choice: &str) -> bool {
    choice.contains('/')
}

/// Like [`select`](crate::select), but loads a plug-in for a path, or for a name that none of
/// `backends` has. `auto` loads none.
pub fn select(backends: &[Arc<dyn Backend>], choice: &str, path: &SearchPath) -> Result<Selected> {
    let plugin = if is_path(choice) {
        Plugin::load(Path::new(choice))?
    } else {
        match crate::select(backends, choice) {
            Err(Error::NotFound(unknown)) => path.load(choice).map_err(|error| match error {
                Error::NotFound(why) => Error::NotFound(format!("{unknown}, or a plug-in: {why}")),
                error => error,
            })?,
            selected => return selected,
        }
    };
    let name = plugin.name().to_owned();
    crate::select(&[Arc::new(plugin)], &name)
}

/// The folders that are searched before the one beside the library.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SearchPath(Box<[PathBuf]>);

impl SearchPath {
    /// Reads folders that are separated by colons. So that nothing is loaded from the working
    /// directory, an empty entry is skipped and a relative one is an error.
    pub fn parse(list: &OsStr) -> std::result::Result<Self, String> {
        let is_set = |folder: &PathBuf| !folder.as_os_str().as_bytes().trim_ascii().is_empty();
        let folders: Vec<_> = env::split_paths(list).filter(is_set).collect();
        match folders.iter().find(|folder| folder.is_relative()) {
            Some(folder) => Err(format!("{folder:?} is relative; expected absolute folders")),
            None => Ok(Self(folders.into())),
        }
    }

    fn folders(&self) -> Vec<PathBuf> {
        self.0.iter().cloned().chain(beside_library()).collect()
    }

    /// The file that each name stands for. It loads none of them.
    pub fn list(&self) -> BTreeMap<String, PathBuf> {
        let mut found = BTreeMap::new();
        for entry in self.folders().iter().flat_map(fs::read_dir).flatten().flatten() {
            let file = entry.file_name();
            let name = file.to_str().and_then(|f| f.strip_prefix(PREFIX)?.strip_suffix(SUFFIX));
            if let Some(name) = name.filter(|name| is_name(name)) {
                found.entry(name.to_owned()).or_insert_with(|| entry.path());
            }
        }
        found
    }

    /// Loads the first `libanyccl_backend_NAME.so`. A broken one is an error, never passed over.
    pub fn load(&self, name: &str) -> Result<Plugin> {
        let name = name.trim().to_ascii_lowercase();
        if !is_name(&name) {
            let rule = "its name is of a-z, 0-9, _ and -, and its path has a slash";
            return Err(Error::NotFound(rule.into()));
        }
        let (file, folders) = (format!("{PREFIX}{name}{SUFFIX}"), self.folders());
        // A link to nothing counts as a broken plug-in.
        let is_there = |path: &PathBuf| path.symlink_metadata().is_ok();
        let Some(path) = folders.iter().map(|folder| folder.join(&file)).find(is_there) else {
            let looked: Vec<_> = folders.iter().map(|f| f.display().to_string()).collect();
            return Err(Error::NotFound(match looked.as_slice() {
                [] => format!("ANYCCL_PLUGIN_PATH has no folder to search for {file}"),
                _ => format!("there is no {file} in {}", looked.join(", ")),
            }));
        };
        let plugin = Plugin::load(&path)?;
        if plugin.name() != name {
            let (path, own) = (path.display(), plugin.name());
            return Err(Error::Unavailable(format!("plug-in {path} is backend {own}, not {name}")));
        }
        Ok(plugin)
    }
}

/// A program that links the library statically has no such folder, unless it is the command.
fn beside_library() -> Option<PathBuf> {
    let file = own_file()?;
    if env::current_exe().ok()? != file {
        return Some(file.parent()?.join("anyccl"));
    }
    beside_command(&file)
}

/// Outside a prefix's `bin`, the folder above may be anybody's.
fn beside_command(file: &Path) -> Option<PathBuf> {
    file.ends_with("bin/anyccl").then_some(file.parent()?.parent()?.join("lib/anyccl"))
}

/// The file that holds this code. `dladdr` may give a path relative to an old working directory.
fn own_file() -> Option<PathBuf> {
    let here = (own_file as *const ()).addr();
    let maps = fs::read("/proc/self/maps").ok()?;
    maps.split(|&byte| byte == b'\n').find_map(|line| {
        let (fields, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
        let (start, end) = str::from_utf8(fields).ok()?.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        range.contains(&here).then(|| OsStr::from_bytes(path).into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_installed_command_has_a_folder_of_plug_ins() {
        let beside = |file| beside_command(Path::new(file));
        assert_eq!(beside("/opt/ccl/bin/anyccl"), Some("/opt/ccl/lib/anyccl".into()));
        assert_eq!([beside("/scratch/mine/anyccl"), beside("/usr/bin/train")], [None, None]);
    }
}
