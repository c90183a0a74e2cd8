//! A `tracing` subscriber for programs that have none: one line on standard error for each event.

use std::fmt::{Debug, Write as _};
use std::sync::OnceLock;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::settings::LevelFilter;

struct StandardError(LevelFilter);

static SINK: OnceLock<fn(Level, &str) -> bool> = OnceLock::new();

/// Offers the text of each later event to `sink`. What it does not take, by returning false, goes to standard error.
/// Only the first call has an effect.
pub fn redirect_log(sink: fn(Level, &str) -> bool) {
    let _ = SINK.set(sink);
}

pub(crate) fn start(level: LevelFilter) {
    // It fails if the program has a subscriber, which then gets our events.
    let _ = tracing::subscriber::set_global_default(StandardError(level));
}

impl Subscriber for StandardError {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && *metadata.level() <= self.0
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.0)
    }

    fn event(&self, event: &Event) {
        let (level, mut text) = (*event.metadata().level(), String::new());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(text, " {value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        if !SINK.get().is_some_and(|sink| sink(level, text.trim_start())) {
            let line = format!("selvedge[{}] {}:{text}\n", std::process::id(), level.as_str().to_ascii_lowercase());
            crate::system::files::say(&line);
        }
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
