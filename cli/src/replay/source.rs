//! What the command's path stands for: some traces, or the newest of a recording's runs.

use std::path::{Path, PathBuf};

use anyccl_trace::Files;
use serde::Serialize;

use crate::failure::{Failure, Result};

pub struct Source {
    pub files: Files,
    pub runs: Runs,
}

/// A folder that `ANYCCL_TRACE` has named holds one for each run.
#[derive(Serialize)]
pub struct Runs {
    newest_run: Option<String>,
    /// The oldest first.
    earlier_runs: Vec<String>,
}

impl Source {
    pub fn at(path: &Path) -> Result<Self> {
        // A file has none, and `Files` says what is wrong with a bad folder.
        let mut folders = anyccl::recorded_runs(path).unwrap_or_default();
        let (newest, text) = (folders.pop(), |folder: &PathBuf| folder.display().to_string());
        let runs = Runs {
            newest_run: newest.as_ref().map(text),
            earlier_runs: folders.iter().map(text).collect(),
        };
        let files = Files::at(newest.as_deref().unwrap_or(path));
        Ok(Self {
            files: files.map_err(|problem| runs.explain(Failure::bad_input(problem)))?,
            runs,
        })
    }
}

impl Runs {
    /// Says which run was taken, if there was a choice.
    pub fn sentence(&self) -> Option<String> {
        let (newest, before) = self.newest_run.as_ref().zip(self.earlier_runs.last())?;
        let runs = self.earlier_runs.len() + 1;
        Some(format!(
            "This is the newest of {runs} runs, {newest}. For an earlier one, give its folder, such as {before}."
        ))
    }

    pub fn explain(&self, failure: Failure) -> Failure {
        let add =
            |message| self.sentence().into_iter().fold(message, |text, it| format!("{text}. {it}"));
        Failure { message: failure.message.map(add), ..failure }
    }
}
