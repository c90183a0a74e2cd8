//! Links the library with libfabric's name and symbol versions.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    cc::Build::new().file("src/variadic.c").warnings_into_errors(true).compile("variadic");
    println!("cargo::rerun-if-changed=src/variadic.c");
    println!("cargo::rerun-if-changed=rare.ld");

    // The nodes are empty: the names in `exports.rs` carry their own versions.
    let script = PathBuf::from(variable("OUT_DIR")).join("versions.map");
    let later = (1..=9).map(|minor| format!("FABRIC_1.{minor} {{}} FABRIC_1.{};\n", minor - 1));
    std::fs::write(&script, format!("FABRIC_1.0 {{}};\n{}", later.collect::<String>())).expect("OUT_DIR is writable");

    // rustc adds a script without a name. GNU ld will not mix that with ours, but Rust's own lld will.
    let sysroot = Command::new(variable("RUSTC")).args(["--print", "sysroot"]).output().expect("rustc runs").stdout;
    let sysroot = String::from_utf8(sysroot).expect("the path of the sysroot is UTF-8");
    for argument in [
        &format!("-B{}/lib/rustlib/{}/bin/gcc-ld", sysroot.trim(), variable("HOST")),
        "-fuse-ld=lld",
        &format!("-Wl,--version-script={}", script.display()),
        &format!("-Wl,--script={}/rare.ld", variable("CARGO_MANIFEST_DIR")),
        "-Wl,-soname,libfabric.so.1",
        // Callers unload the library while its service thread lives.
        "-Wl,-z,nodelete",
    ] {
        println!("cargo::rustc-cdylib-link-arg={argument}");
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}
