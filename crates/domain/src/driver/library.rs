//! Opens a vendor's library, and checks what its calls return.

use std::ffi::c_void;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use selvedge_base::error::{Error, Result};

/// Declares `Api`, a table of a library's functions, and `SIGNATURES`, which a test compares with the headers.
/// Old drivers may lack the `optional` functions.
macro_rules! functions {
    (
        $file:literal;
        $(fn $name:ident($($argument:ty),*) -> $result:ty;)*
        $(optional fn $optional:ident($($optional_argument:ty),*) -> $optional_result:ty;)*
    ) => {
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
            $(pub $optional: Option<unsafe extern "C" fn($($optional_argument),*) -> $optional_result>,)*
        }

        impl Api {
            pub fn load() -> Result<Self, String> {
                let library = $crate::driver::library::open($file)?;
                // SAFETY: each symbol has the declared type, and the library is never unloaded.
                unsafe {
                    Ok(Self {
                        $($name: *library
                            .get(stringify!($name).as_bytes())
                            .map_err(|_| concat!($file, " is too old: it lacks ", stringify!($name)))?,)*
                        $($optional: library.get(stringify!($optional).as_bytes()).ok().map(|symbol| *symbol),)*
                    })
                }
            }
        }

        #[cfg(test)]
        pub const SIGNATURES: &[selvedge_abi_check::Signature] = &[
            $(selvedge_abi_check::signature!($name($($argument),*) -> $result),)*
            $(selvedge_abi_check::signature!($optional($($optional_argument),*) -> $optional_result),)*
        ];
    };
}

/// Calls a function whose status is zero for success. An error names the function.
/// An optional function has a `?` after its name.
macro_rules! call {
    ($api:expr, $name:ident?($($argument:expr),* $(,)?)) => {
        match $api.$name {
            Some(function) => {
                $crate::driver::library::check(concat!(stringify!($name), " failed"), function($($argument),*))
            }
            None => Err(selvedge_base::error::Error::Device(concat!("the driver lacks ", stringify!($name)))),
        }
    };
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::library::check(concat!(stringify!($name), " failed"), ($api.$name)($($argument),*))
    };
}

/// As `call!`, and returns the value that the function writes through the argument called `$out`.
macro_rules! query {
    ($api:expr, |$out:ident| $($call:tt)*) => {{
        let mut value = std::mem::zeroed();
        let $out = &raw mut value;
        call!($api, $($call)*).map(|()| value)
    }};
}

/// Drivers start threads and register exit handlers, so they stay loaded.
pub fn open(file: &str) -> std::result::Result<std::mem::ManuallyDrop<Library>, String> {
    // SAFETY: the vendor's library is trusted, as one that was linked would be.
    let library = unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) };
    library.map(std::mem::ManuallyDrop::new).map_err(|error| error.to_string())
}

pub fn check(failure: &'static str, status: u32) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    tracing::debug!("{failure} with status {status} ({status:#x})");
    Err(Error::Device(failure))
}

/// The text of an error, as the reason that a driver cannot be used.
pub fn reason(error: Error) -> String {
    match error {
        Error::Device(text) => text.to_owned(),
        other => other.to_string(),
    }
}

/// The text before the first zero.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

pub fn pointer(address: usize) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address)
}

/// A vendor's opaque handle. Drivers accept their handles from any thread.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Opaque(pub usize);
