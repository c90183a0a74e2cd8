//! Compiles the one variadic function, and links the library under upstream's name.

fn main() {
    cc::Build::new().file("src/log.c").warnings_into_errors(true).compile("log");
    println!("cargo::rerun-if-changed=src/log.c");

    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0");
    // Callers unload the library while its threads live on.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
