//! What the settings that name files share.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::{Error, Result};

/// Stops one byte past `limit`, so that a reader can refuse an endless file.
pub fn read_up_to(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// As in "2 plans with digest 0123456789abcdef", for the ranks to compare.
pub fn summary(noun: &str, contents: impl ExactSizeIterator<Item = impl AsRef<[u8]>>) -> String {
    let count = contents.len();
    let digest = contents.fold(Sha256::new(), Digest::chain_update).finalize();
    let digest: String = digest[..8].iter().map(|byte| format!("{byte:02x}")).collect();
    match count {
        0 => format!("no {noun}s"),
        1 => format!("1 {noun} with digest {digest}"),
        many => format!("{many} {noun}s with digest {digest}"),
    }
}

/// Makes the folders, so that a bad one is an error before the ranks meet.
pub fn prepare_for_traces(folder: &Path) -> Result<PathBuf> {
    let made = fs::create_dir_all(folder.join("timeline")).and_then(|()| folder.canonicalize());
    made.map_err(|error| {
        Error::Config(format!("ANYCCL_TRACE: cannot create {}: {error}", folder.display()))
    })
}
