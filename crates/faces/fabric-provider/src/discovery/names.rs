//! The C names of flags and of the members of enumerations.

use crate::abi::*;

/// The name of a member of an enumeration.
pub fn member<T: PartialEq>(value: T, members: &[(&'static str, T)]) -> &'static str {
    members.iter().find(|member| member.1 == value).map_or("Unknown", |member| member.0)
}

/// The names of the bits that are set, from the first group that has each. Bits without a name come last, as a number.
pub fn flags(mut bits: u64, groups: &[&[(&str, u64)]]) -> String {
    let mut names = Vec::new();
    for &(name, bit) in groups.iter().copied().flatten() {
        if bits & bit != 0 {
            bits &= !bit;
            names.push(name.to_owned());
        }
    }
    names.extend((bits != 0).then(|| format!("{bits:#x}")));
    names.join(", ")
}

/// The names of capabilities.
pub fn caps(bits: u64) -> String {
    flags(bits, &[OPERATION_FLAGS, POSTING_FLAGS, CAPABILITY_FLAGS])
}
