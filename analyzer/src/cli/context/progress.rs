//! A progress bar, for long work at a terminal.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use super::Context;
use crate::scan::Progress;

/// Work that ends sooner shows nothing.
const DELAY: Duration = Duration::from_millis(400);
const TICK: Duration = Duration::from_millis(100);
const STEPS: u64 = 1000;

impl Context {
    /// Does `work`, which must not print, and shows a bar if it takes long. Work that ignores its
    /// [`Progress`] gets a spinner.
    pub fn with_progress<T>(&self, label: &str, work: impl FnOnce(&Progress) -> T) -> T {
        let progress = &Progress::default();
        if !io::stderr().is_terminal() {
            return work(progress);
        }
        std::thread::scope(|scope| {
            let (_working, ended) = mpsc::channel();
            scope.spawn(move || show(label, progress, &ended));
            work(progress)
        })
    }
}

fn show(label: &str, progress: &Progress, ended: &Receiver<()>) {
    let goes_on = |wait| ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout);
    if !goes_on(DELAY) {
        return;
    }
    let bar = ProgressBar::new(STEPS).with_message(label.to_owned());
    while goes_on(TICK) {
        let (template, share) = match progress.share() {
            Some(share) => ("{msg} {bar:40} {percent}%, {eta} left", share),
            None => ("{msg} {spinner} {elapsed}", 0.0),
        };
        if let Ok(style) = ProgressStyle::with_template(template) {
            bar.set_style(style);
        }
        bar.set_position((share * STEPS as f64) as u64);
        bar.tick();
    }
    bar.finish_and_clear();
}
