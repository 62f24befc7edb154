//! What every command shares: remarks, errors and the exit code.

use std::process::ExitCode;

use crate::Result;

#[derive(Default)]
pub struct Context {}

impl Context {
    /// Reports how a command ended.
    pub fn finish(&self, result: Result<()>) -> ExitCode {
        let Err(error) = result else { return ExitCode::SUCCESS };
        eprintln!("error: {error}\nhelp: {}", error.help());
        ExitCode::from(2)
    }
}
