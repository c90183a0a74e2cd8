//! Output, the progress bar and Ctrl-C.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use signal_hook::consts::{SIGINT, SIGPIPE, SIGTERM};
use signal_hook::iterator::Signals;

use crate::status::Status;

static JSON: AtomicBool = AtomicBool::new(false);
static WINDS_DOWN: AtomicBool = AtomicBool::new(false);
static INTERRUPTED: AtomicBool = AtomicBool::new(false);
static BAR: LazyLock<Mutex<ProgressBar>> = LazyLock::new(|| Mutex::new(ProgressBar::hidden()));

pub fn choose_json(json: bool) {
    JSON.store(json, Relaxed);
}

pub fn wants_json() -> bool {
    JSON.load(Relaxed)
}

/// Prints a line on standard output, whatever the format.
pub fn print(line: impl Display) {
    // A write to a pipe may block, and Ctrl-C must still get at the bar.
    let write = || writeln!(io::stdout().lock(), "{line}");
    let written = if io::stdout().is_terminal() { bar().suspend(write) } else { write() };
    if written.is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        signal_hook::low_level::exit(128 + SIGPIPE);
    }
}

/// Prints a line of the text format.
pub fn text(line: impl Display) {
    if !wants_json() {
        print(line);
    }
}

/// Prints a document of the JSON format, on one line.
pub fn json(document: &impl Serialize) {
    if wants_json() {
        print(serde_json::to_string(document).expect("reports have only text as keys"));
    }
}

/// Prints a line on standard error.
pub fn remark(line: impl Display) {
    let _ = bar().suspend(|| io::stderr().write_all(format!("selvedge: {line}\n").as_bytes()));
}

pub fn report_error(error: &anyhow::Error) {
    remark(format_args!("{error:#}"));
    json(&serde_json::json!({ "error": format!("{error:#}") }));
}

/// Makes a file that an option names.
pub fn create(path: &Path) -> anyhow::Result<File> {
    File::create(path).map_err(|error| Status::Usage.because(format!("cannot write {}: {error}", path.display())))
}

/// Lays `rows` out in columns, each line after `indent`.
pub fn table(indent: &str, rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: String = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{indent}{}", cells.trim_end())
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A bar on standard error, if that is a terminal. It vanishes when dropped.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(steps: usize) -> Self {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}").expect("the template is valid");
        let progress = ProgressBar::new(steps as u64).with_style(style);
        *bar() = progress.clone();
        Self(progress)
    }

    pub fn advance(&self) {
        self.0.inc(1);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

fn bar() -> MutexGuard<'static, ProgressBar> {
    BAR.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes Ctrl-C and SIGTERM tidy the terminal and end the tool at once, through `exit`.
pub fn catch_interrupts(exit: fn(i32) -> !) -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        for signal in &mut signals {
            if INTERRUPTED.swap(true, Relaxed) || !WINDS_DOWN.load(Relaxed) {
                bar().finish_and_clear();
                remark("interrupted");
                exit(128 + signal);
            }
        }
    })?;
    Ok(())
}

/// Whether the user has asked the tool to stop. Once this has been called, it takes a second signal to force that.
pub fn should_wind_down() -> bool {
    WINDS_DOWN.store(true, Relaxed);
    INTERRUPTED.load(Relaxed)
}
