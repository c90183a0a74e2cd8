//! Adds our libraries to the user's own `LD_PRELOAD`, wherever that is set.

use std::ffi::OsString;

pub const PRELOAD: &str = "LD_PRELOAD";
/// These insist on being first.
const SANITIZERS: [&str; 5] = ["libasan", "libtsan", "liblsan", "libhwasan", "libclang_rt."];

/// Ours come before any other libfabric or UCX that the user preloads.
pub fn merge(ours: &str, theirs: &str) -> String {
    let is_other = |library: &&str| !library.is_empty() && !ours.split(':').any(|own| own == *library);
    let (first, last): (Vec<_>, Vec<_>) =
        theirs.split([':', ' ']).filter(is_other).partition(|it| SANITIZERS.iter().any(|name| it.contains(name)));
    [first, vec![ours], last].concat().join(":")
}

/// A program that is linked with AddressSanitizer refuses any preload, for fear of a second `malloc`. We have none.
pub fn sanitizer_options() -> Option<(OsString, OsString)> {
    const NAME: &str = "ASAN_OPTIONS";
    let given = std::env::var(NAME).unwrap_or_default();
    let options = format!("verify_asan_link_order=0:{given}");
    (!given.contains("verify_asan_link_order")).then(|| (NAME.into(), options.trim_end_matches(':').into()))
}

/// Mends `-x LD_PRELOAD=a`, `-genv LD_PRELOAD a`, `env LD_PRELOAD=a` and `--export=ALL,LD_PRELOAD=a`.
pub fn merge_into_command(ours: &str, command: &mut [OsString]) {
    for at in 0..command.len() {
        let Some(word) = command[at].to_str() else { continue };
        let is_value = at >= 2 && command[at - 1] == PRELOAD && command[at - 2].to_string_lossy().ends_with("env");
        let assignment =
            word.split_once("LD_PRELOAD=").filter(|(before, _)| before.is_empty() || word.starts_with('-'));
        if is_value {
            command[at] = merge(ours, word).into();
        } else if let Some((before, rest)) =
            assignment.filter(|(_, rest)| rest.split(' ').all(|it| it.is_empty() || it.contains(".so")))
        {
            let (value, after) = rest.split_at(rest.find(',').unwrap_or(rest.len()));
            command[at] = format!("{before}{PRELOAD}={}{after}", merge(ours, value)).into();
        }
    }
}

#[test]
fn every_way_to_set_it_gets_ours_once() {
    assert_eq!(merge("a.so:b.so", "p.so b.so:/x/libasan.so.8"), "/x/libasan.so.8:a.so:b.so:p.so");
    for (given, mended) in [
        ("-x|LD_PRELOAD=p.so", "-x|LD_PRELOAD=a.so:p.so"),
        ("-x|LD_PRELOAD|./app", "-x|LD_PRELOAD|./app"),
        ("-genv|LD_PRELOAD|p.so", "-genv|LD_PRELOAD|a.so:p.so"),
        ("env|LD_PRELOAD=|app", "env|LD_PRELOAD=a.so|app"),
        ("--export=ALL,LD_PRELOAD=p.so,A=1", "--export=ALL,LD_PRELOAD=a.so:p.so,A=1"),
        ("sh|-c|LD_PRELOAD=p.so app", "sh|-c|LD_PRELOAD=p.so app"),
    ] {
        let mut command: Vec<OsString> = given.split('|').map(Into::into).collect();
        merge_into_command("a.so", &mut command);
        assert_eq!(command.join("|".as_ref()), mended);
    }
}
