//! Links the library under upstream's name.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0");
    // Callers unload the library while its threads live on.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
