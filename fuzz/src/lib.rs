//! Makes a libFuzzer program of some harnesses. Each harness lives beside its parser, where `cargo test` runs it too.

use std::path::Path;

use selvedge_base::settings::{LevelFilter, Settings};
use selvedge_test_kit::Harness;

/// An input's first byte picks the harness.
#[macro_export]
macro_rules! target {
    ($($harness:expr),+) => {
        libfuzzer_sys::fuzz_target!(init: $crate::start(&[$($harness),+]), |input: &[u8]| {
            let harnesses = [$($harness),+];
            if let Some((&first, rest)) = input.split_first() {
                (harnesses[usize::from(first) % harnesses.len()].run)(rest);
            }
        });
    };
}

/// Puts the samples into the corpus, which libFuzzer reads next.
pub fn start(harnesses: &[Harness]) {
    // The faults are the run's own.
    Settings { log_level: Some(LevelFilter::OFF), ..Settings::default() }.start_logging();
    let Some(corpus) = std::env::var_os("SELVEDGE_TEST_CORPUS") else { return };
    for (first, harness) in (0..).zip(harnesses) {
        for (number, sample) in (harness.samples)().iter().enumerate() {
            let file = Path::new(&corpus).join(format!("sample-{first}-{number}"));
            std::fs::write(file, [&[first], &sample[..]].concat()).expect("the corpus is a folder");
        }
    }
}
