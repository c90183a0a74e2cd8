//! Compares functions that are looked up at run time with their prototypes. Only C++ can take a prototype apart.

use std::fmt::Write as _;

use crate::Check;

/// A function as Rust calls it: its symbol, and the sizes of its result and then of its arguments.
pub struct Signature {
    pub symbol: &'static str,
    pub sizes: &'static [usize],
}

/// Makes a [`Signature`] from `name(argument types) -> result type`.
#[macro_export]
macro_rules! signature {
    ($name:ident($($argument:ty),*) -> $result:ty) => {
        $crate::Signature { symbol: stringify!($name), sizes: &[size_of::<$result>(), $(size_of::<$argument>()),*] }
    };
}

const SHAPE: &str = "
#include <type_traits>
template <size_t...> struct Sizes {};
template <class T> constexpr size_t size = sizeof(T);
template <> constexpr size_t size<void> = 0;
template <class Result, class... Arguments> Sizes<size<Result>, size<Arguments>...> shape(Result (*)(Arguments...));
";

impl Check {
    /// Panics unless the headers declare each symbol with these sizes, and do not rename it to a newer version.
    pub fn functions(&self, table: &[Signature]) {
        let includes = self.source.lines().filter(|line| line.starts_with("#include"));
        let mut source = includes.collect::<Vec<_>>().join("\n") + SHAPE;
        for Signature { symbol, sizes } in table {
            let sizes = sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
            let _ = writeln!(source, "#ifdef {symbol}\n#error {symbol} stands for another symbol\n#endif");
            let same = format!("std::is_same_v<decltype(shape({symbol})), Sizes<{sizes}>>");
            let _ = writeln!(source, "static_assert({same}, \"Rust has {symbol} with sizes {sizes}\");");
        }
        self.compile("c++", &source);
    }
}

#[test]
#[should_panic(expected = "labs with sizes 8, 4")]
fn a_narrow_argument_is_named() {
    Check::against(&["stdlib.h"]).expect("the C library's headers").functions(&[signature!(labs(i32) -> i64)]);
}
