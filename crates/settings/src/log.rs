//! A `tracing` subscriber for programs that have none: one line on standard error for each event.

use std::fmt::{Debug, Write as _};
use std::io::Write as _;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::LevelFilter;

struct StandardError(LevelFilter);

pub(crate) fn start(level: LevelFilter) {
    if level != LevelFilter::OFF {
        // It fails if the program has a subscriber, which then gets our events.
        let _ = tracing::subscriber::set_global_default(StandardError(level));
    }
}

impl Subscriber for StandardError {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && *metadata.level() <= self.0
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.0)
    }

    fn event(&self, event: &Event) {
        let level = event.metadata().level().as_str().to_ascii_lowercase();
        let mut line = format!("selvedge[{}] {level}:", std::process::id());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        line.push('\n');
        let _ = std::io::stderr().write_all(line.as_bytes());
    }

    // Spans are never enabled.
    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
