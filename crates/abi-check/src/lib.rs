//! Declares C constants and structs so that a test can compare them with the real headers.
//!
//! [`constants!`] and [`structs!`] write ordinary declarations and a table that lists them, so nothing can be declared
//! and left unchecked. A test turns the tables into static assertions with [`Check`] and hands them to the C compiler.

mod functions;

use std::fmt::Write as _;
use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub use functions::Signature;

/// Declares groups of constants, and for each group a table of `(name, value)`.
///
/// ```
/// selvedge_abi_check::constants! {
///     SEEK_MODES: i32 { SEEK_SET = 0, SEEK_CUR = 1 }
/// }
/// assert_eq!(SEEK_MODES[1], ("SEEK_CUR", SEEK_CUR));
/// ```
#[macro_export]
macro_rules! constants {
    ($($(#[$doc:meta])* $table:ident: $type:ty { $($(#[$own:meta])* $name:ident = $value:expr),* $(,)? })*) => {$(
        $($(#[$own])* pub const $name: $type = $value;)*
        $(#[$doc])*
        pub const $table: &[(&str, $type)] = &[$((stringify!($name), $name)),*];
    )*};
}

/// Declares `#[repr(C)]` structs with public fields, and a table of their [`Layout`]s.
///
/// The table's name is followed by an attribute for all the structs and by what C writes before their names:
/// `"struct "`, or `""` for typedefs. `field as "a.b"` gives C's name for a field where it differs, as in a union.
///
/// ```
/// selvedge_abi_check::structs! {
///     TIMES, derive(Clone, Copy, Default), "struct ";
///     timeval { seconds as "tv_sec": i64, tv_usec: i64 }
/// }
/// assert_eq!(TIMES[0].size, 16);
/// ```
#[macro_export]
macro_rules! structs {
    ($table:ident, $shared:meta, $keyword:literal; $(
        $(#[$doc:meta])* $name:ident { $($(#[$own:meta])* $field:ident $(as $alias:literal)?: $type:ty),* $(,)? }
    )*) => {
        $(
            $(#[$doc])*
            #[$shared]
            #[repr(C)]
            #[allow(non_camel_case_types)]
            pub struct $name { $($(#[$own])* pub $field: $type),* }
        )*
        #[doc(hidden)]
        pub const $table: &[$crate::Layout] = &[$($crate::Layout {
            name: concat!($keyword, stringify!($name)),
            size: size_of::<$name>(),
            fields: &[$($crate::Field {
                name: [$($alias,)? stringify!($field)][0],
                offset: ::core::mem::offset_of!($name, $field),
                size: size_of::<$type>(),
            }),*],
        }),*];
    };
}

/// A struct as Rust lays it out, under its C name.
pub struct Layout {
    pub name: &'static str,
    pub size: usize,
    pub fields: &'static [Field],
}

/// One field of a [`Layout`].
pub struct Field {
    pub name: &'static str,
    pub offset: usize,
    pub size: usize,
}

/// A C file of static assertions.
pub struct Check {
    source: String,
    folders: Vec<PathBuf>,
    /// Names that only some headers have, each with the condition for the preprocessor.
    newer: Vec<(&'static str, &'static str)>,
}

impl Check {
    /// Looks for `headers` in the folders that `SELVEDGE_TEST_INCLUDE` lists, then in `/usr/include`.
    /// If one is missing, says that the test is skipped and returns `None`.
    pub fn against(headers: &[&str]) -> Option<Check> {
        let listed = std::env::var_os("SELVEDGE_TEST_INCLUDE").unwrap_or_default();
        let folders: Vec<_> = std::env::split_paths(&listed).filter(|folder| folder.is_dir()).collect();
        let mut source = String::from("#include <stddef.h>\n");
        for header in headers {
            let holds = |folder: &Path| folder.join(header).exists();
            if !folders.iter().any(|folder| holds(folder)) && !holds(Path::new("/usr/include")) {
                // Written to the descriptor, since the test runner hides `eprintln!` of a test that passes.
                let _ =
                    writeln!(std::io::stderr(), "skipped: no {header} in SELVEDGE_TEST_INCLUDE (`make test` sets it)");
                return None;
            }
            let _ = writeln!(source, "#include <{header}>");
        }
        Some(Check { source, folders, newer: Vec::new() })
    }

    /// Checks what follows and involves one of `names` only with headers for which `#if condition` holds.
    /// A name is an identifier or a whole expression, such as `sizeof(struct grown)`.
    pub fn only_if(&mut self, condition: &'static str, names: &[&'static str]) -> &mut Check {
        self.newer.extend(names.iter().map(|&name| (name, condition)));
        self
    }

    /// Expects the C constant `expression` to have `value`.
    pub fn value(&mut self, expression: &str, value: i128) -> &mut Check {
        let bits = value as u64;
        let words = || expression.split(|c: char| !c.is_alphanumeric() && c != '_').chain([expression]);
        let condition = self.newer.iter().find(|(name, _)| words().any(|word| word == *name)).map_or("1", |it| it.1);
        let _ = writeln!(
            self.source,
            "#if {condition}\n\
             _Static_assert((unsigned long long)({expression}) == {bits}ull, \"Rust has {expression} = {value}\");\n\
             #endif"
        );
        self
    }

    /// Expects every constant of a table from [`constants!`].
    pub fn constants<T: Copy + TryInto<i128>>(&mut self, table: &[(&str, T)]) -> &mut Check {
        for &(name, value) in table {
            self.value(name, value.try_into().unwrap_or_else(|_| panic!("{name} is too large for C")));
        }
        self
    }

    /// Expects every size and offset of a table from [`structs!`].
    pub fn structs(&mut self, table: &[Layout]) -> &mut Check {
        for Layout { name, size, fields } in table {
            self.value(&format!("sizeof({name})"), *size as i128);
            for field in *fields {
                let member = field.name.trim_start_matches("r#");
                self.value(&format!("offsetof({name}, {member})"), field.offset as i128);
                // C cannot take the size of a flexible array.
                if field.size != 0 {
                    self.value(&format!("sizeof((({name} *)0)->{member})"), field.size as i128);
                }
            }
        }
        self
    }

    /// Compiles the assertions, and panics with the compiler's messages if any is false.
    pub fn run(&self) {
        self.compile("c", &self.source);
    }

    fn compile(&self, language: &str, source: &str) {
        let mut compiler = Command::new(std::env::var_os("CC").unwrap_or_else(|| "cc".into()))
            // A cross compiler does not look there by itself.
            .args(["-fsyntax-only", "-w", "-idirafter", "/usr/include", "-x", language, "-"])
            .args(self.folders.iter().map(|folder| format!("-I{}", folder.display())))
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("the C compiler starts");
        // The compiler reads all of its input before it reports anything.
        compiler.stdin.take().expect("piped").write_all(source.as_bytes()).expect("the C compiler reads");
        let output = compiler.wait_with_output().expect("the C compiler ends");
        assert!(output.status.success(), "the headers disagree:\n{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[cfg(test)]
mod tests {
    use super::Check;

    crate::structs! {
        SWAPPED, derive(Clone), "";
        div_t { rem: i32, quot: i32 }
    }

    #[test]
    #[should_panic(expected = "offsetof(div_t, rem) = 0")]
    fn swapped_fields_are_named() {
        Check::against(&["stdlib.h"]).expect("the C library's headers").structs(SWAPPED).run();
    }
}
