//! The results of the cases, as text, JSON and JUnit XML.

use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::Write as _;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::json;

use crate::console;
use crate::status::Status;

#[derive(Serialize)]
pub struct Verdict {
    name: String,
    seconds: f64,
    error: Option<String>,
}

/// What happened between one client and its server.
#[derive(Serialize)]
pub struct Report {
    name: String,
    pub path: Option<&'static str>,
    pub memory: String,
    passed: usize,
    failed: usize,
    /// Why the two sides could not go on.
    error: Option<String>,
    cases: Vec<Verdict>,
    #[serde(skip)]
    status: Status,
}

impl Verdict {
    pub fn new(name: String, took: Duration, client: Option<String>, server: Option<String>) -> Self {
        let sides = [("client", client), ("server", server)];
        let errors: Vec<_> =
            sides.into_iter().filter_map(|(side, error)| Some(format!("{side}: {}", error?))).collect();
        Self { name, seconds: took.as_secs_f64(), error: (!errors.is_empty()).then(|| errors.join("\n")) }
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some()
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let word = if self.error.is_some() { "FAIL" } else { "ok" };
        write!(out, "{word:6}{:46}{:7.2} s", self.name, self.seconds)?;
        self.error.iter().flat_map(|error| error.lines()).try_for_each(|line| write!(out, "\n        {line}"))
    }
}

impl Report {
    pub fn new(name: &str) -> Self {
        let (name, memory) = (name.to_owned(), "host".to_owned());
        Self { name, path: None, memory, passed: 0, failed: 0, error: None, cases: Vec::new(), status: Status::Success }
    }

    pub fn add(&mut self, verdict: Verdict) {
        *if verdict.error.is_some() { &mut self.failed } else { &mut self.passed } += 1;
        self.cases.push(verdict);
    }

    pub fn end(&mut self, ran: Result<()>) {
        self.status = match &ran {
            _ if self.failed > 0 => Status::Failed,
            Ok(()) => Status::Success,
            Err(error) => Status::of(error),
        };
        self.error = ran.err().map(|error| format!("{error:#}"));
    }

    /// Prints the client's summary.
    pub fn conclude(&self) -> Status {
        console::text(self.counts());
        if let Some(error) = &self.error {
            console::remark(error);
        }
        console::json(self);
        self.status
    }

    /// Prints what the server says when a client has ended.
    pub fn announce(&self) {
        self.cases.iter().filter(|verdict| verdict.error.is_some()).for_each(console::text);
        self.summarise();
    }

    /// Sums several up as one, which has the cases of them all.
    pub fn merge(&mut self, reports: Vec<Self>) -> Result<()> {
        let errors: Vec<_> =
            reports.iter().filter_map(|it| Some(format!("{}: {}", it.name, it.error.as_ref()?))).collect();
        for report in reports {
            let rename = |case: Verdict| Verdict { name: format!("{}/{}", report.name, case.name), ..case };
            report.cases.into_iter().map(rename).for_each(|case| self.add(case));
        }
        if errors.is_empty() { Ok(()) } else { Err(Status::Failed.because(errors.join("; "))) }
    }

    pub fn summarise(&self) {
        console::text(format_args!("{}: {}", self.name, self.counts()));
        if let Some(error) = &self.error {
            console::remark(error);
        }
    }

    fn counts(&self) -> String {
        let ending = if self.error.is_some() { "; cut short" } else { "" };
        let path = self.path.map(|path| format!(" over {path}, with {} memory", self.memory)).unwrap_or_default();
        format!("{} passed, {} failed{path}{ending}", self.passed, self.failed)
    }
}

/// Prints the server's summary. Clients that died or stalled count against it only if no other passed.
pub fn conclude_clients(reports: &[Report]) -> Status {
    let count = |status| reports.iter().filter(|report| report.status == status).count();
    let [passed, failed, mismatched, lost] = [Status::Success, Status::Failed, Status::Usage, Status::Lost].map(count);
    console::text(format_args!("clients: {passed} passed, {failed} failed, {mismatched} mismatched, {lost} lost"));
    console::json(
        &json!({ "passed": passed, "failed": failed, "mismatched": mismatched, "lost": lost, "clients": reports }),
    );
    match (failed, mismatched, passed) {
        (1.., _, _) => Status::Failed,
        (_, 1.., _) => Status::Usage,
        (_, _, 0) => Status::Lost,
        _ => Status::Success,
    }
}

/// The JUnit file, if one was asked for. It is made before the cases run, so that a wrong path wastes no time.
pub struct Junit(Option<File>);

impl Junit {
    pub fn create(path: Option<&Path>) -> Result<Self> {
        path.map(console::create).transpose().map(Self)
    }

    pub fn write(self, reports: &[Report]) -> Result<()> {
        let Some(mut file) = self.0 else { return Ok(()) };
        let mut xml = String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n");
        for report in reports {
            let (name, failed, errors) = (escape(&report.name), report.failed, usize::from(report.error.is_some()));
            let tests = report.cases.len() + errors;
            writeln!(xml, r#"  <testsuite name="{name}" tests="{tests}" failures="{failed}" errors="{errors}">"#)?;
            for Verdict { name, seconds, error } in &report.cases {
                let (class, name) = name.split_once('/').unwrap_or(("", name));
                let failure = error.as_deref().map(|error| format!(r#"<failure message="{}"/>"#, escape(error)));
                let failure = failure.unwrap_or_default();
                writeln!(
                    xml,
                    r#"    <testcase classname="{class}" name="{name}" time="{seconds:.3}">{failure}</testcase>"#
                )?;
            }
            if let Some(error) = &report.error {
                writeln!(xml, r#"    <testcase name="session"><error message="{}"/></testcase>"#, escape(error))?;
            }
            xml.push_str("  </testsuite>\n");
        }
        writeln!(file, "{xml}</testsuites>").context("cannot write the JUnit file")
    }
}

fn escape(text: &str) -> String {
    let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('"', "&quot;").replace('\n', "&#10;");
    escaped.replace(char::is_control, " ")
}
