//! Values as text. Parsers take any letter case and stray spaces, and their errors say what was expected.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::settings::LevelFilter;

pub(crate) type Parsed<T> = Result<T, String>;

const SIZE_UNITS: [(&str, u128); 5] = [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("", 1)];
const SECOND: u128 = 1_000_000_000;
const TIME_UNITS: [(&str, u128); 6] =
    [("h", 3600 * SECOND), ("min", 60 * SECOND), ("s", SECOND), ("ms", 1_000_000), ("us", 1000), ("ns", 1)];

/// Parses a number of bytes, such as `4096`, `64k`, `64KiB` or `1.5 MB`. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let (number, unit) = split_unit(text);
    let shift = match unit.strip_suffix('b').unwrap_or(&unit) {
        "" => Some(0),
        "k" | "ki" => Some(10),
        "m" | "mi" => Some(20),
        "g" | "gi" => Some(30),
        "t" | "ti" => Some(40),
        _ => None,
    };
    let size = shift.and_then(|shift| scale(number, 1 << shift)?.try_into().ok());
    size.ok_or_else(|| "expected a size such as 4096, 64k or 1MiB".to_owned())
}

/// Prints a number of bytes exactly, in the largest unit that divides it.
pub fn format_size(size: usize) -> String {
    in_largest_unit(size as u128, &SIZE_UNITS)
}

/// Parses a time, such as `500ms`, `1.5s` or `10min`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let (number, unit) = split_unit(text);
    let unit = match unit.as_str() {
        "" | "sec" | "secs" | "second" | "seconds" => "s",
        "m" | "mins" | "minute" | "minutes" => "min",
        "hour" | "hours" => "h",
        "µs" => "us",
        other => other,
    };
    let factor = TIME_UNITS.iter().find(|(name, _)| *name == unit);
    let nanos = factor.and_then(|&(_, factor)| scale(number, factor)?.try_into().ok());
    nanos.map(Duration::from_nanos).ok_or_else(|| "expected a time such as 500ms, 30s or 10min".to_owned())
}

/// Prints a time exactly, in the largest unit that divides it.
pub fn format_duration(time: Duration) -> String {
    in_largest_unit(time.as_nanos(), &TIME_UNITS)
}

fn split_unit(text: &str) -> (&str, String) {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    (number, unit.trim().to_lowercase())
}

/// A decimal number times `factor`, if that is whole.
fn scale(number: &str, factor: u128) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let product = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(factor)?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    product.is_multiple_of(divisor).then_some(product / divisor)
}

fn in_largest_unit(amount: u128, units: &[(&str, u128)]) -> String {
    match units.iter().find(|(_, factor)| amount > 0 && amount.is_multiple_of(*factor)) {
        Some((name, factor)) => format!("{}{name}", amount / factor),
        None => "0".to_owned(),
    }
}

pub(crate) fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

pub(crate) fn is_any(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// Reads `on`, `off` and their usual synonyms, in any letter case.
pub fn parse_switch(text: &str) -> Option<bool> {
    let on = is_any(text.trim(), &["on", "1", "yes", "y", "true"]);
    (on || is_any(text.trim(), &["off", "0", "no", "n", "false"])).then_some(on)
}

pub(crate) fn switch(text: &str) -> Parsed<bool> {
    parse_switch(text).ok_or_else(|| "expected on or off".to_owned())
}

pub(crate) fn show_switch(on: bool) -> String {
    if on { "on" } else { "off" }.to_owned()
}

pub(crate) fn size_in(text: &str, range: RangeInclusive<usize>) -> Parsed<usize> {
    match parse_size(text)? {
        size if size < *range.start() => Err(format!("the least is {}", range.start())),
        size if size > *range.end() => Err(format!("the most is {}", range.end())),
        size => Ok(size),
    }
}

/// A number of things, which may be written as a size is.
pub(crate) fn count_in(text: &str, range: RangeInclusive<usize>) -> Parsed<usize> {
    parse_size(text).map_err(|_| format!("expected a whole number from {} to {}", range.start(), range.end()))?;
    size_in(text, range)
}

/// A size at which something starts: `auto` is `None`, and `inf` is never.
pub(crate) fn threshold(text: &str) -> Parsed<Option<usize>> {
    match text {
        _ if is_any(text, &["auto"]) => Ok(None),
        _ if is_any(text, &["inf", "never"]) => Ok(Some(usize::MAX)),
        _ => parse_size(text).map(Some).map_err(|expected| format!("{expected}, or auto, or inf")),
    }
}

pub(crate) fn show_threshold(size: Option<usize>) -> String {
    match size {
        None => "auto".to_owned(),
        Some(usize::MAX) => "inf".to_owned(),
        Some(size) => format_size(size),
    }
}

pub(crate) fn port(text: &str) -> Parsed<u16> {
    text.trim().parse().ok().filter(|&port| port > 0).ok_or_else(|| "expected a port from 1 to 65535".to_owned())
}

pub(crate) fn port_range(text: &str) -> Parsed<Option<RangeInclusive<u16>>> {
    if is_any(text, &["any"]) {
        return Ok(None);
    }
    let (low, high) = text.split_once(['-', ':']).unwrap_or((text, text));
    let range = port(low)?..=port(high)?;
    if range.is_empty() { Err("the first port is above the last".to_owned()) } else { Ok(Some(range)) }
}

/// Also takes the names of libfabric's and UCX's levels.
pub(crate) fn log_level(text: &str) -> Parsed<Option<LevelFilter>> {
    Ok(Some(match text.to_ascii_lowercase().as_str() {
        "faults" => return Ok(None),
        "off" | "none" | "0" => LevelFilter::OFF,
        "error" | "fatal" => LevelFilter::ERROR,
        "warn" | "warning" | "diag" => LevelFilter::WARN,
        "info" => LevelFilter::INFO,
        "debug" => LevelFilter::DEBUG,
        "trace" | "req" | "data" | "async" | "func" | "poll" => LevelFilter::TRACE,
        _ => return Err("expected off, faults, error, warn, info, debug or trace".to_owned()),
    }))
}
