fn main() {
    // The host unloads its plugins while our service thread lives.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
