//! The table of settings. To add one: a field and a default in `Settings`, a row here, and then
//! `SELVEDGE_TEST_UPDATE=1 cargo test -p selvedge-base`, which rewrites `docs/settings.md`.

use std::time::Duration;

use crate::settings::value::*;
use crate::settings::{RAILS_MAX, Settings, interfaces};

pub(crate) struct Row {
    /// Without the prefix.
    pub name: &'static str,
    pub help: &'static str,
    /// Takes trimmed text, and changes nothing if it fails.
    pub parse: fn(&mut Settings, &str) -> Parsed<()>,
    pub show: fn(&Settings) -> String,
}

macro_rules! row {
    ($name:literal, $field:ident, $parse:expr, $show:expr, $help:literal) => {
        Row {
            name: $name,
            help: $help,
            parse: |settings, text| {
                let parse: fn(&str) -> Parsed<_> = $parse;
                parse(text).map(|value| settings.$field = value)
            },
            show: |settings| show_with(settings.$field.clone(), $show),
        }
    };
}

/// Lets a closure in a row learn its argument's type from the field.
fn show_with<T>(value: T, show: fn(T) -> String) -> String {
    show(value)
}

#[rustfmt::skip]
pub(crate) const ROWS: &[Row] = &[
    row!("TRANSPORTS", transports, str::parse, |paths| paths.to_string(),
        "The paths that may carry data: any of `shm`, `tcp`, `udp`, `rc`, `ud`, `efa` and `mlx5`. `all` leaves out `mlx5`, \
         and `all,mlx5` has it. `tcp` alone sends local traffic over TCP too."),
    row!("INTERFACES", interfaces,
        interfaces::parse,
        |names| if names.is_empty() { "all".to_owned() } else { names.join(",") },
        "The network interfaces to use, by name or subnet, such as `eth0,ib*` or `10.1.0.0/16`. All after a `^` are \
         left out, as in `^docker0,virbr0` or `eth*,^eth3`."),
    row!("RAILS", rails, |text| (!is_any(text, &["auto"])).then(|| count_in(text, 1..=RAILS_MAX)).transpose(),
        |count| count.map_or("auto".to_owned(), |count| count.to_string()),
        "The most TCP connections to one peer while bulk data waits, up to 64. `auto` allows 32, and 1 keeps to one."),
    row!("PORT_RANGE", port_range, port_range,
        |range| range.map_or("any".to_owned(), |range| format!("{}-{}", range.start(), range.end())),
        "The ports to listen on, such as `50000-50100`. Each endpoint takes one."),
    row!("KEY", key, |text| Ok((!text.is_empty()).then(|| text.as_bytes().to_vec())),
        |key| if key.is_some() { "(hidden)" } else { "(none)" }.to_owned(),
        "A secret that peers must share to connect by a plain `host:port` address. It is never printed."),
    row!("DIRECT_COPY", direct_copy, switch, show_switch,
        "Let local peers copy large messages straight between their address spaces, where the kernel allows it."),
    row!("ALLOW_PTRACE", allow_ptrace, switch, show_switch,
        "Call `PR_SET_PTRACER`, so that direct copy works under Yama. Any process of the same user can then trace \
         this one."),
    row!("INLINE_LIMIT", inline_limit, |text| size_in(text, 0..=4096), format_size,
        "The longest message that is sent inline, at most 4096."),
    row!("ZERO_COPY_THRESHOLD", zero_copy_threshold, threshold, show_threshold,
        "The size from which a payload leaves from the caller's buffer without a copy."),
    row!("RENDEZVOUS_THRESHOLD", rendezvous_threshold, threshold, show_threshold,
        "The size from which a message stays with its sender until a receive matches it."),
    row!("DIRECT_THRESHOLD", direct_threshold, threshold, show_threshold,
        "The size from which a transfer copies directly instead of streaming. With `auto`, local peers time both."),
    row!("FRAGMENT_SIZE", fragment_size, fragment_size, show_threshold,
        "The most payload in one frame, at least 64."),
    row!("SEND_QUEUE", send_queue, |text| count_in(text, 1..=1 << 24), |count| count.to_string(),
        "How many operations may wait for room before a libfabric call returns `-FI_EAGAIN`."),
    row!("RING_SLOTS", ring_slots, ring_slots, |count| count.to_string(),
        "The slots in each shared-memory ring: a power of two from 2 to 256."),
    row!("RDMA_DEVICE", rdma_device, |text| Ok((!is_any(text, &["auto", ""])).then(|| text.to_owned())),
        |name| name.unwrap_or("auto".to_owned()),
        "The RDMA ports to use, such as `mlx5_0` or `mlx5_0:2,mlx5_1:2`. All after a `^` are left out."),
    row!("RDMA_GID_INDEX", rdma_gid_index, byte_or_auto, show_or_auto,
        "The GID that RDMA packets come from. On RoCE, `auto` prefers version 2 with an IPv4 address."),
    row!("RDMA_TRAFFIC_CLASS", rdma_traffic_class, byte_or_auto, show_or_auto,
        "The traffic class of RoCE packets, which is four times the DSCP, plus the ECN bits. `auto` takes the port's, \
         or else 106."),
    row!("RDMA_SERVICE_LEVEL", rdma_service_level, service_level, |level| level.to_string(),
        "The service level of InfiniBand packets, from 0 to 15."),
    row!("RDMA_PKEY", rdma_pkey, pkey, |key| key.map_or("auto".to_owned(), |key| format!("{key:#06x}")),
        "The partition key, such as `0x8001`. `auto` takes the first of which the port is a full member."),
    row!("RDMA_CONNECTIONS", rdma_connections, |text| count_in(text, 1..=1 << 20), |count| count.to_string(),
        "The most peers of an endpoint that use `rc`. The quiet ones beyond go by `ud`, if that is allowed."),
    row!("RDMA_CACHE", rdma_cache, switch, show_switch,
        "Keep host memory pinned between transfers although it is not registered, by watching it with `userfaultfd`."),
    row!("RDMA_QUEUE_DEPTH", rdma_queue_depth, |text| count_in(text, 1..=4096), |count| count.to_string(),
        "The most requests in each send and receive queue of an RDMA device. The receives of `rc` grow to eight times \
         as many. Each locks up to 8 KiB."),
    row!("VERBS_LIBRARY", verbs_library, |text| Ok((!text.is_empty()).then(|| text.into())),
        |file| file.map_or("(none)".to_owned(), |file| file.display().to_string()),
        "A library to load in place of `libibverbs.so.1`, `libefa.so.1` and `libmlx5.so.1`."),
    row!("PAYLOAD_BUDGET", payload_budget, parse_size, format_size,
        "The bytes of unmatched messages that a receiver keeps. Beyond it, senders announce messages and keep the \
         data."),
    row!("HEADER_BUDGET", header_budget, |text| count_in(text, 1..=1 << 30), |count| count.to_string(),
        "The number of unmatched messages that a receiver keeps. Beyond it, new messages wait."),
    row!("NETWORK_TIMEOUT", network_timeout, network_timeout, |time| time.map_or("auto".to_owned(), format_duration),
        "How long a peer may be out of reach before it is lost. `auto` is 30 s for a caller that asks to hear of \
         failures, and 10 min for the rest, such as MPI."),
    row!("LOST_PEER", exit_on_lost_peer, lost_peer, |exits| if exits { "exit" } else { "report" }.to_owned(),
        "What a lost peer does: `report` fails its operations, and `exit` also ends this process with status 69."),
    row!("CLOSE_TIMEOUT", close_timeout, parse_duration, format_duration,
        "How long closing or exiting waits for accepted messages to leave."),
    row!("AUTO_PROGRESS", auto_progress, switch, show_switch,
        "Let the service thread take over an endpoint that nobody polls after 1 ms instead of 10."),
    row!("STATS", stats, switch, show_switch,
        "Print what each path carried to standard error, at close."),
    row!("STATS_DIR", stats_dir, |text| Ok((!text.is_empty()).then(|| text.into())),
        |dir| dir.map_or("(none)".to_owned(), |dir| dir.display().to_string()),
        "A directory where each endpoint writes its statistics as a JSON file, at close."),
    row!("LOG_LEVEL", log_level, log_level, |level| level.map_or("faults".to_owned(), |level| level.to_string()),
        "How much to log to standard error: `off`, `error`, `warn`, `info`, `debug` or `trace`. `faults` prints the first fault of each kind, and later a count."),
];

fn byte_or_auto(text: &str) -> Parsed<Option<u8>> {
    (!is_any(text, &["auto"])).then(|| count_in(text, 0..=255).map(|value| value as u8)).transpose()
}

fn show_or_auto(value: Option<u8>) -> String {
    value.map_or("auto".to_owned(), |value| value.to_string())
}

fn service_level(text: &str) -> Parsed<u8> {
    if is_any(text, &["auto"]) { Ok(0) } else { count_in(text, 0..=15).map(|level| level as u8) }
}

fn pkey(text: &str) -> Parsed<Option<u16>> {
    if is_any(text, &["auto"]) {
        return Ok(None);
    }
    let key = match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u16::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    };
    key.filter(|key| key & 0x7fff != 0).map(Some).ok_or_else(|| "expected auto, or a key such as 0x8001".to_owned())
}

fn fragment_size(text: &str) -> Parsed<Option<usize>> {
    if is_any(text, &["auto"]) { Ok(None) } else { size_in(text, 64..=1 << 30).map(Some) }
}

fn ring_slots(text: &str) -> Parsed<usize> {
    let slots = size_in(text, 2..=256).ok().filter(|slots| slots.is_power_of_two());
    slots.ok_or_else(|| "expected a power of two from 2 to 256".to_owned())
}

fn network_timeout(text: &str) -> Parsed<Option<Duration>> {
    let time = if is_any(text, &["auto"]) { None } else { Some(parse_duration(text)?) };
    if time == Some(Duration::ZERO) { Err("it must be above zero".to_owned()) } else { Ok(time) }
}

fn lost_peer(text: &str) -> Parsed<bool> {
    let exits = is_any(text, &["exit"]);
    if exits || is_any(text, &["report"]) { Ok(exits) } else { Err("expected `report` or `exit`".to_owned()) }
}
