//! The list of cases, and the thresholds under which they run.

use anyhow::Result;
use selvedge::{Builder, Endpoint, Level, Options, Protocol};

use super::exit_early::{self, Departure};
use super::trial::Trial;
use super::{Plan, atomics, messages, remote};
use crate::status::Status;

/// Settings that send messages down paths which the defaults hide.
pub struct Profile {
    pub name: &'static str,
    settings: &'static [(&'static str, &'static str)],
    /// Longer messages would show nothing new.
    pub max_size: usize,
}

const PROFILES: &[Profile] = &[
    Profile { name: "default", settings: &[], max_size: usize::MAX },
    Profile {
        name: "tight",
        settings: &[
            ("inline_limit", "32"),
            ("zero_copy_threshold", "256"),
            ("fragment_size", "1000"),
            ("rendezvous_threshold", "2k"),
            ("direct_threshold", "8k"),
        ],
        max_size: 64 << 10,
    },
    Profile {
        name: "eager",
        settings: &[("rendezvous_threshold", "inf"), ("zero_copy_threshold", "inf")],
        max_size: 512 << 10,
    },
    Profile {
        name: "streamed",
        settings: &[("rendezvous_threshold", "1"), ("direct_copy", "off")],
        max_size: 512 << 10,
    },
    Profile { name: "cramped", settings: &[("ring_slots", "2"), ("payload_budget", "4k")], max_size: 64 << 10 },
];

impl Profile {
    pub fn builder(&self) -> Result<Builder> {
        Ok(self.settings.iter().try_fold(Endpoint::builder(), |builder, (name, value)| builder.set(name, value))?)
    }
}

type Check = fn(&Trial) -> Result<()>;

#[derive(Clone, Copy)]
pub enum Case {
    /// It runs at every size, with each side leading.
    Sized(Check),
    /// It runs once with each side leading.
    Once(Check),
    ExitEarly(Departure),
}

const CASES: &[(&str, Case)] = &[
    ("send", Case::Sized(messages::plain)),
    ("tagged", Case::Sized(|trial| messages::expected(trial, Options::new()))),
    ("transmit", Case::Sized(|trial| messages::expected(trial, Options::new().level(Level::Transmit)))),
    ("delivery", Case::Sized(|trial| messages::expected(trial, Options::new().level(Level::Delivery)))),
    ("force-eager", Case::Sized(|trial| messages::expected(trial, Options::new().protocol(Protocol::Eager)))),
    ("force-rendezvous", Case::Sized(|trial| messages::expected(trial, Options::new().protocol(Protocol::Rendezvous)))),
    ("unexpected", Case::Sized(messages::unexpected)),
    ("synchronous", Case::Sized(messages::synchronous)),
    ("truncated", Case::Sized(messages::truncated)),
    ("vector", Case::Sized(messages::vector)),
    ("claim", Case::Sized(messages::claim)),
    ("active", Case::Sized(messages::active)),
    ("both-ways", Case::Sized(messages::both_ways)),
    ("self", Case::Sized(messages::to_self)),
    ("order", Case::Once(messages::order)),
    ("wildcard", Case::Once(messages::wildcard)),
    ("cancel", Case::Once(messages::cancel)),
    ("write", Case::Sized(remote::write)),
    ("write-data", Case::Sized(remote::write_with_data)),
    ("write-flush", Case::Sized(remote::write_then_flush)),
    ("read", Case::Sized(remote::read)),
    ("rma-vector", Case::Sized(remote::vector)),
    ("fence", Case::Sized(remote::fence)),
    ("refused", Case::Once(remote::refused)),
    ("atomic-counter", Case::Once(atomics::counter)),
    ("atomic-array", Case::Once(atomics::arrays)),
];

pub struct Entry {
    pub name: String,
    pub profile: &'static Profile,
    pub case: Case,
}

/// The cases that `plan` asks for: at least one.
pub fn select(plan: &Plan) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for profile in PROFILES {
        entries.extend(CASES.iter().map(|&(name, case)| Entry {
            name: format!("{}/{name}", profile.name),
            profile,
            case,
        }));
    }
    entries.extend(exit_early::departures().filter(|_| plan.exit_early).map(|departure| Entry {
        name: format!("exit-early/{departure}"),
        profile: &PROFILES[0],
        case: Case::ExitEarly(departure),
    }));
    let has_any = |entry: &Entry, texts: &[String]| texts.iter().any(|text| entry.name.contains(text.trim()));
    entries.retain(|entry| (plan.only.is_empty() || has_any(entry, &plan.only)) && !has_any(entry, &plan.skip));
    if entries.is_empty() {
        return Err(Status::Usage.because("no case matches; `selvedge test --exit-early --list` names them all"));
    }
    Ok(entries)
}
