//! The new value of one element.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use rustc_apfloat::{Float, ieee};

use super::{Atomic, AtomicOp, Datatype};

#[cfg(target_arch = "x86_64")]
type LongDouble = ieee::X87DoubleExtended;
#[cfg(not(target_arch = "x86_64"))]
type LongDouble = ieee::Quad;

trait Number: Copy {
    fn load(bytes: &[u8]) -> Self;
    fn store(self, bytes: &mut [u8]);
    fn from_bool(value: bool) -> Self;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// `None` if a NaN takes part, or for complex numbers that differ.
    fn order(self, other: Self) -> Option<Ordering>;
}

macro_rules! native {
    ($plus:path, $minus:path, $times:path: $($type:ty),*) => {$(
        impl Number for $type {
            fn load(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(bytes.try_into().expect("one element"))
            }
            fn store(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_ne_bytes());
            }
            fn from_bool(value: bool) -> Self {
                value.into()
            }
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
            fn minus(self, other: Self) -> Self {
                $minus(self, other)
            }
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
            fn order(self, other: Self) -> Option<Ordering> {
                self.partial_cmp(&other)
            }
        }
    )*};
}

native!(Self::wrapping_add, Self::wrapping_sub, Self::wrapping_mul: i8, u8, i16, u16, i32, u32, i64, u64, i128, u128);
native!(std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul: f32, f64);

/// A floating-point type that Rust lacks, computed in software. Padding after its bits is left as it is.
#[derive(Clone, Copy)]
struct Soft<F>(F);

const _: () = assert!(cfg!(target_endian = "little"), "software floats are loaded as little-endian");

impl<F: Float> Number for Soft<F> {
    fn load(bytes: &[u8]) -> Self {
        let mut bits = [0; 16];
        bits[..F::BITS / 8].copy_from_slice(&bytes[..F::BITS / 8]);
        Self(F::from_bits(u128::from_le_bytes(bits)))
    }
    fn store(self, bytes: &mut [u8]) {
        bytes[..F::BITS / 8].copy_from_slice(&self.0.to_bits().to_le_bytes()[..F::BITS / 8]);
    }
    fn from_bool(value: bool) -> Self {
        Self(F::from_u128(value.into()).value)
    }
    fn plus(self, other: Self) -> Self {
        Self((self.0 + other.0).value)
    }
    fn minus(self, other: Self) -> Self {
        Self((self.0 - other.0).value)
    }
    fn times(self, other: Self) -> Self {
        Self((self.0 * other.0).value)
    }
    fn order(self, other: Self) -> Option<Ordering> {
        self.0.partial_cmp(&other.0)
    }
}

#[derive(Clone, Copy)]
struct Complex<N> {
    re: N,
    im: N,
}

impl<N: Number> Number for Complex<N> {
    fn load(bytes: &[u8]) -> Self {
        let (re, im) = bytes.split_at(bytes.len() / 2);
        Self { re: N::load(re), im: N::load(im) }
    }
    fn store(self, bytes: &mut [u8]) {
        let (re, im) = bytes.split_at_mut(bytes.len() / 2);
        self.re.store(re);
        self.im.store(im);
    }
    fn from_bool(value: bool) -> Self {
        Self { re: N::from_bool(value), im: N::from_bool(false) }
    }
    fn plus(self, other: Self) -> Self {
        Self { re: self.re.plus(other.re), im: self.im.plus(other.im) }
    }
    fn minus(self, other: Self) -> Self {
        Self { re: self.re.minus(other.re), im: self.im.minus(other.im) }
    }
    fn times(self, other: Self) -> Self {
        Self {
            re: self.re.times(other.re).minus(self.im.times(other.im)),
            im: self.re.times(other.im).plus(self.im.times(other.re)),
        }
    }
    fn order(self, other: Self) -> Option<Ordering> {
        (self.re.order(other.re)? == Equal && self.im.order(other.im)? == Equal).then_some(Equal)
    }
}

/// Updates `element` in place. The operand and the compare are one element each if the operation has them.
pub(super) type Combine = fn(op: AtomicOp, element: &mut [u8], operand: &[u8], compare: &[u8]);

fn combine<N: Number>(op: AtomicOp, element: &mut [u8], operand: &[u8], compare: &[u8]) {
    use AtomicOp::*;
    let value = N::load(element);
    let against_target = |bytes| N::load(bytes).order(value);
    let truth = |number: N| number.order(N::from_bool(false)) != Some(Equal);
    let takes_operand = match op {
        Sum => return value.plus(N::load(operand)).store(element),
        Difference => return value.minus(N::load(operand)).store(element),
        Product => return value.times(N::load(operand)).store(element),
        LogicalOr => return N::from_bool(truth(value) | truth(N::load(operand))).store(element),
        LogicalAnd => return N::from_bool(truth(value) & truth(N::load(operand))).store(element),
        LogicalXor => return N::from_bool(truth(value) ^ truth(N::load(operand))).store(element),
        BitOr | BitAnd | BitXor | MaskedSwap => return combine_bits(op, element, operand, compare),
        Read => false,
        Write => true,
        Min => against_target(operand) == Some(Less),
        Max => against_target(operand) == Some(Greater),
        SwapIfEqual => against_target(compare) == Some(Equal),
        SwapIfNotEqual => against_target(compare) != Some(Equal),
        SwapIfLessOrEqual => against_target(compare).is_some_and(Ordering::is_le),
        SwapIfLess => against_target(compare) == Some(Less),
        SwapIfGreaterOrEqual => against_target(compare).is_some_and(Ordering::is_ge),
        SwapIfGreater => against_target(compare) == Some(Greater),
    };
    if takes_operand {
        element.copy_from_slice(operand);
    }
}

fn combine_bits(op: AtomicOp, element: &mut [u8], operand: &[u8], mask: &[u8]) {
    for (at, (byte, operand)) in element.iter_mut().zip(operand).enumerate() {
        *byte = match op {
            AtomicOp::BitOr => *byte | operand,
            AtomicOp::BitAnd => *byte & operand,
            AtomicOp::BitXor => *byte ^ operand,
            _ => operand & mask[at] | *byte & !mask[at],
        };
    }
}

impl Atomic {
    pub(super) fn arithmetic(self) -> Combine {
        match self.datatype {
            Datatype::I8 => combine::<i8>,
            Datatype::U8 => combine::<u8>,
            Datatype::I16 => combine::<i16>,
            Datatype::U16 => combine::<u16>,
            Datatype::I32 => combine::<i32>,
            Datatype::U32 => combine::<u32>,
            Datatype::I64 => combine::<i64>,
            Datatype::U64 => combine::<u64>,
            Datatype::I128 => combine::<i128>,
            Datatype::U128 => combine::<u128>,
            Datatype::F32 => combine::<f32>,
            Datatype::F64 => combine::<f64>,
            Datatype::LongDouble => combine::<Soft<LongDouble>>,
            Datatype::ComplexF32 => combine::<Complex<f32>>,
            Datatype::ComplexF64 => combine::<Complex<f64>>,
            Datatype::ComplexLongDouble => combine::<Complex<Soft<LongDouble>>>,
            Datatype::F16 => combine::<Soft<ieee::Half>>,
            Datatype::Bf16 => combine::<Soft<ieee::BFloat>>,
            Datatype::F8E4M3 => combine::<Soft<ieee::Float8E4M3FN>>,
            Datatype::F8E5M2 => combine::<Soft<ieee::Float8E5M2>>,
        }
    }
}
