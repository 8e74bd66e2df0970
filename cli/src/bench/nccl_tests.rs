//! What `--nccl-tests` changes: the meaning of `-n`, and the defaults.

use std::ffi::OsString;

use clap::Command;

pub const FLAG: &str = "nccl-tests";

const DEFAULTS: [(&str, &str); 5] =
    [("iters", "20"), ("warmup", "1"), ("average", "1"), ("blocking", "0"), ("step", "1M")];
/// Of `-b` and of `-e`.
pub const DEFAULT_BYTES: usize = 32 << 20;

/// The flags of `bench`, as they are for this command line.
pub fn adapt(bench: Command, mut words: impl Iterator<Item = OsString>) -> Command {
    if !words.any(|word| word.to_str().and_then(|it| it.strip_prefix("--")) == Some(FLAG)) {
        return bench;
    }
    let bench = bench.mut_arg("ranks", |it| it.short(None)).mut_arg("iters", |it| it.short('n'));
    (DEFAULTS.into_iter())
        .fold(bench, |bench, (flag, value)| bench.mut_arg(flag, |it| it.default_value(value)))
        // Scripts add to a common line, and the last value counts.
        .args_override_self(true)
}
